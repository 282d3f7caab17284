"""The pictures of the three programs that have loops of their own.

python examples/pictures/own_loops.py [folder]      (needs the plot extra, and Gymnasium)
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

sys.path.append(str(Path(__file__).parent.parent))
import cartpole
import image
import ratings

FOLDER = Path(sys.argv[1] if sys.argv[1:] else "docs/images")


def draw_cartpole():
    _, scores = cartpole.learn()
    figure = Figure((7, 3), dpi=100, layout="constrained")
    axes, steps = figure.subplots(), 1000 * np.arange(len(scores))
    axes.plot(steps, scores, ".-", alpha=0.5, label="the latest learner")
    axes.plot(steps, np.maximum.accumulate(scores), label="the best so far")
    axes.set(xlabel="steps of learning", ylabel="steps balanced, in five games")
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(FOLDER / "cartpole.png")


def draw_image():
    (learner, decibels), pixels = image.learn(), image.portrait()
    pictures = {"the original": pixels}
    for title, times in (f"fitted, {decibels:.0f} dB", 1), ("at three times the pixels a side", 3):
        shape = times * pixels.shape[0], times * pixels.shape[1]
        pictures[title] = learner.predict(image.coordinates(*shape)).reshape(*shape, 3)
    figure = Figure((7, 3), dpi=100, layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 3), pictures.items()):
        axes.imshow(picture.clip(0, 1), interpolation="nearest")
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()
    figure.savefig(FOLDER / "image.png")


def draw_ratings():
    _, errors = ratings.learn()
    figure = Figure((7, 3), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.plot(np.arange(1, len(errors) + 1) / 10, errors, ".-", label="on held-out ratings")
    axes.axhline(ratings.NOISE, color="grey", linestyle=":", label="noise alone")
    axes.set(xlabel="epochs", ylabel="root mean square error", ylim=(0, None))
    axes.legend()
    figure.savefig(FOLDER / "ratings.png")


draw_cartpole()
draw_image()
draw_ratings()
