"""A row has one answer, however it is asked for, and the model's files give no row away."""

import datetime
import hashlib

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import safetensors.numpy

import gpunn
from tests.helpers import curve

LINEAR = {"recipe": "linear", "members": 1, "task": "regression"}


@pytest.mark.parametrize(
    ("trained_on", "good", "odd"),
    [
        ([f"{n:,}.00" for n in range(1000, 9000, 80)], "1,234", ["12,5", "13,5"]),
        ([f"{day}/01/2024" for day in range(1, 32)], "01/02/2024", ["01/13/2024"]),
    ],
)
def test_other_cells_never_change_how_a_cell_is_read(trained_on, good, odd):
    model = gpunn.train({"v": trained_on}, np.arange(len(trained_on)), **LINEAR)
    with pytest.raises(gpunn.InputError, match=odd[0]):
        model.predict({"v": [good, *odd]})


def test_a_float_or_a_time_among_other_text_keeps_its_value():
    model = gpunn.train({"v": [f"{n},5" for n in range(99)]}, np.arange(99), **LINEAR)
    assert model.predict({"v": [1.234, "12,5"]})[0] == model.predict({"v": [1.234]})[0]
    model = gpunn.train({"v": [f"{h}:30" for h in range(24)]}, np.arange(24), **LINEAR)
    assert model.predict({"v": ["15:30", "1:02:10"]})[0] == model.predict({"v": ["15:30"]})[0]


@pytest.mark.parametrize("levels", [5, 50])
@pytest.mark.parametrize("as_text", [False, True])
def test_levels_that_are_dates_match_however_they_are_given(levels, as_text):
    days = pd.date_range("2024-01-13", periods=levels).repeat(5)
    trained_on = pd.Categorical(days.strftime("%Y-%m-%d") if as_text else days)
    model = gpunn.train({"day": trained_on}, np.arange(len(days)), **LINEAR)
    expected = model.encode({"day": trained_on[:1]})
    assert (expected != model.encode({"day": ["2020-01-01"]})).any()
    for day in "2024-01-13", "13 Jan 2024", "2024-01-13T00:00", datetime.date(2024, 1, 13), days[0]:
        np.testing.assert_array_equal(model.encode({"day": [day]}), expected)
        np.testing.assert_array_equal(model.encode({"day": pd.Categorical([day])}), expected)


@pytest.mark.parametrize("levels", [5, 50])
def test_onnx_knows_each_spelling_that_training_saw(levels, tmp_path):
    rng = np.random.default_rng(0)
    code = rng.integers(levels, size=1000)
    forms = rng.choice(["New Town {}", "NEW  town {}", "nEw Town {}  "], 1000, p=[0.8, 0.1, 0.1])
    cells = np.array([form.format(number) for form, number in zip(forms, code)], object)
    model = gpunn.train({"city": cells}, rng.normal(size=levels)[code], epochs=9, **LINEAR)
    model.save(tmp_path / "model")
    gpunn.load(tmp_path / "model").to_onnx(tmp_path / "model.onnx")
    digests = [hashlib.sha256(cell.encode()).digest()[:8] for cell in cells]
    given = cells if levels == 5 else np.frombuffer(b"".join(digests), ">i8").astype(np.int64)
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"city": given})[0]
    np.testing.assert_allclose(found, model.predict({"city": cells}), atol=1e-5)


@pytest.mark.parametrize("recipe", ["tabular", "plain"])
def test_weights_cannot_be_edited_in_place(recipe):
    for layer in gpunn.train(*curve(), recipe=recipe, hidden=3, epochs=1).weights:
        for array in layer:
            with pytest.raises(ValueError, match="read-only"):
                array[...] = 0


def test_an_epoch_that_is_kept_still_has_its_own_model():
    seen = []
    gpunn.train(*curve(), recipe="plain", epochs=9, callback=seen.append)
    stopped = gpunn.train(*curve(), recipe="plain", epochs=2)
    np.testing.assert_array_equal(seen[1].model.weights[0][0], stopped.weights[0][0])
    assert seen[1].model.history == stopped.history


@pytest.mark.parametrize("recipe", ["tabular", "smooth"])
@pytest.mark.parametrize("rows", [13, 1001])
def test_a_value_of_a_row_or_two_is_in_neither_file(recipe, rows, tmp_path):
    rng = np.random.default_rng(0)
    ids = rng.integers(10**8, 10**9, rows)
    emails = [f"person{n // 2}@example.com" for n in range(8)] + ["none"] * (rows - 8)
    X = pd.DataFrame({"email": emails, "id": ids, "once": np.r_[ids[0], [np.nan] * (rows - 1)]})
    model = gpunn.train(X, rng.normal(size=rows), recipe=recipe, epochs=2)
    model.save(tmp_path / "model")
    model.to_onnx(tmp_path / "onnx")
    assert all(b"person" not in (tmp_path / name).read_bytes() for name in ("model", "onnx"))

    arrays = safetensors.numpy.load_file(tmp_path / "model")
    constants = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "onnx").graph.initializer)
    squashed = arrays["inputs.bins"][:, arrays["inputs.ramped"] == 0]
    edges = squashed / np.sqrt(1 - squashed**2 / 9) / arrays["inputs.factor"][0]
    readable = [*arrays.values(), *constants, edges + arrays["inputs.centre"][0]]
    assert not np.isin(ids, np.concatenate(readable, axis=None).round()).any()
