"""The loss of a step that a GPU may not have taken yet."""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpunn.interface import Array
from gpunn.nn.learner_state import LearnerState


class QueuedLoss(NDArrayOperatorsMixin):
    """It acts as a float, and waits for the device when it is first used as one."""

    def __init__(self, state: LearnerState, totals: Array) -> None:
        self._unread: Any = state, totals
        self._value = np.nan

    def __float__(self) -> float:
        if self._unread:
            state, totals = self._unread
            self._value, self._unread = state.queued_loss(totals), None
        return self._value

    item = __float__

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # so that += makes a new number, as it does for a float
        plain = (float(value) if isinstance(value, QueuedLoss) else value for value in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __int__(self) -> int:
        return int(float(self))

    def __bool__(self) -> bool:
        return bool(float(self))

    def __hash__(self) -> int:
        return hash(float(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    def __repr__(self) -> str:
        return repr(float(self))
