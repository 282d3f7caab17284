"""One ONNX graph from raw columns to the answer, in float64."""

import json
from typing import Any

import numpy as np
from onnx import helper

from gpunn.errors import InputError, TraceError
from gpunn.model.any_library import mean_prediction
from gpunn.model.export.inputs import encoded, input_samples
from gpunn.model.export.namespace import Graph, Tensor
from gpunn.model.fitted import Fitted
from gpunn.network.network import own_parts
from gpunn.tables.targets import Targets

_OPSETS, _IR_VERSION = {"": 18, "ai.onnx.ml": 2}, 8  # old enough for most runtimes
_MOST_BYTES = 2**31  # of a protocol buffer


def build(fitted: Fitted) -> Any:
    targets = fitted.targets
    names = ["prediction"] + ["probabilities"] * (targets.task != "regression")
    samples = input_samples(fitted.encoding, names)
    xp = Graph([*samples, *names])
    inputs = [Tensor(xp, name, sample) for name, sample in samples.items()]
    x = encoded(fitted.encoding, inputs, xp)
    xp.rows = x[:, 0]
    if embedding := fitted.network.embedding:
        # A graph has no way to raise an error, but a look-up beyond a table's end is one.
        bad_ids = xp.sum(xp.astype(embedding.bad_ids(x, xp), xp.int64), axis=1)
        x = x * xp.take(np.ones((1, 1)), bad_ids, axis=0)
    mean = _mean_prediction(fitted, x, xp)
    outputs = dict(zip(names, (_decoded(mean, targets, xp), mean)))
    xp.nodes += [helper.make_node("Identity", [x.name], [name]) for name, x in outputs.items()]
    if sum(constant.ByteSize() for constant in xp.constants) >= _MOST_BYTES:
        raise InputError("This model is over ONNX's limit of 2 GB. Export its members one by one.")
    graph = helper.make_graph(
        xp.nodes,
        "gpunn",
        [_declared(x.name, x) for x in inputs],
        [_declared(name, x) for name, x in outputs.items()],
        xp.constants,
    )
    opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="gpunn"
    )
    if targets.classes is not None:
        helper.set_model_props(model, {"classes": json.dumps(targets.classes.tolist())})
    return model


def _mean_prediction(fitted: Fitted, x: Tensor, xp: Graph) -> Tensor:
    try:
        mean: Tensor = mean_prediction(fitted, x, xp)
    except (TypeError, AttributeError) as error:  # only a user's own can fail
        names = ", ".join(dict.fromkeys(map(repr, own_parts(fitted.network.layers))))
        raise TraceError(
            f"In {names}: {error}. Only xp's functions and operators can be exported to ONNX."
        ) from error
    return mean


def _decoded(mean: Tensor, targets: Targets, xp: Graph) -> Any:
    """As `Targets.decode`."""
    if levels := len(targets.quantiles):
        amounts = targets.in_units(xp.reshape(mean, (-1, levels, targets.width)), xp)
        amounts = xp.node("Transpose", [amounts], amounts.sample.swapaxes(1, 2), perm=[0, 2, 1])
        amounts = xp.node(
            "TopK", [amounts, np.array([levels], np.int64)], amounts.sample, largest=0
        )
        return xp.reshape(amounts, (-1, levels)) if targets.width == 1 else amounts
    if targets.task == "regression":
        result = targets.in_units(mean, xp)
    elif targets.task == "multilabel":
        result = (mean > 0.5).astype(targets.dtype)
    else:
        best = xp.node("ArgMax", [mean], np.zeros((1, 1), np.int64), axis=1)
        if targets.width > 1:
            result = (best == np.arange(targets.width)).astype(targets.dtype)
        else:
            classes = np.asarray(targets.classes, object if targets.dtype == "str" else None)
            result = xp.take(classes, best, axis=0)
    return xp.reshape(result, (-1,) if targets.is_flat else (-1, targets.width))


def _declared(name: str, x: Tensor) -> Any:
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    return helper.make_tensor_value_info(name, kind, ["N", *x.shape[1:]])
