"""Choosing the loss, and with it the number of the network's outputs."""

from collections.abc import Sequence

from gpunn.auto.recipes import Values
from gpunn.auto.request import Request
from gpunn.errors import InputError
from gpunn.network import losses
from gpunn.network.losses import Loss
from gpunn.network.own import OwnLoss
from gpunn.nn.own_parts import link_of
from gpunn.tables.targets import Targets

_USUAL_LOSSES: dict[str, Loss] = {
    "classification": losses.CrossEntropy(),
    "multilabel": losses.BinaryCrossEntropy(),
    "regression": losses.Squared(),
}
_POSSIBLE_LINKS = {  # that a user's loss may have been written for, the usual one first
    "classification": ["softmax", "sigmoid", "identity"],
    "multilabel": ["sigmoid", "identity"],
    "regression": ["identity", "exp", "sigmoid"],
}
_TASK_OF_LINK = {"softmax": "classification", "exp": "regression"}  # Other links suit any task.


def loss_and_outputs(values: Values, request: Request, targets: Targets) -> tuple[Loss, int]:
    task, outputs, pretrained = targets.task, targets.outputs, request.pretrained
    loss: Loss = values.get("loss") or _USUAL_LOSSES[task]
    if isinstance(loss, OwnLoss) and loss.link is None:
        link = pretrained.link if pretrained else link_of(loss, outputs, _POSSIBLE_LINKS[task])
        loss = OwnLoss(loss.source, link)
    if values.get("sigmoid_outputs") and values.get("loss") in (None, losses.Squared()):
        loss = losses.SigmoidSquared()

    is_quantile = isinstance(loss, losses.Quantile)
    if task != ("regression" if is_quantile else _TASK_OF_LINK.get(loss.link, task)):
        raise InputError(f"The loss {loss} does not suit {task}. Choose another, or none.")
    if task == "classification" and outputs == 2:
        if type(loss) is losses.CrossEntropy and values["one_output_for_two_classes"]:
            loss = losses.BinaryCrossEntropy(loss.smoothing)
        if isinstance(loss, losses.BinaryCrossEntropy):
            outputs = 1
    if not _suits_pretrained(loss, request, targets):
        raise InputError(f"The loss {loss} does not suit the outputs of the model to start from.")
    return loss, outputs


def quantiles_of(loss: Loss | None) -> list[float]:
    """The quantiles that each get a column. A single one, given as a bare number, needs none."""
    if isinstance(loss, losses.Quantile) and isinstance(loss.levels, Sequence):
        return list(map(float, loss.levels))
    return []


def _suits_pretrained(loss: Loss, request: Request, targets: Targets) -> bool:
    """Whether the loss keeps the meaning that a pretrained model's outputs have."""
    model = request.pretrained
    must_keep_link = model and (request.start or model.encoding.scaling)
    if model and must_keep_link and loss.link != model.link:
        return False
    if targets.knee is not None and not isinstance(loss, losses.Quantile):
        return False
    return quantiles_of(loss) == targets.quantiles
