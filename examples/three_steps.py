"""Train a 4-5-3 network by hand. The argument is numpy, cupy, torch, jax or array_api_strict."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from gpunn import nn

library = sys.argv[1] if len(sys.argv) > 1 else "numpy"
xp = importlib.import_module("jax.numpy" if library == "jax" else library)


def read(name):
    """The measurements about their middles, and a one-hot row for each species."""
    table = pd.read_csv(Path(__file__).parent / "data" / name)
    target = pd.get_dummies(table.pop("species"))
    centred = table - [6, 3, 4, 1]
    return xp.asarray(np.float32(centred)), xp.asarray(np.float32(target))


network = nn.Sequential(
    nn.Dense(5), nn.Activation("sigmoid"), nn.Dense(3), nn.Activation("sigmoid")
)


def step(parameters, state, x, target):
    output, saved = nn.feedforward(network, parameters, x)
    gradients = nn.backprop(network, parameters, saved, output - target)
    return nn.adjust(parameters, gradients, state, optimizer="sgd", learning_rate=0.1)


if library == "jax":
    step = importlib.import_module("jax").jit(step)

x, target = read("iris_train.csv")
parameters, state = nn.init(network, x, seed=0), None
for _ in range(1000):
    parameters, state = step(parameters, state, x, target)

x, target = read("iris_test.csv")
output, _ = nn.feedforward(network, parameters, x)
is_right = xp.argmax(output, axis=1) == xp.argmax(target, axis=1)
print(f"Test accuracy {int(xp.count_nonzero(is_right)) / x.shape[0]:.4f}")
