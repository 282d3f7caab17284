"""Intervals, quantiles, explanations and export, from the command line."""

import io

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from matplotlib.image import imread

import gpunn
from tests.helpers import DATA
from tests.model.tables import mixed

QUICK = "--hidden", 16, "--epochs", 20, "--output", "model"


@pytest.fixture
def table(run):
    X, y = mixed(600)
    frame = X.rename(columns={"size": "$size_{$ \x1b[31m"}).assign(y=y)
    frame["when"] = frame["when"].astype("datetime64[s]").mask(y > 7, np.datetime64("9999-12-31"))
    frame.to_csv("table.csv", index=False)
    return frame


def test_predict_adds_the_ends_of_an_interval(run, table):
    run("train", "table.csv", "--target", "y", *QUICK)
    found = pd.read_csv(io.StringIO(run("predict", "model", "table.csv", "--interval", 0.8)[1]))
    model = gpunn.load("model")
    assert list(found) == ["y", "y low", "y high"]
    np.testing.assert_allclose(
        found.T, [model.predict(table), *model.predict_interval(table, 0.8)], 1e-4
    )
    status, out, error = run("predict", "model", "table.csv", "--interval", 0.999)
    assert (status, out) == (1, "") and "999 rows held out" in error


def test_quantiles_get_a_column_each_and_their_coverage_is_reported(run, table):
    report = run("train", "table.csv", "--target", "y", "--quantiles", "0.25,0.75", *QUICK)[1]
    assert "At or below the 0.75 quantile" in report
    found = pd.read_csv(io.StringIO(run("predict", "model", "table.csv")[1]))
    assert list(found) == ["y 0.25", "y 0.75"]
    share = (table["y"] <= found["y 0.75"]).mean()
    assert f"0.75 quantile: {share:.1%}" in run("evaluate", "model", "table.csv")[1]
    assert "rising fractions" in run("train", "table.csv", "--target", "y", "--quantiles", "90")[2]


@pytest.mark.parametrize("target", ["y", "colour"])
def test_explain_prints_importances_and_draws_the_leading_columns(run, table, target):
    run("train", "table.csv", "--target", target, "--drop-missing-targets", *QUICK)
    status, out, _ = run(
        "explain", "model", "table.csv", "--drop-missing-targets", "--plot", "a.png"
    )
    known = table.dropna(subset=target)
    expected = gpunn.load("model").importances(known, known[target])
    assert status == 0 and "\x1b" not in out and imread("a.png").std() > 0.05
    rises = [float(line.split()[0]) for line in out.splitlines()[1:]]
    np.testing.assert_allclose(rises, expected, rtol=1e-2, atol=1e-5)
    assert "would overwrite" in run("explain", "model", "table.csv", "--plot", "model")[2]


def test_export_keeps_the_marks_for_missing(run):
    frame = pd.read_csv(DATA / "iris_train.csv")
    frame.iloc[::9, 2] = -1
    frame.insert(0, "is long", frame.iloc[:, 0] > 6)
    frame.to_csv("iris.csv", index=False)
    run("train", "iris.csv", "--target", "species", "--missing", -1, *QUICK)
    assert run("export", "model", "model.onnx")[0] == 0
    feed = {name: frame[name].to_numpy(float) for name in frame.columns[:5]}
    found = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], feed)[0]
    expected = gpunn.load("model").predict_proba(frame.replace(-1, np.nan))
    np.testing.assert_allclose(found, expected, atol=1e-7)
    assert "would overwrite" in run("export", "model", "model")[2]
    assert "no --interval" in run("predict", "model", "iris.csv", "--interval", 0.9)[2]


@pytest.mark.parametrize("kind", ["amounts", "labels"])
def test_several_targets_may_have_gaps(run, kind):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)), columns=["p", "q"])
    y = frame * 2 if kind == "amounts" else (frame > 0).astype(int)
    frame.assign(a=y["p"][::2], b=y["q"][100:]).to_csv("table.csv", index=False)
    status, _, messages = run("train", "table.csv", "--target", "a,b", *QUICK)
    assert status == 0 and "are ignored: 300 of 800" in messages
    report = run("evaluate", "model", "table.csv")[1]
    assert "nan" not in report and ("(200 rows)" if kind == "amounts" else "of 350)") in report
