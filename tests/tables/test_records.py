"""A few rows must predict as they do among many, however they are passed and whoever asks."""

import copy
import datetime
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.engines.cpu.forward import CompiledForward
from gpunn.tables.records import read_records


@pytest.fixture(scope="module")
def X():
    rng, rows = np.random.default_rng(0), 2500
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(10**7, size=rows), "s")
    return pd.DataFrame(
        {
            "size": np.where(rng.random(rows) < 0.2, np.nan, rng.lognormal(0, 2, rows)),
            "age": np.where(rng.random(rows) < 0.2, -999, rng.normal(40, 5, rows)),
            "hour": rng.integers(20, size=rows),
            "member": rng.random(rows) < 0.5,
            "when": times,
            "zoned": times[::-1].tz_localize("UTC").tz_convert("Asia/Tokyo"),
            "side": rng.choice(["left", "right", None], rows),
            "shop": rng.choice([f"Shop {n}" for n in range(60)], rows),
            "grade": pd.Categorical(rng.choice(["Low", "low", "High"], rows)),
            "floor": pd.Categorical(rng.integers(4, size=rows)),
        }
    )


@pytest.fixture(scope="module")
def model(X):
    y = X["hour"] % 2 + X["member"] + (X["side"] == "left") + X["floor"].cat.codes / 3
    model = gpunn.train(X, y, hidden=9, members=3, epochs=2, task="regression", engine="compiled")
    assert len(model.fitted.encoding.statistics) == 2
    return model


def test_plain_rows_take_the_short_way_to_the_same_answer(X, model):
    for index, expected in enumerate(model.predict(X[:20])):
        row = X.iloc[index]
        for form in X.iloc[[index], ::-1], row, row.to_dict(), [row.to_dict() | {"id": [1]}]:
            assert read_records(model.fitted.encoding, form)
            assert model.predict(form) == pytest.approx([expected], rel=1e-12)
    assert {type(forward) for forward in model._forwards._kept.values()} == {CompiledForward}


@pytest.mark.parametrize("rows", [2, 5, 19])
def test_a_few_rows_take_the_short_way_too(X, model, rows):
    expected = np.array([model.predict(X[:300]), *model.predict_interval(X[:300])])[:, :rows]
    for form in X[:rows], X[:rows].to_dict("records"):
        assert read_records(model.fitted.encoding, form)
        found = [model.predict(form), *model.predict_interval(form)]
        np.testing.assert_allclose(found, expected, rtol=1e-12)


CELLS = [None, np.nan, pd.NA, pd.NaT, True, 3, 2.0, 2.5, np.float32(0.1), 10**30, np.inf, [1]]
CELLS += ["", "NA", "3", " LEFT ", "shop 7", "HIGH", "2024-02-03", "2024-02-03T04:05:06+01:00"]
CELLS += ["3 Feb 2024", "01/02/2024", "13/02/24 4:05 PM", "2024-02-03 04:05:06.7 JST"]
CELLS += ["2024-13-01", datetime.date(2024, 2, 3), datetime.datetime(2024, 2, 3, 4)]


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("others", [0, 1])
def test_any_cell_gives_what_the_long_way_does(X, model, as_frame, others, monkeypatch):
    def answers():
        for row in rows:
            given = [*[whole] * others, row]
            try:
                yield model.predict(pd.DataFrame(given) if as_frame else given if others else row)
            except gpunn.InputError as error:
                yield str(error)

    whole = X.iloc[0].to_dict() | {"size": 2, "age": 40}  # with no float, it predicts in float32
    rows = [whole | {"side": "left", name: cell} for name in X for cell in CELLS]
    short = list(answers())
    monkeypatch.setattr("gpunn.model.api.read_records", lambda *arguments: None)
    for row, found, expected in zip(rows, short, answers()):
        if isinstance(expected, str):
            assert isinstance(found, str) and found == expected, row
        else:
            assert found.dtype == expected.dtype and found == pytest.approx(expected), row


def test_many_threads_may_ask_at_once_and_copies_still_work(X, model):
    rows, fresh = X[:400].to_dict("records"), copy.deepcopy(model)
    with ThreadPoolExecutor(8) as pool:
        found = np.concatenate(list(pool.map(fresh.predict, rows)))
    np.testing.assert_allclose(found, model.predict(X[:400]), rtol=1e-12)
    for twin in copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh)):
        assert twin.predict(rows[0]) == found[0]


def test_a_declared_category_is_matched_exactly_in_one_row_too(X, model):
    rows = X[:2].assign(grade=pd.Categorical(["HIGH", "High"]))
    assert model.predict(rows[:1]) == pytest.approx(model.predict(rows)[:1], rel=1e-12)


def test_threads_that_share_the_rows_of_several_members_keep_them_apart(X, model, monkeypatch):
    monkeypatch.setattr("gpunn.engines.cpu.forward.default_threads", lambda: 3)
    monkeypatch.setattr("gpunn.engines.cpu.forward._THREAD_WORK", 1)
    network, members, x = model.fitted.network, model.fitted.parameters, model.encode(X)
    expected = [network.outputs(parameters, x, np) for parameters in members]
    found = CompiledForward(network.outputs, members, x.shape)(x)
    np.testing.assert_allclose(found, expected, atol=1e-5)
