"""All that `train` and a model do, they do with any layers."""

import functools
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone

import gpunn
from gpunn import nn
from gpunn.sklearn import TabularClassifier, TabularRegressor
from tests.helpers import assert_same_training, blobs, curve, flat, needed
from tests.model.tables import TASKS, mixed
from tests.nn.parts import EVERY_LAYER, GLU, Gate, rows_with_ids, softmax, softsign

BLOCK = nn.Residual(nn.LayerNorm(), nn.Dense(16), nn.Activation("gelu"), nn.Dense(16))
RESIDUAL = [nn.Dense(16), BLOCK]
X, y = rows_with_ids(400)


@pytest.fixture(scope="module")
def model():
    return gpunn.train(X, y, layers=EVERY_LAYER, members=2, epochs=150, recipe="smooth", seed=0)


def test_it_learns_and_adds_the_output_layer(model):
    assert model.score(*rows_with_ids(seed=1)) > 0.95
    assert model.network[:-1] == nn.Sequential(EVERY_LAYER) and model.network[-1].width == 1


@pytest.mark.parametrize("recipe", ["auto", "tabular", "smooth", "linear", "plain", "classic"])
def test_every_recipe_takes_layers(recipe):
    options = {"recipe": recipe, "epochs": 100, "learning_rate": 0.002, "seed": 0}
    model = gpunn.train(*blobs(), layers=RESIDUAL, **options)
    assert model.score(*blobs(seed=1)) > 0.9 and model.network[1] == BLOCK


@pytest.mark.parametrize("task", TASKS)
def test_every_task_on_a_raw_table_comes_back_from_its_file(task, tmp_path):
    (table, amounts), (target, options) = mixed(), TASKS[task]
    options = {name: value for name, value in options.items() if name != "hidden"}
    model = gpunn.train(table, target(amounts), layers=RESIDUAL, epochs=2, **options)
    model.save(tmp_path / "model")
    loaded = gpunn.load(tmp_path / "model")
    assert loaded.network == model.network
    np.testing.assert_array_equal(loaded.predict(table), model.predict(table))


def test_a_users_own_layers_are_passed_again_and_checked(model, tmp_path):
    model.save(path := tmp_path / "model")
    for again in gpunn.load(path, layers=EVERY_LAYER), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(again.predict(X), model.predict(X))
    with pytest.raises(gpunn.ModelFileError, match=r"Gate, WithNorm, GLU, softsign.*layers=\["):
        gpunn.load(path)
    for last in [GLU(8), nn.Activation(softsign)], [GLU(7), nn.Activation(softmax)]:
        with pytest.raises(gpunn.ModelFileError, match="do not compute what"):
            gpunn.load(path, layers=EVERY_LAYER[:-2] + last)


def test_each_layer_keeps_its_own_activation_in_the_file(tmp_path):
    kinds = "tanh", gpunn.LeakyReLU(0.3), "sine"
    layers = [layer for kind in kinds for layer in (nn.Dense(4), nn.Activation(kind))]
    model = gpunn.train(X, y, layers=layers, epochs=2)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(gpunn.load(tmp_path / "model").predict(X), model.predict(X))


def test_parameters_and_features_are_those_of_the_three_steps(model):
    with pytest.raises(AttributeError, match=r"model.members\[0\].parameters"):
        model.parameters  # noqa: B018
    for layer, end in (None, -1), (0, 1), (3, 4), (-1, None):
        each = [
            nn.feedforward(model.network[:end], member.parameters, model.encode(X))[0]
            for member in model.members
        ]
        np.testing.assert_allclose(model.features(X, layer=layer), np.hstack(each), atol=1e-5)
    with pytest.raises(gpunn.InputError, match="from 0 to 7"):
        model.features(X, layer=8)


def test_the_jacobian_matches_central_differences(model):
    slopes = model.jacobian(X[:5])[:, 0]
    assert not slopes[:, :2].any()
    for column in 2, 3:
        nudge = 1e-6 * np.eye(4)[column]
        expected = (model.predict(X[:5] + nudge) - model.predict(X[:5] - nudge)) / 2e-6
        np.testing.assert_allclose(slopes[:, column], expected, atol=1e-4)
    assert model.importances(X, y).index[-1] == 3


@pytest.mark.parametrize("bad", [5, -1, 0.5, np.nan])
def test_a_bad_id_is_refused_in_every_prediction(model, bad, tmp_path):
    rows = np.r_[X[:3], [[bad, 0, 0, 0]]]
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(None, {"X": X})[0], model.predict(X), atol=1e-7)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"X": rows})
    for ask in model.predict, model.forward, model.jacobian, model.features:
        for some in rows, rows[-1:]:
            with pytest.raises(gpunn.InputError, match="no id"):
                ask(some)


def test_ids_may_come_in_a_frame_beside_text():
    frame = (
        pd.DataFrame(X).add_prefix("c").assign(c1=np.array(["a", "b", "c"])[X[:, 1].astype(int)])
    )
    layers = [nn.Embedding([5], 4), nn.Dense(16), nn.Activation("relu")]
    assert gpunn.train(frame, y, layers=layers, seed=0).score(frame, y) > 0.95


def test_a_run_goes_on_from_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("gpunn.training.checkpoint.SECONDS_BETWEEN_SAVES", 0)
    options = {"layers": EVERY_LAYER, "epochs": 6, "members": 2, "seed": 0, "recipe": "tabular"}

    def interrupt(epoch):
        if epoch.number == 3:
            raise RuntimeError("the power failed")

    saving = {"checkpoint": tmp_path / "run"}
    with pytest.raises(RuntimeError, match="power"):
        gpunn.train(X, y, callback=interrupt, **options | saving)
    seen = []
    resumed = gpunn.train(X, y, callback=lambda e: seen.append(e.number), **options | saving)
    assert seen[0] > 1
    np.testing.assert_array_equal(flat(resumed), flat(gpunn.train(X, y, **options)))


def test_a_run_starts_from_a_model(model):
    still = gpunn.train(X, y, start=model, learning_rate=1e-30, epochs=1)
    np.testing.assert_allclose(still.predict(X), model.predict(X), atol=1e-5)
    assert gpunn.train(X, -y, start=model, epochs=150).score(X, -y) > 0.9
    with pytest.raises(gpunn.InputError, match="the start model's"):
        gpunn.train(X, y, start=model, layers=RESIDUAL)


@pytest.mark.parametrize("first", [nn.Dense(16), nn.Fourier(16, scale=0.1)])
def test_a_start_model_takes_in_a_new_level(first):
    old, new = (pd.DataFrame({"x": X[:, 2], "shop": list(s) * 100}) for s in ("abab", "abcc"))
    model = gpunn.train(old, X[:, 2], layers=[first, BLOCK], epochs=20, seed=0)
    target = X[:, 2] + 3 * (new["shop"] == "c")
    assert gpunn.train(new, target, start=model).score(new, target) > 0.9


@pytest.mark.parametrize("layers", [RESIDUAL, [nn.LayerNorm(), Gate()], [nn.Fourier(8)]])
def test_sparse_rows_train_as_dense_ones_do(layers):
    sparse = scipy.sparse.random_array((200, 150), density=0.02, format="csr", rng=0)
    options = {"layers": layers, "recipe": "plain", "epochs": 2, "seed": 0, "dtype": "float64"}
    target = sparse.sum(axis=1)
    found = gpunn.train(sparse, target, engine="compiled", **options)
    assert_same_training(found, gpunn.train(sparse.toarray(), target, engine="eager", **options))


def test_the_tabular_estimators_take_layers():
    regressor = clone(TabularRegressor(layers=RESIDUAL, random_state=0)).fit(*curve())
    classifier = TabularClassifier(layers=[nn.Dense(8), Gate()], random_state=0).fit(*blobs())
    assert regressor.score(*curve(seed=1)) > 0.95 and regressor.model_.network[1] == BLOCK
    assert pickle.loads(pickle.dumps(classifier)).score(*blobs(seed=1)) > 0.95


def test_a_bare_activation_and_loss_are_compiled_and_match_built_in_ones():
    def tanh(z, xp):
        return 2 / (1 + xp.exp(-2 * z)) - 1

    def cross_entropy(output, y, xp):
        return -xp.sum(y * xp.log(softmax(output, xp)), axis=1)

    options = {"recipe": "plain", "epochs": 5, "seed": 0, "dtype": "float64", "engine": "compiled"}
    derived = gpunn.train(*blobs(), activation=tanh, loss=cross_entropy, **options)
    written = gpunn.train(*blobs(), activation="tanh", **options)
    assert derived.engine == "compiled"
    assert_same_training(derived, written)
    np.testing.assert_allclose(derived.predict_proba(blobs()[0]), written.predict_proba(blobs()[0]))


@functools.cache
def numbers_and_their_model(task):
    (table, amounts), (target, options) = mixed(), TASKS[task]
    numbers = table.select_dtypes("number").select_dtypes(exclude="timedelta").to_numpy(float)
    return numbers, gpunn.train(numbers, target(amounts), **{"epochs": 2, "members": 2} | options)


@pytest.mark.parametrize("task", TASKS)
def test_forward_is_predict_in_the_library_of_its_rows(task, lib):
    numbers, model = numbers_and_their_model(task)
    expected = (model.predict if model.task == "regression" else model.predict_proba)(numbers)
    is_jax = "jax" in lib.xp.__name__
    found = (needed("jax").jit(model.forward) if is_jax else model.forward)(lib.put(numbers))
    np.testing.assert_allclose(lib.get(found), expected, rtol=1e-6, atol=1e-7, strict=True)


def test_forward_names_a_column_that_is_no_number():
    with pytest.raises(gpunn.InputError, match="'colour' is a category"):
        gpunn.train(mixed()[0][["size", "colour"]], mixed()[1], epochs=1).forward(np.ones((1, 2)))


def test_a_subclass_that_only_fills_a_layer_in_is_that_layer(tmp_path):
    class Block(nn.Residual):
        def __init__(self, width):
            super().__init__(nn.Dense(width), nn.Activation("tanh"))

    model = gpunn.train(X, y, layers=[nn.Dense(4), Block(4)], dropout=0.1, epochs=2)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(gpunn.load(tmp_path / "model").predict(X), model.predict(X))


def test_layers_that_differ_from_a_models_are_refused(model, tmp_path):
    model.save(tmp_path / "model")
    with pytest.raises(gpunn.ModelFileError, match="but the file has"):
        gpunn.load(tmp_path / "model", layers=[nn.Embedding([5, 3], 9), *EVERY_LAYER[1:]])
    with pytest.raises(gpunn.InputError, match="has other settings"):
        gpunn.train(X, y, start=model, layers=[*EVERY_LAYER[:-2], GLU(8), EVERY_LAYER[-1]])
