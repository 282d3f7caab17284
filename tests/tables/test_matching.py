"""Columns, rows, levels and times are matched as their owners mean them, or refused."""

import dataclasses
import sys
import types
from collections import namedtuple

import array_api_strict
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpunn
from gpunn.sklearn import MLPRegressor, TabularClassifier, TabularRegressor

QUICK = {"recipe": "tabular", "hidden": 16, "epochs": 60, "batch_size": 32}
BRIEF = {"hidden": 4, "epochs": 3}
LONG = 1234567890123456701
CODES = np.arange(300) % 3


@pytest.fixture(scope="module")
def job():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=90), "b": rng.choice(["p", "q", "r"], 90)})
    Y = pd.DataFrame({"u": 2 * X["a"], "v": 100 - X["a"]})
    return X, Y, gpunn.train(X, Y, **QUICK)


@pytest.mark.parametrize(
    "form",
    [
        pa.RecordBatch.from_pandas,
        lambda X: pa.Table.from_pandas(X).to_reader(),
        lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
        lambda X: pa.Table.from_pandas(X).to_batches(40),
        lambda X: tuple(X.to_dict("records")),
        lambda X: list(X.itertuples()),
        lambda X: [row for _, row in X.iterrows()],
        lambda X: X.to_records(index=False),
        lambda X: list(X.to_records(index=False)),
        lambda X: [dataclasses.make_dataclass("Row", "ba")(*row) for row in X.to_numpy()],
    ],
)
def test_whatever_names_its_columns_goes_by_them(job, form):
    X, _, model = job
    np.testing.assert_array_equal(model.predict(form(X[["b", "a"]])), model.predict(X))


def test_one_row_in_any_form(job):
    X, _, model = job
    row = X[["b", "a"]].iloc[7]
    for form in (
        row,
        row.to_dict() | {"tags": ["x", "y"]},
        namedtuple("Row", "b a")(*row),
        pd.Series(X.iloc[7].tolist()),
    ):
        np.testing.assert_array_equal(model.predict(form), model.predict(X[7:8]), strict=True)


def test_a_series_is_a_column_for_a_model_of_one(job):
    X, Y, _ = job
    model = gpunn.train(X["a"], Y["u"], **BRIEF)
    np.testing.assert_array_equal(model.predict(X["a"]), model.predict(X))
    np.testing.assert_array_equal(model.predict(X.iloc[0]), model.predict(X[:1]))


def test_targets_and_validation_pairs_go_by_name(job):
    X, Y, model = job
    assert model.score(X, Y[["v", "u"]].rename(columns=str.upper)) == model.score(X, Y) > 0.9
    with pytest.raises(gpunn.InputError, match="y has no column 'u'"):
        model.score(X, Y.set_axis(["v", "w"], axis=1))
    found, expected = (
        gpunn.train(X, Y, validation=(X.iloc[:, ::step], Y.iloc[:, ::step]), **BRIEF).history
        for step in (-1, 1)
    )
    assert found == expected
    estimator = TabularRegressor(**QUICK).fit(X, pa.table(Y))
    assert estimator.score(X, Y[["v", "u"]]) == estimator.score(X, Y) > 0.9


def test_numbered_columns_go_by_number_but_plain_rows_by_position():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3))).assign(**{"3": "x"})
    table.columns = range(4)
    for trained, asked in ([0, 1], [1, 2]), ([1, 2], [0, 1]):
        with pytest.raises(gpunn.InputError, match="no column"):
            gpunn.train(table[trained], table[0], **BRIEF).predict(table[asked])
    model = gpunn.train(table[[1, 3]], table[0], **BRIEF)
    np.testing.assert_array_equal(model.predict(table[[1, 3]].to_numpy()), model.predict(table))


def test_a_column_is_never_filled_from_another_of_the_models_names():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["t", "T", "x"])
    with pytest.raises(gpunn.InputError, match="no column 'T'"):
        gpunn.train(table[["t", "T"]], table["x"], **BRIEF).predict(table[["t"]])
    with pytest.raises(gpunn.InputError, match="no column 't'"):
        gpunn.train(table[["t"]], table["T"], **BRIEF).predict(table[["T"]])


@pytest.mark.parametrize(
    "call",
    [
        lambda X, y, back: gpunn.train(X, y[back]),
        lambda X, y, back: gpunn.train(X, y, sample_weight=abs(y[back])),
        lambda X, y, back: gpunn.train(X, y, validation=(X, y[back])),
        lambda X, y, back: gpunn.train(X, y, **BRIEF).score(X, y[back]),
        lambda X, y, back: TabularRegressor().fit(X, y[back]),
        lambda X, y, back: TabularClassifier().fit(X, y[back] > 0),
        lambda X, y, back: TabularClassifier().fit(X, y > 0, abs(y[back])),
        lambda X, y, back: TabularClassifier(**BRIEF).fit(X, y > 0).score(X, y[back] > 0),
    ],
)
def test_the_same_index_in_another_order_is_refused(job, call):
    with pytest.raises(gpunn.InputError, match="index has the labels of X's in another order"):
        call(job[0], job[1]["u"], slice(None, None, -1))


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_other_indexes_and_the_mlp_estimators_go_by_position(job):
    X, y = job[0], job[1]["u"]
    found, expected = (gpunn.train(X, y.set_axis(y.index + by), **BRIEF) for by in (5, 0))
    assert found.history == expected.history
    assert gpunn.train(X.set_index([X["b"], X.index]), y, **BRIEF).history == expected.history
    fits = [
        MLPRegressor(max_iter=2, random_state=0).fit(X[["a"]], t) for t in (y[::-1], y.values[::-1])
    ]
    assert fits[0].loss_curve_ == fits[1].loss_curve_


@pytest.mark.parametrize(
    "levels",
    [["AaBb", "AABB", "aabb"], ["NA", "null", None], ["a.", "a", " a"], ["1.1", "1.10", "01"]],
)
@pytest.mark.parametrize(
    "declare",
    [
        lambda cells: pd.DataFrame({"a": pd.Categorical(cells)}),
        lambda cells: pl.DataFrame({"a": pl.Series(cells, dtype=pl.Categorical)}),
        lambda cells: pa.table({"a": pa.array(cells).dictionary_encode()}).to_pandas(
            types_mapper=pd.ArrowDtype
        ),
    ],
)
def test_declared_levels_are_all_told_apart(levels, declare):
    cells = [levels[code] for code in CODES]
    model = gpunn.train(declare(cells), CODES, **QUICK)
    assert model.score(declare(cells), CODES) == model.score({"a": cells}, CODES) == 1


def test_a_level_is_the_same_in_either_precision():
    cells = np.array([0.1, 0.2, 0.3])[CODES]
    model = gpunn.train({"a": pd.Categorical(cells.astype("f4"))}, CODES, **QUICK)
    for asked in cells, cells.astype("f4"), cells.astype("f4").astype("f8"):
        assert model.score({"a": asked}, CODES) == 1


def test_masks_mean_missing():
    X, is_hidden = (
        np.random.default_rng(0).normal(size=(90, 2)),
        np.arange(180).reshape(90, 2) % 7 == 0,
    )
    masked, gappy = (
        np.ma.array(np.where(is_hidden, -999, X), mask=is_hidden),
        np.where(is_hidden, np.nan, X),
    )
    for fit in gpunn.train, lambda X, y, **options: TabularRegressor(**options).fit(X, y):
        expected = fit(gappy, X[:, 0], **BRIEF).predict(gappy)
        for form in masked, list(masked), {0: masked[:, 0], 1: masked[:, 1]}:
            np.testing.assert_array_equal(fit(form, X[:, 0], **BRIEF).predict(form), expected)
        with pytest.raises(gpunn.InputError, match="y at row 0 is missing"):
            fit(X, masked[:, 0])
    with pytest.raises(gpunn.InputError, match="sample_weight at row 0"):
        gpunn.train(X, X[:, 0], sample_weight=abs(masked[:, 0]))
    with pytest.raises(gpunn.InputError, match="y at row 0 is missing"):
        TabularClassifier().fit(X, [np.nan, "b", "c"] * 30)


@pytest.mark.parametrize("labels", [[LONG, LONG + 1, -5], [2**63 + 1, 2**63 + 2, 5]])
def test_long_labels_keep_every_digit(labels):
    y = [labels[code] for code in CODES]
    model = gpunn.train(CODES[:, None], y, **QUICK)
    assert model.predict(CODES[:, None]).tolist() == y and model.score(CODES[:, None], y) == 1


def test_labels_stay_in_numpy_where_the_users_library_would_narrow_them(monkeypatch):
    """As JAX does, unless it is told to use 64 bits."""
    narrowing = types.SimpleNamespace(
        from_dlpack=lambda a: array_api_strict.asarray(a.astype("i4"))
    )
    monkeypatch.setattr(
        sys.modules["gpunn.backend.arrays"], "array_namespace", lambda array: narrowing
    )
    X = array_api_strict.asarray(CODES[:, None])
    assert gpunn.train(X, LONG + CODES, **QUICK).predict(X).tolist() == (LONG + CODES).tolist()
    assert not isinstance(gpunn.train(X, CODES, **BRIEF).predict(X), np.ndarray)


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: pd.DataFrame({"id": pd.array(ids, "Int64")}),
        lambda ids: pl.DataFrame({"id": ids}),
        lambda ids: pa.table({"id": ids}),
        lambda ids: [{"id": one} for one in ids],
    ],
)
def test_long_ids_beside_a_gap_stay_apart(form):
    X = form([(LONG, LONG + 1, None)[code] for code in CODES])
    assert gpunn.train(X, CODES, **QUICK).score(X, CODES) == 1


def test_long_ids_in_an_array_or_as_an_estimators_labels():
    ids = LONG + CODES[:, None]
    model = gpunn.train(ids, CODES, **QUICK)
    assert model.score(ids, CODES) == 1
    with pytest.raises(gpunn.InputError, match="lost their last digits"):
        model.predict(ids.astype(float))
    estimator = TabularClassifier(**QUICK).fit(CODES[:, None], pd.Series(ids[:, 0], dtype="Int64"))
    assert estimator.predict(CODES[:, None]).tolist() == ids[:, 0].tolist()


def test_times_with_and_without_a_zone_never_mix():
    local = pd.Series(pd.date_range("2023-01-01", periods=60, freq="5h"))
    tokyo = local.dt.tz_localize("Asia/Tokyo")
    zoned, naive = (gpunn.train({"t": t}, np.arange(60) / 7, **BRIEF) for t in (tokyo, local))
    for same in tokyo.dt.tz_convert("Europe/Paris"), tokyo.astype(str), tokyo.astype(object):
        np.testing.assert_array_equal(zoned.predict({"t": same}), zoned.predict({"t": tokyo}))
    in_polars = pl.from_pandas(tokyo.to_frame("t"))
    np.testing.assert_array_equal(zoned.predict(in_polars), zoned.predict({"t": tokyo}))
    for model, cells in (zoned, local), (naive, tokyo):
        for form in cells, cells.astype(str):
            with pytest.raises(gpunn.InputError, match="time zone"):
                model.predict({"t": form})
    with pytest.raises(gpunn.InputError, match=r"row 1, column 't'.*no time zone"):
        gpunn.train({"t": ["2023-01-01 10:00+09:00", "2023-01-01 11:00"]}, [0, 1], validation=0)


def test_columns_of_the_wrong_sort_are_named(job):
    X, Y, model = job
    with pytest.raises(gpunn.InputError, match="'a' held numbers in training, but now dates"):
        model.predict(X.assign(a=pd.Timestamp("2020-01-01")))
    for cell in [1, 2], {"k": 1}, np.ones(2):
        with pytest.raises(gpunn.InputError, match=r"'b' holds a \w+ in a cell"):
            gpunn.train(X.assign(b=[cell] * 90), Y)
    with pytest.raises(gpunn.InputError, match="several columns, and some hold categories"):
        gpunn.train(X, Y.round().astype("category"))


def test_a_column_that_was_empty_in_training_changes_nothing_later(job):
    X, Y, _ = job
    with pytest.warns(gpunn.GpunnWarning, match="Left out of training.*'note', 'gap'"):
        model = gpunn.train(X.assign(note=None, gap=np.nan), Y, **BRIEF)
    filled, empty = X.assign(note="hello", gap=5.0), X.assign(note=None, gap=np.nan)
    np.testing.assert_array_equal(model.predict(filled), model.predict(empty))
