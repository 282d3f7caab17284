"""The arrays that a traced function works on."""

from typing import Any, NoReturn

import numpy as np

from gpunn.engines.trace.ir import Node
from gpunn.errors import TraceError
from gpunn.operators import Operators

Axes = tuple[int, ...]  # the axes of a node that an array shows
MATRIX: Axes = 0, 1
COLUMN_VECTOR: Axes = (0,)  # one value for each row
ROW_VECTOR: Axes = (1,)  # one value for each column


class Traced(Operators):
    """An array that has a shape and a dtype, but no values yet.

    Its node is always a matrix. A vector or a scalar shows only some of the node's `axes`, and the
    others have a length of 1. Signed integers are held as floats, and report `int_dtype`.
    """

    device = "trace"

    def __init__(self, xp: Any, node: Node, axes: Axes = MATRIX, int_dtype: Any = None) -> None:
        self.xp = xp
        self.node = node
        self.axes = axes
        self.int_dtype = int_dtype
        self.shape = node.shape if axes == MATRIX else tuple(node.shape[axis] for axis in axes)
        self.ndim = len(axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        is_integer = self.int_dtype is not None
        dtype: np.dtype[Any] = self.int_dtype if is_integer else self.xp.dtypes[self.node.kind]
        return dtype

    def showing(self, axes: Axes) -> "Traced":
        """View the same node as a matrix, a vector or a scalar."""
        return Traced(self.xp, self.node, axes, self.int_dtype)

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
