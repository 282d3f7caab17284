import inspect
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.neural_network as theirs

import gpunn
import gpunn.sklearn as ours
from gpunn.sklearn import MLPClassifier, MLPRegressor
from tests.estimators.peer import IS_AN_OLD_PEER, NEEDS_A_RECENT_PEER
from tests.helpers import Snake, blobs, curve

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, y = blobs(230)
TEXT = np.array(["b", "a", "c"], object)[y]
PROBLEMS = {
    "classes": ("MLPClassifier", TEXT, {}),
    "binary": ("MLPClassifier", y == 1, {}),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int), {}),
    "numbers": ("MLPRegressor", X[:, 0] / 3, {}),
    "outputs": ("MLPRegressor", X[:, :2] / 3, {}),
    "counts": ("MLPRegressor", np.c_[y, y % 2], {"loss": "poisson"}),
}
SETTINGS = [
    {},
    {"activation": "logistic", "alpha": 0.5, "batch_size": 32, "epsilon": 1e-3, "beta_1": 0.5},
    {"solver": "sgd", "learning_rate": "invscaling", "nesterovs_momentum": False, "shuffle": False},
    {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 1},
    {"early_stopping": True, "n_iter_no_change": 3, "learning_rate_init": 0.02},
    {"solver": "lbfgs", "activation": "tanh", "max_iter": 8, "alpha": 0.1},
]


def assert_same_weights(found, expected):
    for a, b in zip(found.coefs_ + found.intercepts_, expected.coefs_ + expected.intercepts_):
        np.testing.assert_allclose(a, b, atol=1e-8, strict=True)


@NEEDS_A_RECENT_PEER
@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_every_parameter_is_there_with_its_default_and_position(name):
    own = inspect.signature(getattr(ours, name)).parameters
    for place, (key, parameter) in enumerate(
        inspect.signature(getattr(theirs, name)).parameters.items()
    ):
        assert (own[key].default, own[key].kind) == (parameter.default, parameter.kind)
        assert parameter.kind == parameter.KEYWORD_ONLY or list(own)[place] == key


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_results_match_scikit_learn_to_rounding(problem, settings):
    name, target, extra = PROBLEMS[problem]
    settings = {"hidden_layer_sizes": (9, 7), "max_iter": 25, "random_state": 3} | extra | settings
    weight = np.arange(230) % 3 if "alpha" in settings else None
    if IS_AN_OLD_PEER and (weight is not None or "loss" in settings):
        pytest.skip("this scikit-learn's MLP has no weights and no other loss")
    if IS_AN_OLD_PEER and target is TEXT and "early_stopping" in settings:
        pytest.skip("this scikit-learn's MLP cannot stop early on text labels")
    engine = "compiled" if "alpha" in settings else "eager"
    found = getattr(ours, name)(engine=engine, **settings).fit(X, target, weight)
    weights = {} if weight is None else {"sample_weight": weight}
    expected = getattr(theirs, name)(**settings).fit(X, target, **weights)
    assert (found.device_, found.engine_) == ("cpu", engine)
    assert_same_weights(found, expected)
    for attribute, value in vars(expected).items():
        if attribute.endswith("_") and attribute not in ("coefs_", "intercepts_"):
            is_exact = value is None or attribute in ("classes_", "out_activation_")
            check = np.testing.assert_equal if is_exact else np.testing.assert_allclose
            check(getattr(found, attribute), value, err_msg=attribute)
    assert found.score(X, target) == pytest.approx(expected.score(X, target))


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_matches_scikit_learn_and_takes_chunks_that_lack_a_class(solver):
    models = [module.MLPClassifier(solver=solver, random_state=0) for module in (ours, theirs)]
    for model in models:
        for rows in y < 3, y == 0, y > 0:
            model.partial_fit(X[rows], TEXT[rows], classes=["a", "b", "c"])
    assert_same_weights(*models)
    with pytest.raises(ValueError, match="'zebra'"):
        models[0].partial_fit(X[:2], ["a", "zebra"])


def test_a_batch_of_weightless_rows_is_skipped():
    settings = {"batch_size": 115, "shuffle": False, "max_iter": 5, "random_state": 0}
    for engine in "eager", "compiled":
        weighted = MLPClassifier(engine=engine, **settings).fit(X, y, np.arange(230) >= 115)
        assert_same_weights(weighted, MLPClassifier(**settings).fit(X[115:], y[115:]))


def test_a_warm_start_with_early_stopping_learns_new_targets():
    X, y = curve(400)
    settings = {"early_stopping": True, "learning_rate_init": 0.01, "random_state": 0}
    model = MLPRegressor(warm_start=True, **settings).fit(X, y)
    noise = np.random.default_rng(1).normal(scale=0.3, size=400)
    assert model.fit(X, noise - y).score(X, -y) > 0.8


def test_a_changed_rate_takes_effect():
    def movement(rate):
        model = MLPRegressor(solver="sgd", momentum=0, random_state=0).partial_fit(*curve(50))
        before = model.coefs_[0]
        return model.set_params(learning_rate_init=rate).partial_fit(*curve(50)).coefs_[0] - before

    np.testing.assert_allclose(movement(0.01), 10 * movement(0.001), atol=1e-12)


@pytest.mark.parametrize("random_state", [0, None])
def test_a_pickled_model_goes_on_learning_exactly(random_state):
    model = MLPClassifier(dropout=0.2, random_state=random_state, max_iter=3).fit(X, y)
    revived = pickle.loads(pickle.dumps(model))
    before = model.coefs_[0].copy()
    for each in model, revived:
        each.partial_fit(X, y).partial_fit(X, y)
    np.testing.assert_array_equal(revived.coefs_[0], model.coefs_[0])
    assert not np.allclose(model.coefs_[0], before)


@pytest.mark.parametrize(
    "settings",
    [
        {"class_weight": "balanced"},
        {"class_weight": {"a": 2}, "early_stopping": True},
        {"dropout": 0.1},
        {"activation": Snake()},
        {"activation": "gelu", "solver": "lbfgs"},
    ],
)
def test_text_labels_work_with_our_additions(settings):
    model = MLPClassifier(learning_rate_init=0.02, random_state=0, **settings).fit(X, TEXT)
    assert model.score(X, TEXT) > 0.95


def test_the_users_own_validation_rows_choose_the_epoch():
    X_val, y_val = blobs(50, seed=1)
    model = MLPClassifier(random_state=0).fit(X, y, X_val=X_val, y_val=y_val)
    assert model.score(X_val, y_val) == max(model.validation_scores_) > model.validation_scores_[0]
    assert model.t_ == model.n_iter_ * len(X)


@pytest.mark.parametrize("classes", [1, 2, 3])
def test_probabilities_have_a_column_per_class_and_finite_logs(classes):
    model = MLPClassifier(max_iter=5, random_state=0).fit(X, y % classes)
    assert model.predict_proba(X).shape == model.predict_log_proba(X).shape == (230, classes)
    assert np.isfinite(model.predict_log_proba(X * 1e5)).all()


def test_assigning_to_coefs_takes_effect():
    X, y = curve(50)
    model = MLPRegressor(hidden_layer_sizes=(), max_iter=1).fit(X, y)
    model.coefs_, model.intercepts_[0][:] = [np.ones((4, 1))], 2
    np.testing.assert_allclose(model.predict(X), X.sum(axis=1) + 2)
    np.testing.assert_allclose(model.partial_fit(X, y).coefs_[0], 1, atol=0.01)


def test_divergence_is_reported_and_ctrl_c_is_not_swallowed(monkeypatch):
    with pytest.raises(gpunn.DivergenceError, match=r"diverged in epoch.*learning_rate_init"):
        MLPRegressor(solver="sgd", learning_rate_init=10, random_state=0).fit(*curve())

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("gpunn.training.progress.Progress.advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        MLPRegressor().fit(*curve())


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_input_is_never_all_dense(solver):
    sparse = scipy.sparse.random_array((8000, 10_000), density=1e-3, format="csr", rng=0)
    target = np.arange(8000) % 2
    settings = {"hidden_layer_sizes": 2, "max_iter": 1, "random_state": 0, "solver": solver}
    tracemalloc.start()
    model = MLPClassifier(engine="eager", **settings).fit(sparse, target)
    model.predict(sparse)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * 10_000 * 8 / 4
    assert_same_weights(model, theirs.MLPClassifier(**settings).fit(sparse, target))


def test_a_failed_fit_leaves_the_earlier_model_or_none():
    model, spoiled = MLPClassifier(5, max_iter=3), np.where(X > 3, np.nan, X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(spoiled, y)
    assert not hasattr(model, "coefs_")
    before = model.fit(X, y).predict_proba(X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(spoiled, y % 2)
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_one_far_out_row_is_not_divergence():
    X, y = curve(601)
    X[-1] = 1e5
    settings = {"hidden_layer_sizes": 8, "max_iter": 5, "shuffle": False, "random_state": 0}
    assert_same_weights(
        MLPRegressor(**settings).fit(X, y), theirs.MLPRegressor(**settings).fit(X, y)
    )


def test_partial_fit_goes_on_from_the_best_weights_of_an_early_stopped_fit():
    by_share = MLPClassifier(8, early_stopping=True, random_state=0).fit(X, y)
    by_pair = MLPClassifier(8, random_state=0).fit(X, y, X_val=X[:40], y_val=y[:40])
    for model in by_share.set_params(early_stopping=False), by_pair:
        best, epochs = model.coefs_[0].copy(), len(model.loss_curve_)
        model.partial_fit(X, y)
        assert 0 < abs(model.coefs_[0] - best).max() < 0.01 and len(model.loss_curve_) == epochs + 1


def test_partial_fit_refuses_what_is_wrong_and_stays_as_it_was():
    X, y = np.float32(1e9 * np.random.default_rng(0).normal(size=(40, 3))), np.arange(40.0)
    model = gpunn.sklearn.MLPRegressor(hidden_layer_sizes=6, batch_size=16).partial_fit(X, y)
    twin = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match="X contains NaN"):
        model.partial_fit(X * np.nan, y)
    np.testing.assert_array_equal(
        model.partial_fit(X, y).coefs_[0], twin.partial_fit(X, y).coefs_[0]
    )
    assert model.engine_ == "compiled"
    model.intercepts_[0] = np.zeros(1)
    with pytest.raises(gpunn.InputError, match="intercepts_"):
        model.partial_fit(X, y)
