"""Matplotlib figures, made without pyplot's global state or any need for a screen."""

import io
import os
from pathlib import Path
from typing import Any

from gpunn.errors import InputError
from gpunn.files import write_atomically


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("Plots need Matplotlib: install gpunn's plot extra.") from None
    return Figure((width, height), dpi=120, layout="constrained")


def image_format(path: str | os.PathLike[str]) -> str:
    name = Path(path).suffix.lower().removeprefix(".") or "png"
    if name not in new_figure(1, 1).canvas.get_supported_filetypes():
        raise InputError(f"Cannot draw a .{name} file. End the plot's name in .png, .svg or .pdf.")
    return name


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=image_format(path))
    write_atomically(path, image.getvalue())
