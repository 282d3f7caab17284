"""Print docs/reference.md, from the docstrings of every public name."""

import inspect
import re

import gpunn
import gpunn.sklearn
from gpunn.auto.request import OPTIONS
from gpunn.bench.report import Comparison

HEADING = "# Reference\n\nEvery public name and keyword, from the docstrings."
METHODS = "fit", "partial_fit", "predict", "predict_proba", "predict_log_proba", "score"


def signature(name, thing):
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return name
    own = inspect.signature(thing)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in own.parameters.values()
        if parameter.name != "self" and not is_repeated(name, parameter.name)
    ]
    text = str(inspect.Signature(parameters))
    return name + (text[:-1] + ", ...)" if name in ("train", "tune") else text)


def is_repeated(name, keyword):
    return name in ("train", "tune") and keyword in OPTIONS


def description(name, thing):
    """Its docstring, with Args and Raises as tables."""
    text = inspect.cleandoc(thing.__doc__ or "")
    if not text or text.startswith(f"{name}("):
        raise SystemExit(f"{name} has no docstring.")

    def table(section):
        rows = re.findall(r"^    (\S.*?): (.*(?:\n {8}.*)*)", section[2], re.M)
        lines = [
            f"| `{keyword}` | {' '.join(meaning.split())} |"
            for keyword, meaning in rows
            if name == "train" or not is_repeated(name, keyword)
        ]
        title = "Keyword | Meaning" if section[1] == "Args" else "Raises | When"
        return "\n".join([f"| {title} |", "| --- | --- |", *lines]) + "\n"

    return re.sub(r"^(Args|Raises):\n((?:    .*\n?)+)", table, text, flags=re.M).strip()


def entry(name, thing):
    return f"### {name}\n\n`{signature(name, thing)}`\n\n{description(name, thing)}"


def row(name, thing):
    return f"| `{signature(name, thing)}` | {' '.join(description(name, thing).split())} |"


def table(things):
    return "\n".join(
        ["| Name | Meaning |", "| --- | --- |", *(row(*item) for item in things.items())]
    )


def members_of(kind):
    return {name: thing for name, thing in vars(kind).items() if not name.startswith("_")}


def estimator(name):
    kind = getattr(gpunn.sklearn, name)
    methods = [f"- `{signature(m, getattr(kind, m))}`" for m in METHODS if hasattr(kind, m)]
    return entry(name, kind) + "\n\n" + "\n".join(methods)


public = {name: getattr(gpunn, name) for name in gpunn.__all__ if name != "nn"}
in_nn = {f"nn.{name}": getattr(gpunn.nn, name) for name in gpunn.nn.__all__}
nn_functions = {name: in_nn.pop(name) for name in list(in_nn) if inspect.isfunction(in_nn[name])}
functions = {name: public.pop(name) for name in ("train", "tune", "load")}
functions |= {name: public.pop(name) for name in list(public) if inspect.isfunction(public[name])}
errors = {name: public.pop(name) for name in list(public) if issubclass(public[name], Exception)}
model, epoch = public.pop("Model"), public.pop("Epoch")
sections = [
    HEADING,
    "## Functions",
    *(entry(*item) for item in functions.items()),
    "## Model",
    description("Model", model),
    table(members_of(model)),
    "## Epoch",
    description("Epoch", epoch),
    "## Comparison",
    description("Comparison", Comparison),
    table(members_of(Comparison)),
    "## gpunn.nn",
    *(entry(*item) for item in nn_functions.items()),
    entry("nn.Learner", learner := in_nn.pop("nn.Learner")),
    table({name: getattr(learner, name) for name in members_of(learner)}),
    "### Layers",
    table(in_nn),
    "## Activations, losses, optimizers and schedules",
    table(public),
    "## Errors and warnings",
    table(errors),
    "## gpunn.sklearn",
    "Their methods are as in scikit-learn. `X_val` and `y_val` are your own validation rows.",
    *map(estimator, gpunn.sklearn.__all__),
]
print(*sections, sep="\n\n")
