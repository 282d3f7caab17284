"""Networks of any layers, with feedforward, backprop and adjustment on any array library."""

from gpunn.network.containers import Residual, Sequential
from gpunn.network.layers import Activation, Dense, Dropout, Embedding, Fourier, LayerNorm
from gpunn.nn.learner import Learner
from gpunn.nn.pytorch import from_torch
from gpunn.nn.steps import adjust, backprop, feedforward, init
from gpunn.public import pickle_by_public_name

__all__ = [
    "Activation",
    "Dense",
    "Dropout",
    "Embedding",
    "Fourier",
    "LayerNorm",
    "Learner",
    "Residual",
    "Sequential",
    "adjust",
    "backprop",
    "feedforward",
    "from_torch",
    "init",
]

pickle_by_public_name(__name__, [globals()[name] for name in __all__])
