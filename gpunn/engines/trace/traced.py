"""The arrays that a traced function works on."""

from typing import Any, NoReturn

import numpy as np

from gpunn.engines.trace.ir import Node
from gpunn.errors import TraceError
from gpunn.operators import Operators

Axes = tuple[int, ...]
MATRIX: Axes = 0, 1


class Traced(Operators):
    """An array that has a shape and a dtype, but no values yet.

    Its node is always a matrix. A vector or a scalar shows only some of the node's `axes`, and the
    others have a length of 1. Whole numbers are held as floats, with the `whole` dtype to report.
    """

    device = "trace"

    def __init__(self, xp: Any, node: Node, axes: Axes = MATRIX, whole: Any = None) -> None:
        self.xp, self.node, self.axes, self.whole = xp, node, axes, whole
        self.shape = node.shape if axes == MATRIX else tuple(node.shape[axis] for axis in axes)
        self.ndim = len(axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.xp.dtypes[self.node.kind] if self.whole is None else self.whole
        return dtype

    def showing(self, axes: Axes) -> "Traced":
        return Traced(self.xp, self.node, axes, self.whole)

    def __getitem__(self, key: Any) -> Any:
        return self.xp.getitem(self, key)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            f"Cannot branch on a traced array of shape {self.shape}: it has no values until the "
            "compiled step runs. Use xp.where(condition, a, b) instead."
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            f"Cannot read or write a traced array of shape {self.shape}: it has no values until "
            "the compiled step runs. Use xp's functions on the whole array instead."
        )

    __float__ = __int__ = __array__ = __setitem__ = __len__ = _refuse
