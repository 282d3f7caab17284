"""onnxruntime gives what gpunn does."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse

import gpunn
from gpunn.network.activations import ACTIVATIONS
from tests.formats.samples import FOLDER, jobs
from tests.helpers import Snake, blobs, curve
from tests.model.tables import QUICK, TASKS, mixed


def hashed(text):
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def as_input(cells, kind):
    if kind == "tensor(double)":
        if cells.dtype.kind == "M":
            cells = cells - pd.Timestamp(0, tz=cells.dt.tz)
        return (cells.dt.total_seconds() if cells.dtype.kind == "m" else cells).to_numpy(float)
    texts = cells.astype(object).fillna("").map(str)
    return (
        texts.map(hashed).to_numpy(np.int64) if kind == "tensor(int64)" else texts.to_numpy(object)
    )


@pytest.fixture
def export(tmp_path):
    def export(model):
        model.to_onnx(path := tmp_path / "model.onnx")
        onnx.checker.check_model(path, full_check=True)
        return onnxruntime.InferenceSession(path)

    return export


def assert_matches(session, model, X):
    if isinstance(X, pd.DataFrame):
        feed = {i.name: as_input(X[i.name], i.type) for i in session.get_inputs()}
        assert list(feed) == list(X)
    else:
        feed = {"X": X}
    found = dict(zip([o.name for o in session.get_outputs()], session.run(None, feed)))
    expected = model.predict(X)
    assert found["prediction"].shape == expected.shape
    if model.task == "regression":
        np.testing.assert_allclose(found["prediction"], expected, rtol=1e-7, atol=1e-7)
        assert list(found) == ["prediction"]
    else:
        assert found["prediction"].tolist() == expected.tolist()
        np.testing.assert_allclose(found["probabilities"], model.predict_proba(X), atol=1e-7)


def strange_rows():
    X, _ = mixed(200, seed=1)
    X.loc[0:4, "colour"] = ["purple", "red", "GREEN ", "sky blue", "Red."]
    X.loc[5:8, "town"] = ["Nowhere", None, "town 7", "Town 7"]
    X.loc[9:10, "side"] = ["middle", None]
    X.loc[11:15, "shelf"] = [np.nan, -3, 2.25, 19, 400]
    X.loc[16:18, ["size", "income", "coded"]] = np.tile([[np.nan], [1e200], [-990]], 3)
    X.loc[19:20, "when"] = [pd.NaT, pd.Timestamp("1955-03-04 05:06:07")]
    return X


@pytest.mark.parametrize("task", TASKS)
def test_every_task_from_every_kind_of_column(task, export):
    (X, amounts), (target, options) = mixed(), TASKS[task]
    model = gpunn.train(X, target(amounts), **QUICK | options)
    assert_matches(export(model), model, strange_rows())


def test_that_table_has_every_kind_of_input():
    encoding = gpunn.train(*mixed(), **QUICK).fitted.encoding
    scaling = encoding.scaling
    assert all(map(len, (scaling.flagged, scaling.marked, scaling.ramped, scaling.tailed)))
    assert [encoding.labels[s.column] for s in encoding.statistics] == ["town", "shelf"]


@pytest.mark.parametrize("recipe", ["tabular", "smooth", "linear", "plain", "classic"])
def test_every_recipe_on_an_array(recipe, export):
    X, y = blobs()
    model = gpunn.train(X, y, recipe=recipe, epochs=5)
    session = export(model)
    assert_matches(session, model, X)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [0, 1, 2]
    assert session.run(None, {"X": X[:0]})[0].shape == (0,)


class Everything:
    is_surrogate = True

    def value(self, z, xp):
        gate = xp.astype((z > 0) & ~(z >= 2) | (z != z), z.dtype) + xp.ones_like(z)
        wave = xp.cos(z) * xp.expm1(-xp.square(z)) + xp.logaddexp(z, 0.0) + 2 ** -abs(z)
        gate += xp.bitwise_and(z > 1, xp.bitwise_invert(z > 3)) * (z < 2)
        return gate * xp.clip(wave, max=3) + xp.sum(z, axis=1, keepdims=True) / z.shape[1]

    def slope(self, z, a, xp):
        return xp.ones_like(z)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, gpunn.LeakyReLU(0.3), Snake(), Everything()])
def test_every_activation(activation, export):
    X, y = curve()
    model = gpunn.train(X, y, activation=activation, **QUICK)
    assert_matches(export(model), model, 3 * X)


def test_sorting_and_argmax_within_rows(export):
    def ranked(z, xp):
        return xp.sort(z, axis=1) + xp.astype(xp.argmax(z, axis=1, keepdims=True), z.dtype)

    X, y = curve()
    model = gpunn.train(X, y, activation=ranked, engine="eager", **QUICK)
    assert_matches(export(model), model, X)


def test_a_model_of_sparse_rows(export):
    X = scipy.sparse.random_array((300, 80), density=0.05, rng=0).tocsr()
    model = gpunn.train(X, X.sum(axis=1), **QUICK)
    assert_matches(export(model), model, X.toarray())


@pytest.mark.parametrize("name", ["model", "ensemble", "plain", "classic"])
def test_a_model_saved_by_the_first_release(name, export):
    model, X = gpunn.load(FOLDER / f"1-{name}.model"), jobs()[name][1]
    if isinstance(X, pd.DataFrame):
        X = X.assign(seen=pd.to_datetime(X["seen"], dayfirst=True))
    assert_matches(export(model), model, X)


def test_a_column_may_bear_the_name_of_an_output_or_a_node(export):
    X, y = curve()
    frame = pd.DataFrame(X, columns=["prediction", "_0", "prediction_input", "_Sub1"])
    model = gpunn.train(frame, y, **QUICK)
    session = export(model)
    names = [i.name for i in session.get_inputs()]
    assert names == ["prediction_input_input", *frame.columns[1:]]
    found = session.run(None, dict(zip(names, X.T.copy())))[0]
    np.testing.assert_allclose(found, model.predict(frame), atol=1e-7)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda z, xp: xp.nextafter(z, z + 1), r"xp\.nextafter cannot be exported"),
        (lambda z, xp: z if xp.max(z) > 0 else -z, "over rows cannot be exported"),
        (lambda z, xp: z[:, list(range(z.shape[1]))], "Indexing by"),
        (lambda z, xp: np.tanh(z), "Only xp's functions"),
    ],
)
def test_what_onnx_lacks_is_named_and_nothing_is_written(value, message, tmp_path):
    class Own(Everything):
        def value(self, z, xp):
            return value(z, xp)

    model = gpunn.train(*curve(), activation=Own(), engine="eager", **QUICK)
    with pytest.raises(gpunn.TraceError, match=f"In Own.*{message}"):
        model.to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_graph_runs_without_gpunn(tmp_path):
    X, y = blobs()
    gpunn.train(X, y, recipe="plain").to_onnx(tmp_path / "model.onnx")
    script = f"""
import sys; sys.modules["gpunn"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
print(session.run(None, {{"X": numpy.array({X[:3].tolist()})}})[0])"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[0 1 2]\n"
