"""The fitted model: its predictions, its file, and the files of earlier releases."""

from gpunn.model.api import Model, load

__all__ = ["Model", "load"]
