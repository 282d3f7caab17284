import datetime
import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gpunn
from gpunn.tables.scaling import Scaling
from tests.helpers import blurred, flat

QUICK = {"recipe": "tabular", "hidden": 16, "epochs": 60}


def mixed(rows=400):
    rng = np.random.default_rng(0)
    columns = {
        "size": [None if i % 11 == 0 else x for i, x in enumerate(rng.normal(size=rows).tolist())],
        "colour": [("red", "green", "blue", None)[i] for i in rng.integers(4, size=rows)],
        "flag": (rng.random(rows) < 0.5).tolist(),
        "day": [datetime.date(2024, 1, 1) + datetime.timedelta(i) for i in range(rows)],
        "count": [None if i % 7 == 0 else i % 5 for i in range(rows)],
    }
    return columns, ["yes" if colour == "red" else "no" for colour in columns["colour"]]


def test_every_kind_of_table_gives_the_same_model():
    columns, y = mixed()
    frame = pd.DataFrame(columns)
    expected = gpunn.train(frame, y, **QUICK)
    assert expected.score(frame, y) == 1
    typed = frame.convert_dtypes().assign(day=pd.to_datetime(frame["day"]))
    for table, labels in [
        (pl.DataFrame(columns), pl.Series(y)),
        (pl.DataFrame(columns).cast({"colour": pl.Categorical}), y),
        (typed.astype({"colour": "category"}), pd.Series(y, dtype="category")),
        (frame.assign(day=frame["day"].astype(str)), np.array(y, object)),
        (frame.to_numpy(), y),
        ([list(row) for row in zip(*columns.values())], y),
        (columns, y),
    ]:
        model = gpunn.train(table, labels, **QUICK)
        np.testing.assert_array_equal(flat(model), flat(expected))
        np.testing.assert_array_equal(expected.predict_proba(table), expected.predict_proba(frame))


def test_columns_are_matched_by_name():
    columns, y = mixed()
    frame = pd.DataFrame(columns)
    model = gpunn.train(frame, y, **QUICK)
    shuffled = frame.iloc[:, ::-1].assign(extra="x").rename(columns={"size": " SIZE"})
    np.testing.assert_array_equal(model.predict_proba(shuffled), model.predict_proba(frame))
    with pytest.raises(gpunn.InputError, match="no column 'flag'"):
        model.predict(frame.drop(columns="flag"))
    absent = model.predict_proba(frame.assign(colour=None))
    with pytest.warns(gpunn.GpunnWarning, match="'colour' holds no value.*'mauve'"):
        unseen = model.predict_proba(frame.assign(colour="mauve"))
    np.testing.assert_array_equal(unseen, absent)
    for row in 0, 1, 7:  # a single row has too little in it to guess types from
        one = pd.DataFrame({name: values[row : row + 1] for name, values in columns.items()})
        np.testing.assert_allclose(
            model.predict_proba(one), model.predict_proba(frame)[[row]], 1e-4
        )


def test_absence_carries_signal():
    X = np.random.default_rng(0).normal(size=(600, 2))
    X[::3, 0] = np.nan
    assert gpunn.train(X, np.isnan(X[:, 0]), **QUICK).score(X, np.isnan(X[:, 0])) == 1


def test_the_day_of_the_week_can_be_learned():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=900)})
    weekend = days["day"].dt.day_of_week > 4
    assert gpunn.train(days[:700], weekend[:700], **QUICK).score(days[700:], weekend[700:]) > 0.97


def test_ids_and_thousands_of_levels_make_few_inputs():
    rows = np.arange(20_000)
    frame = pd.DataFrame({"id": [f"u{i}" for i in rows], "zone": [f"z{i % 4000}" for i in rows]})
    with pytest.warns(gpunn.GpunnWarning, match="Left out of training.*: 'id'"):
        model = gpunn.train(frame, rows % 2, hidden=2, epochs=1)
    assert model.weights[0][0].shape[0] == 32 + 2  # the commonest, a mean and a count


def test_the_encoding_is_fitted_on_training_rows_only():
    from gpunn.auto.api import fit

    X = np.random.default_rng(0).normal(size=(100, 2))
    outcome = fit(X, X[:, 0], {"recipe": "tabular", "epochs": 1, "members": 1})
    learned = np.delete(X, outcome.held_out[0][0], axis=0)
    assert len(learned) == 88
    np.testing.assert_allclose(
        outcome.model.fitted.encoding.scaling.centre, np.median(blurred(learned), 0)
    )


def test_scaling_is_by_median_and_interquartile_range():
    X = np.random.default_rng(0).lognormal(0, 0.5, size=(51, 3))
    X[::5, 1] = np.nan
    low, median, high = np.nanpercentile(blurred(X), [25, 50, 75], axis=0)
    z = np.nan_to_num((X - median) / (high - low))
    expected = np.c_[z / np.sqrt(1 + (z / 3) ** 2), np.isnan(X[:, 1])]
    np.testing.assert_allclose(
        Scaling.fit(X, squashes=True).apply(X, "float64"), expected, atol=1e-12
    )


def test_other_recipes_refuse_text_by_name():
    columns, y = mixed()
    with pytest.raises(gpunn.InputError, match=r"'colour' holds a category.*tabular"):
        gpunn.train(pd.DataFrame(columns), y, recipe="plain")


def test_a_flag_too_rare_for_the_sample_is_kept(monkeypatch):
    monkeypatch.setattr("gpunn.tables.fitting._SAMPLE_CELLS", 1)
    X = np.eye(1500, dtype="f4")[np.arange(6000) % 1500]
    model = gpunn.train(X, np.arange(6000) % 2, recipe="tabular", hidden=2, epochs=1, validation=0)
    assert (np.diag(model.encode(X[:1500]) - model.encode(0 * X[:1])) > 0.9).all()


def test_integer_column_labels_are_names_too():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)))
    for trained, asked in (frame, frame[[1, 0]]), (frame[[1, 0]], frame):
        model = gpunn.train(trained, frame[0], hidden=4, epochs=3)
        np.testing.assert_array_equal(model.predict(asked), model.predict(trained))


@pytest.mark.parametrize(
    "cell",
    [
        lambda m: datetime.time(m // 60, m % 60),
        lambda m: f"{m // 60}:{m % 60:02}",
        lambda m: datetime.timedelta(minutes=m),
        lambda m: Decimal(60 * m),
    ],
)
def test_times_and_decimals_are_numbers(cell):
    minutes = np.arange(100) * 7
    frames = (
        pd.DataFrame({"at": [cell(m) for m in minutes.tolist()]}, dtype=object),
        pd.DataFrame({"at": (60 * minutes).astype(">f8")}),
    )
    found, expected = (gpunn.train(frame, minutes > 300, hidden=4, epochs=3) for frame in frames)
    np.testing.assert_array_equal(flat(found), flat(expected))


def test_yes_and_no_are_levels_however_they_are_spelled():
    answers = pd.DataFrame({"a": ["yes", "no"] * 99 + ["maybe", "no"]})
    model = gpunn.train(answers, answers["a"] == "yes", **QUICK)
    for spelling in [True, False], [1, 0], ["YES", "No"]:
        assert model.predict([{"a": value} for value in spelling]).tolist() == [True, False]


def test_columns_that_would_be_misread_are_refused():
    amounts = np.random.default_rng(0).random(200).round(4).astype(str)
    with pytest.raises(gpunn.InputError, match=r"'<0\.1' is not a number"):
        gpunn.train(pd.DataFrame({"a": np.where(amounts < "0.4", "<0.1", amounts)}), [0, 1] * 100)
    with pytest.raises(gpunn.InputError, match="text that is mostly distinct"):
        gpunn.train(np.ones((200, 1)), amounts)
    columns, y = mixed()
    with pytest.raises(gpunn.InputError, match="'day' held dates"):
        gpunn.train(columns, y, hidden=2, epochs=1).predict(columns | {"day": [20240101] * 400})


def test_the_levels_of_a_large_table_come_from_all_its_rows(monkeypatch):
    monkeypatch.setattr("gpunn.tables.fitting._SAMPLE_CELLS", 1)
    codes = [f"fault{number}" for number in range(10)]
    X = pd.DataFrame({"code": codes * 3 + ["ok", "fine"] * 9985})
    model = gpunn.train(X, X["code"] == "ok", recipe="linear", epochs=1, members=1)
    assert len(np.unique(model.encode({"code": [*codes, "never seen"]}), axis=0)) == 11


@pytest.mark.parametrize("form", [list, pd.Series, pd.Categorical])
def test_one_long_label_costs_nothing_in_other_rows(form):
    X, y = np.arange(20_000)[:, None] % 3, form((["a", "b", "x" * 2000] * 6667)[:20_000])
    tracemalloc.start()
    model = pickle.loads(pickle.dumps(gpunn.train(X, y, recipe="tabular", hidden=4, epochs=9)))
    assert model.score(X, y) == 1 and model.predict(X)[2] == "x" * 2000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 2000
