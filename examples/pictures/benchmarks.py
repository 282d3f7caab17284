"""The manual's pictures of speed and accuracy, from the benchmarks' latest results.

python examples/pictures/benchmarks.py [folder]      (needs the plot extra)
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

FOLDER = Path(sys.argv[1] if sys.argv[1:] else "docs/images")
RESULTS = Path(__file__).parent.parent / "benchmarks" / "results"


def draw_speed():
    seconds = pd.read_csv(RESULTS / "peers.csv").query("device == 'cpu'")
    figure = Figure((10, 3.4), dpi=100, layout="constrained")
    axes, places = figure.subplots(), np.arange(len(seconds))
    for shift, name in enumerate(["gpunn", "JAX", "PyTorch", "scikit-learn"]):
        speeds = seconds["gpunn"] / seconds[name]
        axes.bar(places + 0.2 * shift - 0.3, speeds, 0.2, label=name)
    axes.set_xticks(places, seconds["workload"] + "\n" + seconds["layers"], fontsize=6.5)
    axes.set(xlabel="workload, and its layers", ylabel="training speed, where gpunn's is 1")
    figure.legend(loc="outside upper center", ncols=4)
    figure.savefig(FOLDER / "speed.png")


def draw_accuracy():
    results = pd.read_csv(RESULTS / "accuracy.csv", header=[0, 1], index_col=0)
    loss, time = (results[n].div(results[n, "CatBoost"], axis=0) for n in ("loss", "seconds"))
    figure = Figure((7, 4), dpi=100, layout="constrained")
    axes = figure.subplots()
    for name, colour in ("gpunn", "C0"), ("CatBoost", "k"), ("LightGBM", "C1"):
        axes.scatter(time[name], loss[name], 14, colour, alpha=0.5)
        means = (np.exp(np.log(ratios[name]).mean()) for ratios in (time, loss))
        axes.scatter(*means, 160, colour, marker="D", edgecolors="white", label=name)
    axes.axhline(1, color="grey", linewidth=0.5)
    axes.set(xscale="log", xlabel="time over CatBoost's", ylabel="test loss over CatBoost's")
    axes.set_title("A dot for each table, and their geometric mean; lower is better", fontsize=10)
    axes.legend()
    figure.savefig(FOLDER / "accuracy.png")


draw_speed()
draw_accuracy()
