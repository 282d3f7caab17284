"""Trace a job's functions. Inputs and outputs are named, and back ends find memory by name."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunn.engines.base import Job
from gpunn.engines.trace.independence import require_independent_rows, require_same_work
from gpunn.engines.trace.ir import SCALAR, Graph, Kind, Shape
from gpunn.engines.trace.traced import Traced
from gpunn.engines.trace.tracer import Tracer
from gpunn.errors import TraceError
from gpunn.forking import cached_property
from gpunn.interface import SQUARED_NORM, USES, Arrays, Evaluate, Forward, Rows

SUM = "sum."  # prefixes the outputs of `gradients`, which are inputs of `adjust`
# A table's gradient is instead a row for each of the batch's, with its id, or -1 if it is absent.
VALUES, IDS = "values.", "ids."
_ODD_ROW_COUNTS = 10_007, 10_009  # unlike any other size in a trace


@dataclass(frozen=True)
class StepTrace:
    """Equal to another when its text is, so that it can key a cache of compiled code."""

    text: str
    gradients: Graph = field(compare=False)
    adjust: Graph = field(compare=False)
    variables: dict[str, Shape] = field(compare=False)  # parameters and state
    rows: dict[str, Shape] = field(compare=False)  # the fields of Rows
    updates: dict[str, Graph] = field(compare=False)  # their amount comes in as "rate"

    @cached_property
    def measures(self) -> bool:
        return any(node.detail == SUM + SQUARED_NORM for node in self.adjust.live())

    @property
    def tables(self) -> list[str]:
        """The parameters of which a step reads and changes only a few rows."""
        return [name for name in self.variables if IDS + name in self.gradients.outputs]

    @property
    def gradient_shapes(self) -> dict[str, Shape]:
        """Of the other parameters' sums."""
        return {n: s for n, s in self.sums.items() if n.removeprefix(SUM) in self.variables}

    @property
    def is_sparse(self) -> bool:
        return any(node.kind == "sparse" for node in self.gradients.live())

    @property
    def looks_rows_up(self) -> bool:
        return any(node.op in ("take", "sum_by_id") for node in self.gradients.live())

    @property
    def sums(self) -> dict[str, Shape]:
        outputs = self.gradients.outputs
        return {name: node.shape for name, node in outputs.items() if name.startswith(SUM)}

    @cached_property
    def totals(self) -> list[str]:
        """The sums that are logged at each step, since they are no parameter's gradient."""
        owners = {name: name.removeprefix(SUM).removesuffix(USES) for name in self.sums}
        totals = [name for name, owner in owners.items() if owner not in self.variables]
        return totals + [SUM + SQUARED_NORM] * self.measures

    @property
    def scalars(self) -> list[str]:
        """Variables that one part of `adjust` may read while another writes them.

        A back end copies these before `adjust`, which then reads the copies.
        """
        return [name for name, node in self.adjust.outputs.items() if node.shape == SCALAR]


@dataclass(frozen=True)
class ForwardTrace:
    text: str
    graph: Graph = field(compare=False)
    variables: dict[str, Shape] = field(compare=False)
    x: Shape = field(compare=False)


def _remembered(trace: Callable[[Job, int], StepTrace]) -> Callable[[Job, int], StepTrace]:
    """Tracing takes a millisecond or two, which shows beside a small job."""
    slot: Callable[[Any], list[StepTrace]] = functools.lru_cache(maxsize=32)(lambda key: [])

    @functools.wraps(trace)
    def remembering(job: Job, rows: int) -> StepTrace:
        shapes = tuple((name, a.shape[1:]) for name, a in (job.parameters | job.state).items())
        form = job.batch, job.targets, job.dtype, job.is_sparse, job.is_shared, job.measures
        found = slot((job.key, shapes, form, rows)) if job.key else []
        if not found:
            found.append(trace(job, rows))
        return found[0]

    return remembering


@_remembered
def trace_step(job: Job, rows: int) -> StepTrace:
    """Both halves of a step, with `gradients` taking `rows` rows at a time, and the updates."""
    gradients, adjust = _trace_sums(job, job.step.gradients, rows), Tracer(job.dtype)
    updates = {name: Tracer(job.dtype) for name in job.updates}
    with _explained():
        sums = {n.removeprefix(SUM): adjust.input(n, s.shape) for n, s in gradients.outputs.items()}
        for name in () if job.is_shared else job.parameters:
            if name + USES in sums and sums[name].shape[0] > job.batch:
                _keep_rows_apart(gradients, name)
                sums[name + USES] = adjust.ones(sums[name].shape)
        if job.measures:
            sums[SQUARED_NORM] = adjust.input(SUM + SQUARED_NORM, SCALAR)
        rate = adjust.input("rate", SCALAR)
        _output(adjust, job.step.adjust(_variables(job, adjust), sums, rate, adjust))
        for name, xp in updates.items():
            _output(xp, job.updates[name](_variables(job, xp), xp.input("rate", SCALAR), xp))
    return _assembled(job, rows, gradients, adjust.graph, {n: x.graph for n, x in updates.items()})


@_remembered
def trace_evaluation(job: Job, rows: int) -> StepTrace:
    """`job.evaluate` as a step that adjusts nothing, so that a back end runs it as it does one.

    The variables are those of the job's step, in the same order, so they lie in the same places.
    """
    assert job.evaluate is not None
    return _assembled(job, rows, _trace_sums(job, job.evaluate, rows), Graph(job.dtype.name), {})


def _keep_rows_apart(gradients: Graph, name: str) -> None:
    """Stop short of adding a table's gradient up by id, which would touch each of its rows."""
    del gradients.outputs[SUM + name + USES]
    xp, (total,) = Tracer(np.dtype(gradients.dtype)), gradients.outputs.pop(SUM + name).args
    xp.graph = gradients
    values, ids = (Traced(xp, node) for node in total.args)
    xp.output(VALUES + name, values)
    xp.output(IDS + name, xp.where(xp.input("weight", ids.node.shape) > 0, ids, -1.0))


def _row_shapes(job: Job, rows: int) -> dict[str, Shape]:
    widths = {"x": job.inputs, "y": job.targets, "weight": 1, "position": 1}
    return {name: (rows, width) for name, width in widths.items()} | {"key": SCALAR}


def _variables(job: Job, xp: Tracer) -> Arrays:
    return {n: xp.input(n, a.shape[1:]) for n, a in (job.parameters | job.state).items()}


def _output(xp: Tracer, arrays: Arrays, prefix: str = "") -> None:
    for name, array in arrays.items():
        xp.output(prefix + name, array)


def _trace_sums(job: Job, function: Evaluate, rows: int) -> Graph:
    graph = _traced(job, function, rows)
    require_independent_rows(graph, ("x", "y", "weight", "position"))
    if job.key is None:  # only users' own functions have no key
        require_same_work(*(_traced(job, function, count) for count in _ODD_ROW_COUNTS))
    return graph


def _traced(job: Job, function: Evaluate, rows: int) -> Graph:
    xp = Tracer(job.dtype)
    kinds: dict[str, Kind] = {"position": "uint", "key": "uint"}
    kinds["x"] = "sparse" if job.is_sparse else "float"
    fields = {
        name: xp.input(name, shape, kinds.get(name, "float"))
        for name, shape in _row_shapes(job, rows).items()
    }
    with _explained():
        _output(xp, function(_variables(job, xp), Rows(**fields), xp), SUM)
    return xp.graph


def _assembled(
    job: Job, rows: int, sums: Graph, adjust: Graph, updates: dict[str, Graph]
) -> StepTrace:
    shapes = {name: array.shape[1:] for name, array in (job.parameters | job.state).items()}
    fields = _row_shapes(job, rows)
    text = "\n".join(map(str, [shapes, fields, sums, adjust, *updates, *updates.values()]))
    return StepTrace(text, sums, adjust, shapes, fields, updates)


def trace_forward(
    forward: Forward, parameters: Arrays, x: Shape, dtype: np.dtype[Any]
) -> ForwardTrace:
    shapes = {name: array.shape for name, array in parameters.items()}
    xp = Tracer(dtype)
    with _explained():
        traced = {name: xp.input(name, shape) for name, shape in shapes.items()}
        xp.output("result", forward(traced, xp.input("x", x), xp))
    return ForwardTrace(f"{shapes}\n{xp.graph}", xp.graph, shapes, x)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError) as error:  # such as np.tanh(z) or z.clip(0)
        raise TraceError(f"{error}. Only xp's functions and operators can be compiled.") from error
