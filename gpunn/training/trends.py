"""Letting a model extrapolate along a date only if the date has shown a trend.

New rows nearly always have later dates. Far enough out, any weight that a date got by chance would
swamp the other inputs. So a date with no trend is clipped to its range in training.
"""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.model.fitted import Fitted
from gpunn.network.step import as_targets
from gpunn.tables.fitting import sample_numbers
from gpunn.training.plan import Plan

_MOST_ROWS = 5000
_MOST_CELLS = 2**22
_STANDARD_ERRORS = 4.0  # A trend's slope is at least so many from 0.


def with_trendless_dates_clipped(fitted: Fitted, plan: Plan) -> Fitted:
    config, data, encoding = plan.config, plan.data, fitted.encoding
    dates = np.unique(encoding.cycles.sources)
    if not (encoding.scaling and len(dates)):
        return fitted
    rng = data.pool.generator(config.seed)
    rows = data.training_rows[0]
    most_rows = min(_MOST_ROWS, _MOST_CELLS // max(encoding.width, config.outputs) + 10)
    tested_rows = np.sort(rng.permutation(rows)[: most_rows // data.pool.size + 1])
    is_trendless = np.array([not _has_trend(fitted, plan, tested_rows, date) for date in dates])
    if config.pretrained:  # A few more rows cannot disprove an old trend.
        is_trendless &= np.isin(dates, encoding.scaling.limited)
    sample = sample_numbers(encoding, data.examples.table, rows, rng, data.pool)
    scaling = encoding.scaling.bounded(sample, dates[is_trendless], times=1)
    if fitted.link != "exp":
        scaling = scaling.unbounded(dates[~is_trendless])
    return replace(fitted, encoding=replace(encoding, scaling=scaling))


@np.errstate(all="ignore")
def _has_trend(fitted: Fitted, plan: Plan, rows: Host, date: int) -> bool:
    """Hide this input from the model, and test whether the errors then rise or fall with it."""
    with plan.device.current():
        x = to_host(plan.source.inputs(rows)).astype(np.float64)
    time = plan.data.pool.concatenate(x[:, date])
    x[:, date] = time.mean()
    z = fitted.network.outputs(fitted.parameters[0], x, CPU.xp)
    y = as_targets(plan.source.y[rows], z, CPU.xp)
    errors = plan.data.pool.concatenate(plan.step.loss.slope(z, y, CPU.xp))

    # This is the t-test of the slope of a line through each output's errors.
    time = time - time.mean()
    errors = errors - errors.mean(axis=0)
    explained = (time @ errors) ** 2 / (time @ time)
    unexplained = (errors * errors).sum(axis=0) - explained
    return bool((explained * (len(time) - 2) > _STANDARD_ERRORS**2 * unexplained).any())
