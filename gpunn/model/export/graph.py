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
from gpunn.network.layers import Embedding
from gpunn.network.network import own_parts

# These versions are old enough for most runtimes.
_OPSETS = {"": 18, "ai.onnx.ml": 2}
_IR_VERSION = 8
_MOST_BYTES = 2**31  # a protocol buffer cannot be larger


def build(fitted: Fitted) -> Any:
    """Return an `onnx.ModelProto` for a model in float64."""
    targets = fitted.targets
    has_classes = targets.task != "regression"
    output_names = ["prediction", "probabilities"] if has_classes else ["prediction"]
    samples = input_samples(fitted.encoding, output_names)
    xp = Graph(taken=[*samples, *output_names])
    inputs = [Tensor(xp, name, sample) for name, sample in samples.items()]

    x = encoded(fitted.encoding, inputs, xp)
    xp.rows = x[:, 0]
    if embedding := fitted.network.embedding:
        x = _failing_on_bad_ids(x, embedding, xp)
    mean = _mean_prediction(fitted, x, xp)
    outputs = {"prediction": targets.decode(mean, xp)}
    if has_classes:
        outputs["probabilities"] = mean

    model = _as_model(xp, inputs, outputs)
    if targets.classes is not None:
        helper.set_model_props(model, {"classes": json.dumps(targets.classes.tolist())})
    return model


def _failing_on_bad_ids(x: Tensor, embedding: Embedding, xp: Graph) -> Any:
    """Return `x`, by way of a node that fails if an id is not in the embedding.

    A graph cannot raise an error, but an index out of bounds is one. So each row is multiplied by a
    1 from a table of one entry, and its index there is its number of bad ids.
    """
    bad_ids = xp.sum(xp.astype(embedding.bad_ids(x, xp), xp.int64), axis=1)
    return x * xp.take(np.ones((1, 1)), bad_ids, axis=0)


def _mean_prediction(fitted: Fitted, x: Tensor, xp: Graph) -> Tensor:
    try:
        mean: Tensor = mean_prediction(fitted, x, xp)
    except (TypeError, AttributeError) as error:  # only a user's own layer can fail like this
        names = dict.fromkeys(repr(part) for part in own_parts(fitted.network.layers))
        raise TraceError(
            f"In {', '.join(names)}: {error}. Only xp's functions and operators can be exported "
            "to ONNX."
        ) from error
    return mean


def _as_model(xp: Graph, inputs: list[Tensor], outputs: dict[str, Tensor]) -> Any:
    if sum(constant.ByteSize() for constant in xp.constants) >= _MOST_BYTES:
        raise InputError("This model is over ONNX's limit of 2 GB. Export its members one by one.")
    renamings = [helper.make_node("Identity", [x.name], [name]) for name, x in outputs.items()]
    graph = helper.make_graph(
        nodes=xp.nodes + renamings,
        name="gpunn",
        inputs=[_declared(x.name, x) for x in inputs],
        outputs=[_declared(name, x) for name, x in outputs.items()],
        initializer=xp.constants,
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="gpunn"
    )


def _declared(name: str, x: Tensor) -> Any:
    element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    return helper.make_tensor_value_info(name, element_type, ["N", *x.shape[1:]])
