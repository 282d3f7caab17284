"""A model as an ONNX graph. `onnx` is imported only when one is asked for."""

from importlib.util import find_spec
from typing import Any

from gpunn.errors import InputError
from gpunn.model.fitted import Fitted


def onnx_model(fitted: Fitted) -> Any:
    """Return the model as an `onnx.ModelProto`."""
    if not find_spec("onnx"):
        raise InputError("Exporting needs the onnx package: install gpunn's onnx extra.")
    from gpunn.model.export.graph import build

    return build(fitted.in_float64)
