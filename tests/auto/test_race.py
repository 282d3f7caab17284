"""The default's race between recipes, and when a run stops."""

import os
import signal

import numpy as np
import pytest
from scipy.special import expit

import gpunn
from gpunn.auto import race, recipes
from tests.helpers import blobs, curve, flat


def steps(rows=900):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(rows, 3))
    return X, (X[:, 0] * 7).astype(int) % 2 + 0.3 * rng.normal(size=rows)


def embeddings():
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=800)
    return 0.22 * rng.normal(size=(10, 150))[y] + rng.normal(size=(800, 150)), y


@pytest.fixture
def pilots(monkeypatch):
    """The trainer of each pilot."""
    seen, finish = [], race.fit_supervised
    monkeypatch.setattr(
        race, "fit_supervised", lambda trainer: seen.append(trainer) or finish(trainer)
    )
    return seen


@pytest.mark.parametrize(
    ("data", "winner", "members"),
    [(steps, "tabular", {8}), (curve, "smooth", {1, 2}), (embeddings, "linear", {8})],
)
def test_each_recipe_wins_its_own_kind_of_data(data, winner, members, pilots):
    X, y = data()
    epochs = []
    model = gpunn.train(X, y, callback=lambda epoch: epochs.append(epoch.number))
    assert model.recipe == winner and len(model.members) in members
    assert epochs == list(range(1, len(model.history["loss"]) + 1))
    assert [pilot.config.recipe for pilot in pilots[:3]] == ["tabular", "smooth", "linear"]
    for pilot in pilots:
        np.testing.assert_array_equal(pilot.data.held_out_rows, pilots[0].data.held_out_rows)
    np.testing.assert_array_equal(flat(model), flat(gpunn.train(X, y, recipe=winner)))


@pytest.mark.parametrize(
    ("option", "raced"),
    [
        ({"validation": 0}, 3),
        ({"epochs": 100}, 3),
        ({"batch_size": 32}, 3),
        ({"hidden": (48, 48)}, 2),
        ({"activation": "silu"}, 2),
    ],
)
def test_a_keyword_fixes_only_its_own_setting(option, raced, pilots):
    model = gpunn.train(*curve(), **option)
    assert [pilot.config.recipe for pilot in pilots] == ["tabular", "smooth", "linear"][:raced]
    assert model.recipe == "smooth"
    np.testing.assert_array_equal(
        flat(model), flat(gpunn.train(*curve(), recipe="smooth", **option))
    )


def test_a_winner_that_diverges_gives_way_to_the_next(monkeypatch, tmp_path):
    def wild(task, rows):  # only the final run has more than the pilots' rows
        return recipes.smooth(task, rows) | ({"learning_rate": 1e9} if rows > 250 else {})

    monkeypatch.setitem(recipes.RECIPES, "smooth", wild)
    monkeypatch.setattr(race, "_PILOT_ROWS", 250)
    model = gpunn.train(*curve(), checkpoint=tmp_path / "run")
    assert model.recipe == "tabular" and model.score(*curve(seed=1)) > 0.9
    assert gpunn.train(*curve(), checkpoint=tmp_path / "run").history == model.history
    with pytest.raises(gpunn.DivergenceError):
        gpunn.train(*curve(), recipe="smooth")


def test_pilots_take_a_sample_of_a_file_and_heed_weights_and_a_pair(tmp_path, pilots, monkeypatch):
    monkeypatch.setattr(race, "_PILOT_ROWS", 200)
    X, y = curve(500)
    is_spoiled = np.arange(500) % 5 == 0
    np.save(tmp_path / "X.npy", X)
    options = {"sample_weight": np.where(is_spoiled, 0, 1), "validation": curve(60, seed=1)}
    model = gpunn.train(np.load(tmp_path / "X.npy", mmap_mode="r"), y + 99 * is_spoiled, **options)
    assert model.recipe == "smooth" and model.score(*curve(seed=2)) > 0.98
    assert {(len(p.data.training_rows[0]), len(p.data.held_out_rows[0])) for p in pilots} == {
        (200, 60)
    }


def test_a_line_that_wins_only_for_want_of_rows_loses_on_more(pilots, monkeypatch):
    monkeypatch.setattr(race, "_PILOT_ROWS", 400)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 30))
    y = X.sum(axis=1) + 0.75 * X[:, 0] * X[:, 1] + rng.normal(size=6000)
    model = gpunn.train(X, y, callback=lambda epoch: True)
    assert model.recipe != "linear"
    assert [pilot.config.recipe for pilot in pilots if pilot.data.examples.y.size > 400][
        1
    ] == "linear"


def test_a_checkpoint_names_the_winner(tmp_path, pilots):
    X, y = curve()
    options = {"checkpoint": tmp_path / "run.state"}
    gpunn.train(X, y, callback=lambda epoch: epoch.number == 5, **options)
    pilots.clear()
    resumed = gpunn.train(X, y, **options)
    assert resumed.recipe == "smooth" and not pilots
    np.testing.assert_array_equal(flat(resumed), flat(gpunn.train(X, y)))


def test_ctrl_c_during_the_race_gives_the_best_pilot(monkeypatch):
    finish = race.fit_supervised

    def interrupted(trainer):
        if trainer.config.recipe == "linear":
            os.kill(os.getpid(), signal.SIGTERM)
        return finish(trainer)

    monkeypatch.setattr(race, "fit_supervised", interrupted)
    with pytest.raises(SystemExit) as caught:
        gpunn.train(*curve())
    assert caught.value.model.recipe == "smooth" and caught.value.model.score(*curve()) > 0.9


def test_a_line_is_followed_past_its_end():
    x = np.random.default_rng(0).uniform(0, 100, (400, 1))
    assert gpunn.train(x, 2 * x[:, 0] - 30).predict([[200.0]])[0] == pytest.approx(370, rel=0.1)


def test_a_run_that_only_overfits_stops_unless_patience_says_otherwise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 10))
    y = rng.random(600) < expit(X[:, 0])
    model = gpunn.train(X, y, recipe="tabular", epochs=60)
    assert model.best_epoch <= len(model.history["loss"]) <= 28
    assert len(gpunn.train(X, y, recipe="tabular", epochs=60, patience=60).history["loss"]) == 60


def test_a_run_that_keeps_gaining_goes_to_the_end():
    assert len(gpunn.train(*curve(), epochs=30).history["loss"]) == 30


def test_on_many_rows_members_go_through_them_side_by_side(monkeypatch):
    from gpunn.training import order, source

    monkeypatch.setattr(order, "_MANY_ROWS", 1000)
    orders, fetch = [], source.Source.fetch
    monkeypatch.setattr(source.Source, "fetch", lambda s, o: orders.append(o) or fetch(s, o))
    gpunn.train(*blobs(4000), recipe="tabular", hidden=2, members=8, epochs=1, engine="compiled")
    assert len(np.unique(orders[0][:, :8])) < 1.3 * orders[0][0, :8].size
    assert all(len(np.unique(own[own >= 0])) == (own >= 0).sum() >= 3500 for own in orders[0])
