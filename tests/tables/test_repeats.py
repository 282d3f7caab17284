"""Held-out rows that tell the truth: copies, groups and tables of counts."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit

import gpunn
from gpunn.sklearn import TabularRegressor
from tests.tables.test_statistics import prepared


def straddling(data, groups):
    """How many groups lie on both sides of a member's split."""
    pairs = zip(data.training_rows, data.held_out_rows)
    return sum(len(np.intersect1d(groups[training], groups[held])) for training, held in pairs)


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, sparse.csr_array])
@pytest.mark.parametrize("target", ["classes", "numbers"])
def test_copies_stay_on_one_side(form, target):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 5)).round(1), rng.normal(size=200)
    rows = rng.permutation(np.repeat(np.arange(200), rng.integers(1, 5, 200)))
    data = prepared(form(X[rows]), y[rows] > 0 if target == "classes" else y[rows])
    assert straddling(data, rows) == 0 and all(map(len, data.held_out_rows))


def test_copies_share_a_fold_so_that_no_mean_holds_their_target():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=400), "level": [f"l{i % 100}" for i in range(400)]})
    rows = np.tile(np.arange(400), 2)
    folds = prepared(X.iloc[rows], rng.normal(size=400)[rows], validation=0).examples.encoding.folds
    assert (folds[:400] == folds[400:]).all() and len(set(folds)) == 8


@pytest.mark.parametrize("kind", ["few cells", "a lookup", "events of the same customers"])
def test_rows_that_repeat_by_chance_are_split_one_by_one(kind):
    rng = np.random.default_rng(0)
    X = rng.integers(5, size=(2000, 4 if kind == "a lookup" else 2))
    if kind == "events of the same customers":
        X = rng.normal(size=(400, 6))[rng.integers(400, size=2000)]
    y = X.sum(axis=1) % 2 if kind == "a lookup" else rng.random(2000) < expit(X[:, 0] - 1)
    data = prepared(X, y)
    assert {len(rows) for rows in data.held_out_rows} == {249, 250}
    assert straddling(data, np.unique(np.c_[X, y], axis=0, return_inverse=True)[1]) > 100


@pytest.mark.parametrize("form", [np.asarray, lambda g: [f"p{n}" for n in g], pd.Series])
def test_groups_stay_on_one_side(form):
    rng = np.random.default_rng(0)
    groups = rng.integers(37, size=500)
    data = prepared(rng.normal(size=(500, 3)), groups % 2, groups=form(groups))
    assert straddling(data, groups) == 0 and all(map(len, data.held_out_rows))


def test_groups_keep_a_model_from_trusting_what_it_knows_of_each_patient():
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(80), 10)
    X = rng.normal(size=(80, 8))[patient] + 0.05 * rng.normal(size=(800, 8))
    y, new = rng.normal(size=80)[patient], rng.normal(size=(500, 8))
    model = TabularRegressor(hidden=64, members=8, epochs=40)
    assert (
        model.fit(X, y, groups=patient).predict(new).std()
        < 0.5 * model.fit(X, y).predict(new).std()
    )


@pytest.mark.parametrize(
    ("groups", "message"),
    [([1, 2], "groups has shape"), ([1, None, 2, 2], "row 1 is missing"), ([7] * 4, "one group")],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(gpunn.InputError, match=message):
        gpunn.train(np.eye(4), [0, 1, 0, 1], groups=groups, validation=0.25)


@pytest.mark.parametrize("unit", [1, 0.003])
def test_a_table_of_counts_gives_its_own_rates(unit):
    cells = pd.DataFrame({"a": list("pqrs") * 3, "b": np.repeat(list("uvw"), 4)})
    won = np.random.default_rng(0).integers(10, 290, 12)
    X, y, counts = pd.concat([cells, cells]), np.repeat([1, 0], 12), np.r_[won, 300 - won]
    model = gpunn.train(X, y, sample_weight=counts * unit, recipe="tabular")
    np.testing.assert_allclose(model.predict_proba(cells)[:, 1], won / 300, atol=0.05)


@pytest.mark.parametrize("columns", [["product"], ["product", "shelf", "mass"]])
def test_a_price_list_is_learned_from_its_sales(columns):
    rng = np.random.default_rng(0)
    products = pd.DataFrame({"shelf": rng.integers(5, size=60), "mass": rng.random(60)})
    products = products.assign(product=[f"p{i}" for i in range(60)], price=rng.normal(size=60))
    sales = products.iloc[rng.integers(60, size=800)]
    model = gpunn.train(sales[columns], sales["price"], hidden=32, epochs=30)
    assert model.score(products, products["price"]) > 0.9


def test_an_oversampled_class_stays_on_one_side_though_the_columns_have_few_values():
    rng = np.random.default_rng(0)
    X, y = rng.integers(5, size=(800, 6)), rng.random(800) < 0.1
    rows = np.repeat(np.arange(800), np.where(y, 15, 1))
    assert straddling(prepared(X[rows], y[rows]), rows) == 0


def test_copies_do_not_make_a_person_a_level():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=100), "mail": [f"m{i}@example.org" for i in range(100)]})
    with pytest.warns(gpunn.GpunnWarning, match="Left out.*'mail'"):
        assert not prepared(
            pd.concat([X] * 3), np.tile(rng.normal(size=100), 3)
        ).encoding.statistics


@pytest.mark.parametrize(
    "counts",
    [
        [900_000, 100_000, 500, 500, 200, 800, 700, 300],
        [1000, 0, 0, 1000, 200, 800, 700, 300],
        [900, 100, 500, 500, 200, 800, 700, 300, 1],
    ],
)
def test_counts_that_are_skewed_empty_or_not_quite_summed(counts):
    X = pd.DataFrame({"a": list("uuuuvvvvu"), "b": list("ppqqppqqp")})[: len(counts)]
    model = gpunn.train(X, np.arange(len(X)) % 2, sample_weight=counts, recipe="tabular")
    rates = np.divide(counts[1:8:2], np.add(counts[0:8:2], counts[1:8:2]))
    np.testing.assert_allclose(model.predict_proba(X[0:8:2])[:, 1], rates, atol=0.05)


def test_a_level_of_a_table_of_counts_occurs_as_often_as_it_was_counted():
    X = pd.DataFrame({"shop": [f"s{i}" for i in range(40)] * 2})
    data = prepared(X, np.repeat([0, 1], 40), sample_weight=np.r_[10:50, 90:50:-1])
    assert len(data.encoding.columns[0].levels) == 40
