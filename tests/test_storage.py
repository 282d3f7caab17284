import copy
import inspect
import json
import os
import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import gpunn
from gpunn.sklearn import MLPRegressor
from tests.helpers import DATA, ROOT, Snake, blobs, curve, flat

QUICK = {"recipe": "tabular", "hidden": 6, "epochs": 3}


def penguins():
    frame = pd.read_csv(DATA / "penguins.csv")
    days = pd.date_range("2007-11-01", periods=len(frame)).strftime("%d/%m/%Y")
    return frame.drop(columns="species").assign(seen=days), frame["species"]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (penguins, {"members": 2}),
        (curve, {"activation": gpunn.LeakyReLU(0.3), "dtype": "float64"}),
        (lambda: (blobs()[0], blobs()[1] > 0), {"recipe": "plain"}),
        (lambda: (blobs()[0], np.eye(3)[blobs()[1]]), {"recipe": "classic"}),
    ],
)
def test_a_model_comes_back_whole(tmp_path, data, options):
    X, y = data()
    model = gpunn.train(X, y, **QUICK | options)
    model.save(tmp_path / "model")
    copies = gpunn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for back in copies:
        np.testing.assert_array_equal(back.predict(X), model.predict(X), strict=True)
        np.testing.assert_array_equal(flat(back), flat(model), strict=True)
        assert (back.history, back.best_epoch) == (model.history, model.best_epoch)
        assert repr(back) == repr(model)


def test_a_file_of_format_version_1_still_predicts_what_it_did():
    expected = json.loads((ROOT / "tests/formats/1.json").read_text())
    X, _ = penguins()
    for name, predictions in expected.items():
        model = gpunn.load(ROOT / f"tests/formats/1-{name}.model")
        predict = model.predict if model.task == "regression" else model.predict_proba
        np.testing.assert_allclose(predict(X[::43]), predictions, rtol=1e-4)


def test_neither_file_nor_pickle_holds_training_rows(tmp_path):
    X, y = blobs(5000)
    frame = pd.DataFrame(X).assign(name=[f"Person {i % 100}" for i in range(5000)])
    model = gpunn.train(frame, y, **QUICK)
    model.save(tmp_path / "model")
    for content in (tmp_path / "model").read_bytes(), pickle.dumps(model):
        assert len(content) < X.nbytes / 8 and b"erson" not in content


def test_hashed_levels_still_match_whatever_their_case(tmp_path):
    number = np.arange(800) % 40
    frame = pd.DataFrame({"email": [f"user{n}@example.org" for n in number]})
    gpunn.train(frame, number % 3 == 0, hidden=16, epochs=60).save(tmp_path / "model")
    assert gpunn.load(tmp_path / "model").score(frame.map(str.upper), number % 3 == 0) == 1


def test_a_pickle_names_only_the_public_class():
    model = gpunn.train(*penguins(), **QUICK)
    texts = [arg for _, arg, _ in pickletools.genops(pickle.dumps(model)) if isinstance(arg, str)]
    assert [text for text in texts if "gpunn" in text] == ["gpunn"] and "Model" in texts


@pytest.mark.parametrize("kind", [gpunn.Model, gpunn.Huber, gpunn.InputError, MLPRegressor])
def test_the_source_of_a_public_class_can_be_shown(kind):
    assert f"class {kind.__name__}" in inspect.getsource(kind)


def test_a_users_activation_must_be_given_again(tmp_path):
    X, y = curve()
    model = gpunn.train(X, y, activation=Snake(), **QUICK)
    model.save(tmp_path / "model")
    with pytest.raises(gpunn.ModelFileError, match=r"activation=Snake\(\)"):
        gpunn.load(tmp_path / "model")
    back = gpunn.load(tmp_path / "model", activation=Snake())
    np.testing.assert_array_equal(back.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[:-9], "damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b"selu", b"relu"), "checksum"),
        (lambda content: content.replace(b'"gpunn":"3"', b'"gpunn":"9"'), "version 9.*Upgrade"),
        (lambda content: safetensors.numpy.save({"a": np.ones(1)}), "not a gpunn model"),
        (lambda content: pickle.dumps([1] * 50), "not a gpunn model"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, damage, message):
    path = tmp_path / "model"
    gpunn.train(*blobs(), activation="selu", **QUICK).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(gpunn.ModelFileError, match=message):
        gpunn.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model"):
        gpunn.train(*blobs(), **QUICK).save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
