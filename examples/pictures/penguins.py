"""The manual's pictures of the penguins table. Run it from the top of a clone.

python examples/pictures/penguins.py [folder]      (needs the plot and onnx extras)
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from matplotlib.figure import Figure

import gpunn

FOLDER = Path(sys.argv[1] if sys.argv[1:] else "docs/images")
TABLE = "examples/data/penguins.csv"


def command(*words):
    subprocess.run([sys.executable, "-m", "gpunn", *map(str, words)], check=True)


def draw_uncertainty():
    X = pd.read_csv(TABLE).dropna(subset="body_mass_g")
    y = X.pop("body_mass_g").to_numpy()
    figure = Figure((9, 3.4), dpi=100, layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)

    model = gpunn.train(X[::2], y[::2])
    order = model.predict(X[1::2]).argsort()
    (low, high), truth = model.predict_interval(X[1::2].iloc[order]), y[1::2][order]
    inside = np.mean((low <= truth) & (truth <= high))
    left.vlines(range(len(low)), low, high, "lightsteelblue")
    left.plot(truth, "k.", markersize=3)
    left.set(xlabel="test penguins, by prediction", ylabel="mass (g)")
    left.set_title(f"90% intervals hold {inside:.0%} of them")

    levels, lengths = [0.1, 0.5, 0.9], np.linspace(172, 231, 60)[:, None]
    model = gpunn.train(X[["flipper_length_mm"]], y, loss=gpunn.Quantile(levels))
    right.plot(X["flipper_length_mm"], y, "k.", markersize=3)
    right.plot(lengths, model.predict(lengths), label=[f"{level:.0%}" for level in levels])
    right.set(xlabel="flipper length (mm)", title="Quantiles")
    right.legend(reverse=True)
    figure.savefig(FOLDER / "uncertainty.png")


def draw_curves_and_effects(model):
    table = TABLE, "--drop-missing-targets"
    curves = "--recipe", "tabular", "--plot", FOLDER / "curves.png"
    command("train", *table, "--target", "body_mass_g", "--output", model, *curves)
    command("explain", model, *table, "--plot", FOLDER / "effects.png")


def draw_graph(model):
    command("train", TABLE, "--target", "species", "--output", model)
    command("export", model, model.with_suffix(".onnx"))
    graph = onnx.load(model.with_suffix(".onnx")).graph
    figure = Figure((9, 2.6), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.set_axis_off()
    box = {"boxstyle": "round,pad=0.8", "facecolor": "lightsteelblue"}
    title = f"penguins.onnx\n{len(graph.node)} nodes"
    centre = axes.text(0.5, 0.5, title, ha="center", va="center", bbox=box, zorder=4)
    for values, x, side, style in (
        (graph.input, 0.3, "right", "->"),
        (graph.output, 0.7, "left", "<-"),
    ):
        for place, value in enumerate(values):
            kind = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
            arrow = {"arrowstyle": style, "color": "grey", "patchB": centre.get_bbox_patch()}
            arrow["relpos"] = (float(side == "right"), 0.5)
            spot = x, 1 - (place + 0.5) / len(values)
            axes.annotate(
                f"{value.name}: {kind}", (0.5, 0.5), spot, arrowprops=arrow, ha=side, va="center"
            )
    figure.savefig(FOLDER / "onnx.png")


with tempfile.TemporaryDirectory() as scratch:
    draw_uncertainty()
    draw_curves_and_effects(Path(scratch, "mass"))
    draw_graph(Path(scratch, "species"))
