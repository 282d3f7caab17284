"""Input that is mostly zeros stays sparse, from the encoding to the prediction."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import gpunn
from tests.helpers import assert_same_training


def words(rows=600, columns=20_000, seed=0):
    """Each row has three of its class's 30 words, and 20 of any others."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 3
    own, others = (
        rng.integers(30, size=(rows, 3)) * 3 + y[:, None],
        rng.integers(90, columns, (rows, 20)),
    )
    cells = np.repeat(np.arange(rows), 23), np.c_[own, others].ravel()
    return scipy.sparse.coo_array((np.ones(rows * 23), cells), (rows, columns)), y


def test_the_default_learns_from_text_and_never_makes_it_dense():
    X, y = words(3000)
    tracemalloc.start()
    model = gpunn.train(X, y)
    score, (_, peak) = model.score(*words(3000, seed=1)), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert score > 0.97 and peak < 3000 * 20_000 * 4


def test_columns_are_scaled_and_dense_rows_predict_alike(tmp_path):
    X, y = words(columns=400)
    X = X.tocsr()
    X.data[::50] = np.nan
    options = {"hidden": 8, "epochs": 5, "dtype": "float64"}
    model = gpunn.train(X, y, **options)
    stretched = X @ scipy.sparse.diags_array(10.0 ** (np.arange(400) % 7))
    assert_same_training(gpunn.train(stretched, y, **options), model)
    assert not model.fitted.encoding.scaling.centre.any() and model.fitted.encoding.width > 400
    model.save(tmp_path / "model")
    for rows in X.toarray(), X.tocsc():
        found = gpunn.load(tmp_path / "model").predict_proba(rows)
        np.testing.assert_allclose(found, model.predict_proba(X), rtol=1e-10)


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_a_validation_pair_may_be_of_the_other_kind(engine):
    (X, y), (held, answers) = words(columns=400), words(90, 400, seed=1)
    options = {"recipe": "plain", "hidden": 8, "epochs": 3, "dtype": "float64", "engine": engine}
    expected = gpunn.train(X.toarray(), y, validation=(held.toarray(), answers), **options)
    for own, other in (X, held.toarray()), (X.toarray(), held), (X, held):
        assert_same_training(gpunn.train(own, y, validation=(other, answers), **options), expected)


def test_repeated_cells_add_up_and_the_users_matrix_is_left_alone():
    X, y = words(columns=400)
    repeated = scipy.sparse.csr_array((X.data, X.col, np.arange(601) * 23), X.shape)
    options = {"hidden": 8, "epochs": 2, "dtype": "float64"}
    assert_same_training(gpunn.train(repeated, y, **options), gpunn.train(X, y, **options))
    assert repeated.nnz == 600 * 23 > X.tocsr().nnz


@pytest.mark.parametrize(
    ("recipe", "value"), [("auto", np.inf), ("plain", np.nan), ("plain", 1e300)]
)
def test_a_bad_cell_is_named(recipe, value):
    X, y = words(columns=400)
    X = X.tolil()
    X[417, 31] = value
    with pytest.raises(gpunn.InputError, match="row 417, column 31"):
        gpunn.train(X, y, recipe=recipe)


def test_row_weights_count_as_they_do_in_dense_rows():
    (X, y), weight = words(columns=400), np.random.default_rng(0).random(600)
    options = {"recipe": "plain", "hidden": 8, "epochs": 3, "sample_weight": weight}
    assert_same_training(gpunn.train(X, y, **options), gpunn.train(X.toarray(), y, **options))


def test_a_rare_column_is_damped():
    X = np.zeros((100, 30))
    X[0, 0], X[:8, 1] = 5, 7
    X = scipy.sparse.csr_array(X)
    model = gpunn.train(X, np.arange(100) % 2, recipe="linear", epochs=1, validation=0)
    np.testing.assert_allclose(model.encode(X).toarray()[0, :2], [1 / 3, 8 / 10], rtol=1e-6)


def test_complex_cells_are_refused():
    X, y = words(columns=400)
    with pytest.raises(gpunn.InputError, match="complex"):
        gpunn.train(X.astype(complex), y)
