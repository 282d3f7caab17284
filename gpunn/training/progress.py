"""A progress bar for terminals and notebooks."""

import sys
import time
from collections.abc import Callable
from typing import Any

_QUIET_SECONDS = 0.5  # A shorter job gets no bar, and never imports tqdm.
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| epoch {n:.0f}/{total} [{elapsed}<{remaining}{postfix}]"


class Progress:
    def __init__(self, wanted: bool | None, title: str, epochs: int) -> None:
        is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._is_shown = is_watched if wanted is None else wanted
        self._epochs = epochs
        self._starts_at = time.monotonic() + (0 if wanted else _QUIET_SECONDS)
        self._title = title
        self._bar: Any = None

    def advance(self, epochs: float, latest: Callable[[str], float | None]) -> None:
        if self._bar is None and self._is_shown and time.monotonic() >= self._starts_at:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._title, total=self._epochs, initial=epochs, bar_format=_FORMAT
            )
        if self._bar is not None:
            figures = {"loss": latest("loss"), "validation": latest("validation_loss")}
            shown = [f"{name} {value:.4g}" for name, value in figures.items() if value is not None]
            self._bar.set_postfix_str(", ".join(shown), refresh=False)
            self._bar.update(epochs - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
