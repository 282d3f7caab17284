"""The learning curves that `gpunn train --plot` draws."""

from pathlib import Path

from gpunn.escaping import printable
from gpunn.figures import new_figure, save_figure
from gpunn.model import Model


def plot_curves(model: Model, title: str, path: Path) -> None:
    history = model.history
    # Each panel's label, and the keys of the history that it shows.
    panels = {"loss": ["loss", "validation_loss"]}
    if "validation_error" in history:
        error = "RMSE of the scaled target" if model.task == "regression" else "error rate"
        panels[error] = ["validation_error"]
    panels["learning rate"] = ["learning_rate"]

    figure = new_figure(4 * len(panels), 3.6)
    figure.suptitle(printable(title), parse_math=False)  # A $ in a column's name is not maths.
    for axes, (label, keys) in zip(figure.subplots(1, len(panels)), panels.items()):
        for key in keys:
            if key not in history:
                continue
            name, colour = ("held out", "C1") if "validation" in key else ("training", "C0")
            epochs = range(1, len(history[key]) + 1)
            axes.plot(epochs, history[key], colour, label=name)
        axes.axvline(model.best_epoch, color="grey", linestyle=":", label="epoch kept")
        axes.set(xlabel="epoch", ylabel=label)
    figure.axes[0].legend()
    save_figure(figure, path)
