"""The learning curves that `gpunn train --plot` draws."""

from pathlib import Path

from gpunn.escaping import printable
from gpunn.figures import new_figure, save_figure
from gpunn.model import Model


def plot_curves(model: Model, title: str, path: Path) -> None:
    history = model.history
    error = "RMSE in the network's units" if model.task == "regression" else "error rate"
    panels = {"loss": {"loss": "training", "validation_loss": "held out"}}
    if "validation_error" in history:
        panels[error] = {"validation_error": "held out"}
    panels["learning rate"] = {"learning_rate": "training"}

    figure = new_figure(4 * len(panels), 3.6)
    figure.suptitle(printable(title), parse_math=False)  # a $ in a column's name is not maths
    for axes, (label, curves) in zip(figure.subplots(1, len(panels)), panels.items()):
        for name in filter(history.__contains__, curves):
            values, colour = history[name], "C0" if curves[name] == "training" else "C1"
            axes.plot(range(1, len(values) + 1), values, colour, label=curves[name])
        axes.axvline(model.best_epoch, color="grey", linestyle=":", label="epoch kept")
        axes.set(xlabel="epoch", ylabel=label)
    figure.axes[0].legend()
    save_figure(figure, path)
