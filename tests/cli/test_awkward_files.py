"""Files with more in them than a header and rows, and the model at --output."""

import numpy as np
import pandas as pd
import pytest

import gpunn
from tests.cli.test_round_trips import write

ROWS = [f"2024-05-{1 + n % 28:02},{n % 17}.5,{2 * (n % 17)}.25" for n in range(60)]
QUICK = ["--target", "y", "--recipe", "linear", "--epochs", "5", "--output", "m"]


def stored(run, lines, *flags):
    status, _, err = run("train", write(lines), *QUICK, *flags)
    assert status == 0, err
    return gpunn.load("m").history


@pytest.mark.parametrize(
    "lines",
    [
        ["time,air,y", "TS,Deg C,mm", *ROWS],
        ["time,air,y", "(1),(2),(3)", "1. When?,1/s,10^3 m", *ROWS],
        ["time,air,y", "When was it?,How warm?,And rain?", '{"Id":"a"},{"Id":"b"},c', *ROWS],
        [
            *["# a note on y, and more"] * 300,
            *(r.replace(",", "\t") for r in ["time,air,y", *ROWS]),
        ],
        [*["Setting: on"] * 300, *(row.replace(",", ";") for row in ["time,air,y", *ROWS])],
    ],
)
def test_what_is_around_the_header_is_not_trained_on(run, lines):
    assert stored(run, lines) == stored(run, ["time,air,y", *ROWS])


def test_a_row_that_may_be_data_is_refused_until_the_user_says(run):
    rows = [f"{n % 2 * 'no' or 'yes'},{'abc'[n % 3]},{'pq'[n % 2]}" for n in range(60)]
    lines = ["a,b,y", "Do you agree?,Which group are you in?,What did you choose?", *rows]
    assert "pass --skip-rows 1" in run("train", write(lines), *QUICK)[2]
    assert stored(run, lines, "--skip-rows", 1) == stored(run, ["a,b,y", *rows])
    assert stored(run, lines, "--skip-rows", 0) != stored(run, ["a,b,y", *rows])


def test_dates_that_may_start_with_their_year_are_refused_until_the_user_says(run):
    days = pd.date_range("2023-01-01", periods=400, freq="D")
    short, full = (
        ["day,y", *(f"{day:{form}},{n}.5" for n, day in enumerate(days))]
        for form in ("%y/%m/%d", "%Y-%m-%d")
    )
    assert "--year-first" in run("train", write(short), *QUICK)[2]
    assert stored(run, full) == stored(run, short, "--year-first")
    assert run("predict", "m", write(short))[1] == run("predict", "m", write(full))[1]


@pytest.mark.parametrize("name", ["new.csv", "new.xlsx"])
@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_predict_answers_a_row_of_missing_cells_in_its_place(run, name, columns):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(99, 2)), columns=["a", "b"])[columns]
    model = gpunn.train(X, X["a"].rename("y"), recipe="linear")
    model.save("m")
    X.iloc[[0, 5]] = np.nan
    (X.to_csv if name.endswith("csv") else X.to_excel)(name, index=False)
    answers = run("predict", "m", name)[1].split()[1:]
    np.testing.assert_allclose(np.array(answers, float), model.predict(X), atol=1e-6)


def test_one_odd_cell_does_not_respell_a_file(run):
    stored(run, ["a;b;y", *(f"{n:,}.5;{n}.5;{n}.5" for n in range(1000, 9000, 99))])
    for rows in ["1,234;1", "5,678;2", "12,5;3"], ["1,234;1", "5,678;2", "9,876;3,5"]:
        status, _, err = run("predict", "m", write(["a;b", *rows]))
        assert status == 1 and "--decimal" in err


@pytest.mark.filterwarnings("ignore:Left out of training")
def test_new_rows_may_all_leave_off_a_column_that_the_model_left_out(run):
    stored(run, ["time,air,y,notes", *(f"{row}," for row in ROWS)])
    assert len(run("predict", "m", write(["time,air,y,notes", *ROWS]))[1].split()) == 61


def test_a_stopped_run_never_replaces_a_model(run, monkeypatch, tmp_path):
    expected = stored(run, ["time,air,y", *ROWS])

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("gpunn.training.progress.Progress.advance", interrupt)
    assert run("train", "t.csv", *QUICK)[0] == 130
    assert gpunn.load("m").history == expected
    assert gpunn.load("t-rescued-1.safetensors").best_epoch == 1


def test_predict_never_drops_a_first_row_and_skips_a_spreadsheets_padding(run):
    stored(run, ["time,air,y", *ROWS])
    lines = ["time,air,y", "gone,gone,gone", *ROWS, ",,", ",,"]
    assert "--skip-rows 1" in run("predict", "m", write(lines))[2]
    assert len(run("predict", "m", write(lines), "--missing", "gone")[1].split()) == 1 + 61
