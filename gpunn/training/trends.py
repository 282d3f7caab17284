"""Following a date past the training rows only if it has shown a trend.

New rows nearly always have later dates. Far enough out, any weight that a date got by chance would
swamp the other inputs.
"""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.model.fitted import Fitted
from gpunn.network.step import as_targets
from gpunn.tables.fitting import sample_numbers
from gpunn.training.trainer import Trainer

_MOST_ROWS, _MOST_CELLS = 5000, 2**22  # to judge by
_STANDARD_ERRORS = 4.0  # from no trend at all


def with_idle_dates_held(fitted: Fitted, trainer: Trainer) -> Fitted:
    encoding, data = fitted.encoding, trainer.data
    dates = np.unique(encoding.cycles.sources)
    if not (encoding.scaling and len(dates)):
        return fitted
    rng, rows = np.random.default_rng([trainer.config.seed, data.ranks.rank]), data.training[0]
    most = min(_MOST_ROWS, _MOST_CELLS // max(encoding.width, trainer.config.outputs) + 10)
    some = np.sort(rng.permutation(rows)[: most // data.ranks.size + 1])
    is_idle = np.array([not _has_trend(fitted, trainer, some, date) for date in dates])
    if trainer.config.origin:  # a few more rows cannot disprove an old trend
        is_idle &= np.isin(dates, encoding.scaling.limited)
    sample = sample_numbers(encoding, data.examples.table, rows, rng, data.ranks)
    scaling = encoding.scaling.held_within(sample, dates[is_idle], times=1)
    if fitted.link != "exp":
        scaling = scaling.set_free(dates[~is_idle])
    return replace(fitted, encoding=replace(encoding, scaling=scaling))


@np.errstate(all="ignore")
def _has_trend(fitted: Fitted, trainer: Trainer, rows: Host, date: int) -> bool:
    """Whether the model's errors rise or fall with this input, once it is hidden from the model."""
    source, ranks = trainer.plan.source, trainer.data.ranks
    with trainer.plan.device.current():
        x = to_host(source.inputs(rows)).astype(np.float64)
    time = x[:, date].copy()
    x[:, date] = np.concatenate(ranks.gather(time)).mean()
    z = fitted.network.outputs(fitted.parameters[0], x, CPU.xp)
    errors = trainer.plan.step.loss.slope(z, as_targets(source.y[rows], z, CPU.xp), CPU.xp)
    time, errors = (np.concatenate(ranks.gather(own)) for own in (time, errors))
    time, errors = time - time.mean(), errors - errors.mean(axis=0)
    explained = (time @ errors) ** 2 / (time @ time)
    unexplained = (errors * errors).sum(axis=0) - explained
    return bool((explained * (len(time) - 2) > _STANDARD_ERRORS**2 * unexplained).any())
