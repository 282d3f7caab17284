"""Fast small neural networks, written once against the Array API, for CPUs and CUDA GPUs."""

from gpunn import nn
from gpunn.auto.api import train, tune
from gpunn.backend.selection import available_devices
from gpunn.bench.compare import compare_devices
from gpunn.bench.report import load_timings
from gpunn.errors import (
    CompileError,
    DeviceUnavailableError,
    DivergenceError,
    GpunnError,
    GpunnWarning,
    InputError,
    ModelFileError,
    OutOfMemoryError,
    RankError,
    TraceError,
)
from gpunn.model import Model, load
from gpunn.network.activations import LeakyReLU
from gpunn.network.losses import BinaryCrossEntropy, CrossEntropy, Huber, Quantile, Tweedie
from gpunn.network.optimizers import SGD, Adam
from gpunn.network.schedules import Cosine, Cyclic, Exponential, Linear
from gpunn.public import pickle_by_public_name
from gpunn.training.supervision import Epoch

__version__ = "0.3.0"
__all__ = [
    "SGD",
    "Adam",
    "BinaryCrossEntropy",
    "CompileError",
    "Cosine",
    "CrossEntropy",
    "Cyclic",
    "DeviceUnavailableError",
    "DivergenceError",
    "Epoch",
    "Exponential",
    "GpunnError",
    "GpunnWarning",
    "Huber",
    "InputError",
    "LeakyReLU",
    "Linear",
    "Model",
    "ModelFileError",
    "OutOfMemoryError",
    "Quantile",
    "RankError",
    "TraceError",
    "Tweedie",
    "available_devices",
    "compare_devices",
    "load",
    "load_timings",
    "nn",
    "train",
    "tune",
]

pickle_by_public_name(__name__, [globals()[name] for name in __all__])
