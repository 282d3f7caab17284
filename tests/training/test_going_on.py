"""Training that goes on: from a model with `start`, and from a `checkpoint`."""

import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import gpunn
from gpunn.sklearn import TabularClassifier
from gpunn.training.trainer import Trainer
from tests.formats import samples
from tests.helpers import ROOT, Snake, assert_same_training, blobs, curve, flat
from tests.training.test_best_model import Pinball

QUICK = {"recipe": "tabular", "hidden": 16, "epochs": 30, "batch_size": 32}
STILL = {"learning_rate": 1e-12, "epochs": 1, "validation": 0}


def labelled(rows, seed=0):
    X, y = blobs(rows, seed=seed)
    return pd.DataFrame(X, columns=list("abcde")), np.array(["p", "q", "r"])[y]


@pytest.mark.parametrize("options", [{"members": 2}, {"recipe": "plain"}, {"recipe": "classic"}])
def test_start_keeps_the_encoding_classes_and_weights_and_leaves_its_model_be(options):
    X, y = labelled(300)
    first = gpunn.train(X, y, **QUICK | options)
    before = pickle.dumps(first.fitted.members)
    some = y != "q"
    second = gpunn.train(X[some].iloc[:, ::-1] * 3, y[some], start=first, **STILL)
    np.testing.assert_allclose(second.predict_proba(X), first.predict_proba(X), atol=1e-5)
    assert (second.recipe, repr(second)[:40]) == (first.recipe, repr(first)[:40])
    gpunn.train(X, y, start=first, epochs=3)
    assert pickle.dumps(first.fitted.members) == before


def test_fine_tuning_on_a_few_rows_beats_both_the_old_model_and_a_new_one(tmp_path):
    def shifted(rows, seed):
        X, y = curve(rows, inputs=8, seed=seed)
        return X, y + 0.7 * X[:, 2]

    gpunn.train(*curve(3000, inputs=8), hidden=32, epochs=60).save(tmp_path / "model")
    old = gpunn.load(tmp_path / "model")
    tuned, new = gpunn.train(*shifted(60, 1), start=old), gpunn.train(*shifted(60, 1), hidden=32)
    errors = [1 - model.score(*shifted(1000, 2)) for model in (tuned, old, new)]
    assert errors[0] < 0.7 * min(errors[1:])


@pytest.mark.parametrize("name", ["model", "ensemble", "plain", "classic", "own-activation"])
@pytest.mark.filterwarnings("ignore::gpunn.GpunnWarning")
def test_a_model_from_0_1_0_can_be_the_start(name):
    frame, numbers, labels, amounts = samples.tables()
    y = {
        "ensemble": np.c_[amounts, numbers[:, 0]],
        "plain": labels == "Adelie",
        "own-activation": amounts,
    }
    X, y = frame if name in ("model", "ensemble") else numbers, y.get(name, labels)
    old = pickle.loads((samples.FOLDER / f"1-{name}.pickle").read_bytes())
    same = gpunn.train(X, y, start=old, **STILL)
    np.testing.assert_allclose(flat(same), flat(old), atol=1e-6)
    assert same.recipe == (name if name in ("plain", "classic") else "tabular")
    losses = gpunn.train(X, y, start=old, epochs=30, validation=0).history["loss"]
    if name == "classic":  # its sample has saturated at outputs of 0, so each row costs a half
        assert losses[0] == pytest.approx(len(y) / 2)
    else:
        assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": ["p", "z"] * 30}, "'z', which is not among the classes"),
        ({"X": labelled(60)[0].drop(columns="c")}, "no column 'c'"),
        ({"hidden": 9}, r"hidden is \(9,\), but the start model's is \(16,\)"),
        ({"recipe": "plain"}, "recipe is plain"),
        ({"activation": Snake()}, "activation is Snake, but the start model's is Mish"),
        ({"task": "regression"}, "task is regression"),
        ({"loss": "squared"}, "does not suit the outputs"),
        ({"start": "model.safetensors"}, "gpunn.load"),
    ],
)
def test_what_disagrees_with_the_start_is_refused_by_name(changes, message):
    X, y = labelled(60)
    with pytest.raises(gpunn.InputError, match=message):
        gpunn.train(**{"X": X, "y": y, "start": gpunn.train(X, y, **QUICK)} | changes)


def test_the_start_keeps_its_loss_or_asks_for_the_users_own_again():
    X, y = curve()
    for loss in gpunn.Huber(0.3), Pinball():
        first = gpunn.train(X, y, loss=loss, **QUICK)
        expected = gpunn.train(X, y, start=first, loss=loss, epochs=2)
        assert gpunn.train(X, y, start=first, epochs=2).history == expected.history
    with pytest.raises(gpunn.InputError, match="loss was your own"):
        gpunn.train(X, y, start=pickle.loads(pickle.dumps(first)))


def job(**options):
    settings = {"hidden": (12, 12), "epochs": 60, "batch_size": 32, "members": 2, "patience": 40}
    return gpunn.train(*blobs(400), recipe="tabular", device="cpu", threads=2, **settings | options)


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(flat(found), flat(expected))
    assert [m.history for m in found.members] == [m.history for m in expected.members]


KILLED = """
import os, signal, sys
from gpunn.engines import choose
from gpunn.training import checkpoint, progress
from tests.training.test_going_on import job
checkpoint.SECONDS_BETWEEN_SAVES = choose._CALL_SECONDS = 0
calls = iter(range(int(sys.argv[3]), -1, -1))
progress.Progress.advance = lambda *_: next(calls) or os.kill(os.getpid(), signal.SIGKILL)
job(checkpoint=sys.argv[1], engine=sys.argv[2])
"""


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_a_run_killed_twice_in_mid_epoch_gives_the_bits_of_an_unbroken_one(tmp_path, engine):
    path, seen = tmp_path / "run.state", []
    for calls in "133", "204":
        killed = subprocess.run([sys.executable, "-c", KILLED, path, engine, calls], cwd=ROOT)
        assert killed.returncode == -signal.SIGKILL
    resumed = job(checkpoint=path, engine=engine, callback=lambda epoch: seen.append(epoch.number))
    assert seen[0] == (133 + 204) // 11 + 1 and resumed.engine == engine
    assert_same_bits(resumed, job(engine=engine))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_a_finished_run_takes_no_more_steps(
    tmp_path, monkeypatch, number, error
):
    path, seen, expected = tmp_path / "run.state", [], job()
    old = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(error):
        job(
            checkpoint=path,
            callback=lambda epoch: epoch.number == 7 and os.kill(os.getpid(), number),
        )
    signal.signal(signal.SIGINT, old)
    assert_same_bits(job(checkpoint=path, callback=lambda e: seen.append(e.number)), expected)
    assert seen[0] == 8
    monkeypatch.setattr(Trainer, "_take_steps", lambda *_: pytest.fail("it trained again"))
    assert_same_bits(job(checkpoint=path), expected)


def test_another_engine_goes_on_to_rounding_and_a_small_tables_refit_goes_on_too(tmp_path):
    options = {"hidden": 8, "dtype": "float64"}
    stop = {"callback": lambda epoch: epoch.number == 3, "engine": "eager"}
    gpunn.train(*curve(100), checkpoint=tmp_path / "run", **options | stop)
    resumed = gpunn.train(*curve(100), checkpoint=tmp_path / "run", engine="compiled", **options)
    assert_same_training(resumed, gpunn.train(*curve(100), **options))


@pytest.mark.parametrize(
    ("damage", "changes", "message"),
    [
        (lambda content: content[:-50], {}, "is damaged"),
        (lambda content: b"", {}, "is damaged"),
        (lambda content: content[:-1] + b"\x01", {}, "checksum"),
        (bytes, {"X": labelled(90, seed=1)[0]}, "differs in its data"),
        (bytes, {"y": np.char.upper(labelled(90)[1])}, "differs in its data"),
        (bytes, {"sample_weight": np.arange(90)}, "differs in its"),
        (bytes, {"dropout": 0.3}, "differs in its dropout"),
        (bytes, {"seed": 1}, "differs in its seed"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_left_as_it_is(
    tmp_path, damage, changes, message
):
    call = dict(zip("Xy", labelled(90)), checkpoint=tmp_path / "run", **QUICK)
    gpunn.train(**call)
    (tmp_path / "run").write_bytes(content := damage((tmp_path / "run").read_bytes()))
    with pytest.raises(gpunn.InputError, match=message):
        gpunn.train(**call | changes)
    assert (tmp_path / "run").read_bytes() == content


def test_a_model_is_no_checkpoint_and_a_checkpoint_no_model(tmp_path):
    gpunn.train(*blobs(), checkpoint=tmp_path / "run", **QUICK).save(tmp_path / "model")
    with pytest.raises(gpunn.ModelFileError, match="not a gpunn model"):
        gpunn.load(tmp_path / "run")
    with pytest.raises(gpunn.ModelFileError, match="not a gpunn checkpoint"):
        gpunn.train(*blobs(), checkpoint=tmp_path / "model", **QUICK)


def test_a_checkpoint_tells_apart_column_types_and_metric_functions(tmp_path):
    X = pd.DataFrame({"a": np.arange(90) % 5, "b": np.arange(90) * 7 % 11})
    y, options = X["a"] % 2 == 0, {"hidden": 4, "epochs": 2, "checkpoint": tmp_path / "run.state"}
    gpunn.train(X, y, metric=lambda y, p: p[:, 0].mean(), **options)
    with pytest.raises(gpunn.InputError, match="its data"):
        gpunn.train(X.astype({"a": "category"}), y, metric=lambda y, p: p[:, 0].mean(), **options)
    with pytest.raises(gpunn.InputError, match="its metric"):
        gpunn.train(X, y, metric=lambda y, p: -p[:, 0].mean(), **options)


def test_going_on_with_a_few_rows_keeps_the_temperature():
    X, y = blobs()
    first = gpunn.train(X, y, hidden=8, epochs=10)
    tuned = gpunn.train(X[:12], y[:12], start=first, learning_rate=1e-9, epochs=2)
    np.testing.assert_allclose(tuned.predict_proba(X), first.predict_proba(X), atol=1e-4)


def test_a_metric_gets_the_users_own_numbers_and_must_give_one():
    X, y = blobs()
    seen, options = [], {"hidden": 4, "epochs": 1, "task": "regression"}
    gpunn.train(X, y * 0.1, metric=lambda truth, _: seen.extend(truth) or 0, **options)
    assert set(seen) == {0, 0.1, 0.2}
    with pytest.raises(gpunn.InputError, match="metric gave NaN"):
        gpunn.train(X, y, metric=lambda *_: np.nan, **options)


def test_estimators_go_on_with_some_classes_and_with_cloned_weights():
    X, y = blobs()
    labels = np.array(["low", "high", "medium"])[y]
    first = gpunn.train(X, labels, hidden=8, epochs=20)
    some = TabularClassifier(start=first, epochs=1).fit(X[y < 2], labels[y < 2].tolist())
    assert some.classes_.tolist() == ["high", "low", "medium"]
    estimator = TabularClassifier(hidden=8, weights=first.weights, epochs=1, learning_rate=1e-9)
    for copy in clone(estimator), pickle.loads(pickle.dumps(estimator)):
        assert (copy.fit(X, labels).predict(X) == first.predict(X)).all()


def closure(weights):
    return lambda y, p: float(p[:, 0].mean() * weights[0])


class Scorer:
    def __init__(self, weights):
        self.weights = weights

    def score(self, y, p):
        return float(p[:, 0].mean() * self.weights[0])


@pytest.mark.parametrize("form", [list, np.array])
@pytest.mark.parametrize("make", [closure, lambda weights: Scorer(weights).score])
def test_a_checkpoint_tells_apart_functions_that_differ_only_in_what_they_hold(
    make, form, tmp_path
):
    options = {"recipe": "linear", "epochs": 2, "checkpoint": tmp_path / "run"}
    for _ in range(2):
        gpunn.train(*blobs(), metric=make(form([1.0])), **options)
    with pytest.raises(gpunn.InputError, match="a value that its metric uses"):
        gpunn.train(*blobs(), metric=make(form([-1.0])), **options)


def test_a_metric_that_keeps_a_log_and_an_estimator_with_no_seed_still_go_on(tmp_path):
    log = []
    options = {"recipe": "linear", "epochs": 2, "members": 1, "checkpoint": tmp_path / "run"}
    for _ in range(2):
        estimator = TabularClassifier(random_state=None, metric=lambda *_: log.append(0) or 0)
        estimator.set_params(**options).fit(*blobs())
    assert len(log) == 2
