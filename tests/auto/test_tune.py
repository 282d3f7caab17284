import os
import pickle
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import gpunn
from gpunn.auto import api, trials, tuning
from gpunn.training import signals
from gpunn.training.trainer import Trainer
from tests.helpers import blobs, curve, flat

SMALL = {"recipe": "tabular", "hidden": (16, 16), "epochs": 30, "trials": 8, "engine": "compiled"}


def test_it_finds_a_better_rate_and_drops_the_weak_in_rounds(capsys):
    X, y = curve()
    options = SMALL | {
        "recipe": "plain",
        "batch_size": 32,
        "dropout": 0,
        "members": 2,
        "optimizer": "sgd",
    }
    model = gpunn.tune(X, y, progress=True, **options)
    del options["trials"]
    assert model.score(*curve(seed=1)) > gpunn.train(X, y, **options).score(*curve(seed=1)) + 0.1
    table = model.trials
    assert len(table) == 8 and table["score"].is_monotonic_increasing
    assert set(table["dropout"]) == {0} and set(table["hidden"]) == {(16, 16)}
    assert set(table["epochs"]) == {6, 14, 30} and table["members"].sum() == len(model.members) == 2
    own = table[(table["learning_rate"] == 0.001) & (table["weight_decay"] == 0)]
    assert own["epochs"].tolist() == [30]
    rates = [member.history["learning_rate"][0] for member in model.members]
    assert rates == table["learning_rate"].repeat(table["members"]).tolist()
    assert "Round 2" in capsys.readouterr().err
    assert pickle.loads(pickle.dumps(model)).trials.equals(table)


def test_it_races_first_and_tries_a_wider_shape():
    model = gpunn.tune(*curve(), trials=4, epochs=300)
    assert model.recipe == "smooth"
    assert set(model.trials["hidden"]) == {(96, 96, 96), (192, 192, 192)}
    assert model.score(*curve(seed=1)) > 0.95 and gpunn.train(*blobs(60), epochs=1).trials is None


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_a_trial_that_diverges_is_dropped_and_the_rest_go_on(monkeypatch, engine):
    def with_a_wild_one(*arguments):
        shapes = trials.draw_trials(*arguments)
        shapes[0][1].settings["learning_rate"] = 1e6
        return shapes

    monkeypatch.setattr(tuning, "draw_trials", with_a_wild_one)
    model = gpunn.tune(*curve(), optimizer="sgd", **SMALL | {"engine": engine})
    wild = model.trials.iloc[-1]
    assert (wild["learning_rate"], wild["members"]) == (1e6, 0) and np.isnan(wild["score"])
    assert np.isfinite(flat(model)).all() and model.engine == engine


def test_a_stopped_search_gives_the_best_so_far_and_goes_on_from_its_checkpoint(
    tmp_path, monkeypatch
):
    finish, options = tuning.fit_supervised, SMALL | {"checkpoint": tmp_path / "run.state"}

    def interrupted(trainer, *arguments, **keywords):
        if trainer.config.title.startswith("Round 3"):
            os.kill(os.getpid(), signal.SIGTERM)
        return finish(trainer, *arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setattr(tuning, "fit_supervised", interrupted)
        gpunn.tune(*curve(), **options)
    assert (
        caught.value.model.score(*curve()) > 0.7 and caught.value.model.trials["epochs"].max() == 14
    )
    resumed, unbroken = gpunn.tune(*curve(), **options), gpunn.tune(*curve(), **SMALL)
    np.testing.assert_array_equal(flat(resumed), flat(unbroken))
    assert resumed.trials.equals(unbroken.trials)


@pytest.mark.parametrize("option", [{"validation": 0}, {"trials": 0}, {"seconds": 0}])
def test_refusals(option):
    with pytest.raises(gpunn.InputError, match=next(iter(option))):
        gpunn.tune(*curve(), **option)


@pytest.fixture
def clock(monkeypatch):
    """A second passes with each call of an engine, and at no other time."""
    now, take_steps = [0.0], Trainer._take_steps

    def slowly(*arguments):
        now[0] += 1
        take_steps(*arguments)

    monkeypatch.setattr(Trainer, "_take_steps", slowly)
    monkeypatch.setattr(signals, "monotonic", lambda: now[0])
    for module in api, tuning:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


@pytest.mark.parametrize(
    ("seconds", "has_searched", "is_whole"),
    [(10, False, False), (50, False, True), (215, True, True), (10_000, True, True)],
)
def test_it_keeps_to_its_seconds_with_the_best_model_so_far(clock, seconds, has_searched, is_whole):
    X, y = curve()
    options = SMALL | {"members": 2, "validation": 0.25}
    with nullcontext() if is_whole else pytest.warns(gpunn.GpunnWarning, match="ran out"):
        model = gpunn.tune(X, y, seconds=seconds, **options)
    assert clock[0] <= seconds + 1 and model.score(X, y) > 0.3
    assert (model.trials is not None, model.fitted.intervals is not None) == (
        has_searched,
        is_whole,
    )
    if seconds == 10_000:
        np.testing.assert_array_equal(flat(model), flat(gpunn.tune(X, y, **options)))


def test_time_that_runs_out_in_the_race_gives_the_best_pilot(clock):
    with pytest.warns(gpunn.GpunnWarning, match="ran out"):
        model = gpunn.tune(*curve(), seconds=60)
    assert clock[0] == 61 and model.score(*curve()) > 0.7


@pytest.mark.filterwarnings("ignore:The .* seconds ran out")
def test_calls_that_run_out_of_time_add_up_in_a_checkpoint(clock, tmp_path):
    options = SMALL | {"members": 2, "validation": 0.25, "checkpoint": tmp_path / "run"}
    models = [gpunn.tune(*curve(), seconds=12, **options) for _ in range(14)]
    assert [len(model.history["loss"]) for model in models[:3]] == [13, 26, 30]
    assert models[-1].trials is not None and models[-1].trials["members"].sum() == 2
    for again in {"seconds": 0.5}, {}:
        model = gpunn.tune(*curve(), **options | again)
        np.testing.assert_array_equal(flat(model), flat(models[-1]))
        assert model.trials.equals(models[-1].trials)


def test_a_solved_line_has_nothing_left_to_tune():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = gpunn.tune(X, X @ [1, 2, 3])
    assert (model.recipe, len(model.trials)) == ("linear", 1) and model.score(
        X, X @ [1, 2, 3]
    ) > 0.999
