import numpy as np
import pytest

import gpunn
from tests.helpers import assert_same_training, blobs, curve, flat, shared

PLAIN = {"recipe": "plain", "hidden": 8, "epochs": 5, "dtype": "float64", "device": "cpu"}
both_engines = pytest.mark.parametrize("engine", ["eager", "compiled"])


def test_classic_reaches_the_published_accuracy():
    train, test = (
        np.loadtxt(shared(f"article/{name}.csv"), delimiter=",", skiprows=1)
        for name in ("train", "test")
    )
    options = {"recipe": "classic", "engine": "compiled", "device": "cpu"}
    models = [gpunn.train(train[:, :4], train[:, 4:], seed=s, **options) for s in range(10)]
    assert {model.engine for model in models} == {"compiled"}
    assert sum(model.score(test[:, :4], test[:, 4:]) >= 0.96 for model in models) >= 9


@both_engines
def test_classic_is_the_textbook_algorithm(engine):
    X, y = blobs(30)
    rng, T = np.random.default_rng(0), np.eye(3)[y]
    W1, b1, W2, b2 = rng.uniform(-1, 1, (5, 5)), np.ones(5), rng.uniform(-1, 1, (5, 3)), np.ones(3)
    options = {"recipe": "classic", "epochs": 4, "dtype": "float64", "engine": engine}
    model = gpunn.train(X, y, weights=[(W1, b1), (W2, b2)], **options)
    for loss in model.history["loss"]:
        h = 1 / (1 + np.exp(-X @ W1 - b1))
        o = 1 / (1 + np.exp(-h @ W2 - b2))
        assert loss == pytest.approx(((o - T) ** 2).sum() / 2)
        d2 = (o - T) * o * (1 - o)
        d1 = d2 @ W2.T * h * (1 - h)
        W1, b1 = W1 - 0.3 * X.T @ d1, b1 - 0.3 * d1.sum(0)
        W2, b2 = W2 - 0.3 * h.T @ d2, b2 - 0.3 * d2.sum(0)
    np.testing.assert_allclose(flat(model), np.concatenate([W1, b1, W2, b2], axis=None))
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


@both_engines
def test_the_short_last_batch_is_a_mean_over_its_own_rows(engine):
    X, y = curve(7)
    options = {"hidden": (), "optimizer": "sgd", "learning_rate": 0.1, "epochs": 1}
    W, b = np.zeros((4, 1)), np.zeros(1)
    model = gpunn.train(
        X, y, weights=[(W, b)], batch_size=5, shuffle=False, engine=engine, **PLAIN | options
    )
    for rows in slice(0, 5), slice(5, 7):
        error = X[rows] @ W + b - y[rows, None]
        W, b = W - 0.1 * X[rows].T @ error / len(error), b - 0.1 * error.mean()
    np.testing.assert_allclose(flat(model), np.append(W, b))


@both_engines
def test_weight_0_is_an_absent_row_and_2_a_doubled_one(engine):
    X, y = blobs(60)
    counts = np.arange(60) % 4
    weighted = gpunn.train(X, y, sample_weight=counts, engine=engine, **PLAIN)
    assert_same_training(weighted, gpunn.train(X.repeat(counts, 0), y.repeat(counts), **PLAIN))


def test_class_weights_are_row_weights():
    X, y = blobs(60)
    y[:40] = 0
    by_row = gpunn.train(X, y, sample_weight=1 / np.bincount(y)[y], **PLAIN)
    assert_same_training(gpunn.train(X, y, class_weight="balanced", **PLAIN), by_row)
    by_row = gpunn.train(X, y, sample_weight=np.where(y == 2, 5, 1), **PLAIN)
    assert_same_training(gpunn.train(X, y, class_weight={2: 5}, **PLAIN), by_row)


def overfit(**options):
    (X, y), (X_val, y_val) = curve(30), curve(50, seed=1)
    y = y + np.random.default_rng(5).normal(size=30)
    options = PLAIN | {"hidden": 50, "learning_rate": 0.01, "epochs": 150} | options
    return gpunn.train(X, y, validation=(X_val, y_val), **options), X_val, y_val


@pytest.mark.parametrize(
    "ending", [{}, {"patience": 10}, {"callback": lambda epoch: epoch.number == 120}]
)
def test_the_best_epoch_is_restored_however_training_ends(ending):
    model, X, y = overfit(**ending)
    losses = model.history["validation_loss"]
    assert model.best_epoch == np.argmin(losses) + 1 < len(losses)
    assert ((model.predict(X) - y) ** 2).mean() / 2 == pytest.approx(min(losses))
    expected = model.best_epoch + 10 if "patience" in ending else 120 if ending else 150
    assert len(losses) == len(model.history["loss"]) == expected


def test_ctrl_c_is_re_raised_with_the_best_model_so_far():
    def interrupt(epoch):
        if epoch.number == 120:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        overfit(callback=interrupt)
    np.testing.assert_array_equal(flat(caught.value.model), flat(overfit()[0]))


def test_the_callback_sees_each_epoch_and_its_model():
    seen = []
    options = PLAIN | {"schedule": "linear", "learning_rate": 0.5, "optimizer": "sgd"}
    model = gpunn.train(*blobs(100), callback=lambda e: seen.append((e, e.model)), **options)
    assert [epoch.number for epoch, _ in seen] == [1, 2, 3, 4, 5]
    assert [epoch.loss for epoch, _ in seen] == model.history["loss"]
    assert model.history["learning_rate"] == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1])
    np.testing.assert_array_equal(
        flat(seen[0][1]), flat(gpunn.train(*blobs(100), **options | {"epochs": 1}))
    )


@both_engines
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "learning_rate": 5, "epochs": 200},
        {"optimizer": "sgd", "learning_rate": 1e8, "epochs": 1, "batch_size": 300},
        {"learning_rate": 300, "epochs": 30},
        {"learning_rate": 100, "recipe": "tabular"},
    ],
)
def test_divergence_says_when_and_keeps_a_finite_model(engine, options):
    with pytest.raises(
        gpunn.DivergenceError, match=r"diverged in epoch \d+.*learning_rate"
    ) as error:
        gpunn.train(*curve(), engine=engine, **PLAIN | options)
    assert np.isfinite(flat(error.value.model)).all()
    assert error.value.model.score(*curve()) > -10


def test_large_targets_and_a_good_start_are_not_divergence():
    X, y = curve()
    assert np.isfinite(flat(gpunn.train(X, 1e6 * y + 0.5, **PLAIN))).all()
    exact = [(np.ones((4, 1)), np.zeros(1))]
    assert (
        gpunn.train(X, X.sum(1), weights=exact, **PLAIN | {"hidden": ()}).score(X, X.sum(1)) > 0.99
    )


def test_seeds_decide_everything():
    def run(seed):
        return flat(gpunn.train(*blobs(), dropout=0.2, validation=0.2, seed=seed, **PLAIN))

    np.testing.assert_array_equal(run(1), run(1))
    assert not np.allclose(run(1), run(2))


def test_auto_compiles_only_what_repays_it():
    assert gpunn.train(*blobs(100), recipe="plain", epochs=10).engine == "eager"
    assert gpunn.train(*blobs(100), recipe="classic").engine == "compiled"


def test_the_bar_shows_only_when_watched_or_asked_for(capsys):
    gpunn.train(*blobs(), **PLAIN)
    assert capsys.readouterr() == ("", "")
    gpunn.train(*blobs(), progress=True, **PLAIN)
    out, err = capsys.readouterr()
    assert not out and "epoch 5/5" in err and "loss" in err


def variants_of(X):
    read_only = X.copy()
    read_only.flags.writeable = False
    unaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    unaligned[:] = X
    strided = X.repeat(2, axis=1)[:, ::2]
    return [read_only, unaligned, strided, np.asfortranarray(X), X.astype(">f8"), X.tolist()]


@both_engines
def test_any_layout_gives_the_same_bits_and_is_left_unchanged(engine):
    X, y = blobs()
    expected = gpunn.train(X, y, engine=engine, **PLAIN)
    for variant in variants_of(X):
        model = gpunn.train(variant, y.astype(">i4"), engine=engine, **PLAIN)
        np.testing.assert_array_equal(flat(model), flat(expected))
        np.testing.assert_array_equal(model.predict(variant), expected.predict(X))
        np.testing.assert_array_equal(variant, blobs()[0])


@pytest.mark.parametrize("recipe", ["plain", "tabular", "classic"])
@pytest.mark.parametrize(
    ("form", "task"),
    [
        (lambda y: y * 10 - 3, "classification"),
        (lambda y: y.astype(float)[:, None], "classification"),
        (lambda y: np.array(["b", "a", "c"])[y], "classification"),
        (lambda y: y == 1, "classification"),
        (lambda y: np.eye(3, dtype="i1")[y], "classification"),
        (lambda y: np.eye(2)[y % 2], "classification"),
        (lambda y: np.stack([y > 0, y < 2], axis=1), "multilabel"),
        (lambda y: y / 4 + 0.1, "regression"),
        (lambda y: np.stack([y / 4, (y == 1) / 2], axis=1), "regression"),
    ],
)
def test_predictions_come_in_the_form_y_was_given(recipe, form, task):
    X, labels = blobs(30)
    y = form(labels)
    options = {"classic": {"epochs": 800}, "plain": {"learning_rate": 0.02}}
    model = gpunn.train(X, y, recipe=recipe, **options.get(recipe, {"hidden": 32}))
    assert model.task == task and model.predict(X).shape == y.shape
    assert model.predict(X[:0]).shape == y[:0].shape
    assert model.score(X, y) > 0.9
    if task != "regression":
        assert model.predict(X).dtype == y.dtype
        assert model.predict_proba(X).shape == (30, len(model.classes))


def test_two_classes_share_one_output_under_plain():
    X, y = blobs(classes=2)
    model = gpunn.train(X, y, **PLAIN)
    (W1, b1), (W2, b2) = model.weights
    z = (np.maximum(X @ W1 + b1, 0) @ W2 + b2)[:, 0]
    np.testing.assert_allclose(model.predict_proba(X).T, 1 / (1 + np.exp([z, -z])))


def test_poisson_predicts_rates_on_any_scale():
    X, _ = curve(600)
    rate = 500 * np.exp(X[:, 0] / 2)
    model = gpunn.train(X, np.random.default_rng(1).poisson(rate), loss="poisson", hidden=32)
    assert model.task == "regression" and model.score(X, rate) > 0.97


def test_many_rows_are_predicted_by_compiled_code_to_the_same_answers():
    from gpunn.engines.cpu.forward import compile_forward

    model, X = gpunn.train(*blobs(), **PLAIN), blobs(1_000_003, seed=1)[0]
    before = sum(compile_forward.cache_info()[:2])
    np.testing.assert_allclose(model.predict_proba(X)[::9901], model.predict_proba(X[::9901]))
    assert sum(compile_forward.cache_info()[:2]) == before + 1
