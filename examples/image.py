"""Fit an image from its coordinates, with a sine network. This needs Matplotlib, for the image."""

import numpy as np
from matplotlib import cbook, image

from gpunn import nn

STEPS, BATCH = 4000, 1024


def portrait():
    """The US Navy's photograph of Grace Hopper, at 120 by 102 pixels, with colours from 0 to 1."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = image.imread(file, format="jpg")[:600, :510]
    return np.float32(pixels.reshape(120, 5, 102, 5, 3).mean(axis=(1, 3)) / 255)


def coordinates(height, width):
    axes = np.linspace(-1, 1, height), np.linspace(-1, 1, width)
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1, dtype=np.float32).reshape(-1, 2)


def learn(make_learner=nn.Learner, seed=0):
    pixels, rng = portrait(), np.random.default_rng(seed)
    x, colours = coordinates(*pixels.shape[:2]), pixels.reshape(-1, 3)

    sine = nn.Activation("sine")
    hidden = [nn.Dense(128, init="sine"), sine] * 3
    first, last = nn.Dense(128, init="sine_first"), nn.Dense(3, init="zero")
    network = nn.Sequential(first, sine, *hidden, last)
    learner = make_learner(network, x[:BATCH], seed=seed)
    for step in range(STEPS):
        learner.learning_rate = 0.003 * min(step / 100, 1 - step / STEPS)
        rows = rng.integers(len(x), size=BATCH)
        learner.step(x[rows], colours[rows])
    fitted = learner.predict(x).reshape(pixels.shape)
    return learner, -10 * np.log10(np.mean((fitted - pixels) ** 2))


if __name__ == "__main__":
    print(f"Peak signal over noise, in dB: {learn()[1]:.1f}")
