import csv
import io
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest

import gpunn
from tests.helpers import DATA, shared

IRIS = DATA / "iris_train.csv"
QUICK = ["--hidden", "16", "--epochs", "80"]


def test_train_predict_and_evaluate(run, tmp_path):
    file = DATA / "penguins.csv"
    status, out, err = run(
        "train", file, "--target", "SPECIES", "--output", "m", "--plot", "p.png", *QUICK
    )
    assert status == 0 and "Held-out accuracy" in out and "true \\ predicted" in out
    assert "344 rows" in err and "category (2): 'island', 'sex'" in err and "classification" in err
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    frame, model = pd.read_csv(file), gpunn.load("m")
    assert run("predict", "m", file)[1].split() == ["SPECIES", *model.predict(frame)]
    probabilities = pd.read_csv(io.StringIO(run("predict", "m", file, "--probabilities")[1]))
    assert list(probabilities) == ["SPECIES", "Adelie", "Chinstrap", "Gentoo"]
    assert probabilities.pop("SPECIES").tolist() == model.predict(frame).tolist()
    np.testing.assert_allclose(probabilities, model.predict_proba(frame), rtol=1e-5)
    accuracy = (model.predict(frame) == frame["species"]).mean()
    assert accuracy > 0.97 and f"accuracy {accuracy:.4f}" in run("evaluate", "m", file)[1]


def test_tune_with_groups_says_what_won(run):
    words = DATA / "penguins.csv", "--target", "species", "--output", "m"
    status, out, err = run("tune", *words, "--groups", "year", "--trials", "3", *QUICK)
    model = gpunn.load("m")
    assert status == 0 and "Recipe: tabular" in err and "weight_decay" in err and "accuracy" in out
    assert "\\n" not in err and len(model.trials) == 3 and "year" not in model.fitted.encoding.names
    assert "The group at line 5 is missing" in run("train", *words, "--groups", "sex")[2]


def test_one_hot_targets(run):
    train, test = shared("article/train.csv"), shared("article/test.csv")
    targets = ["--target", "setosa,virginica", "--target", "versicolor"]
    out = run("train", train, "--test", test, "--recipe", "classic", "--output", "m", *targets)[1]
    assert re.match(r"Test accuracy \S+ \((29|30) of 30\)", out)
    assert run("predict", "m", test)[1].split()[:2] == ["setosa,virginica,versicolor", "0,1,0"]


def test_several_numeric_targets_and_members(run):
    targets = ["--target", "petal_length,petal_width", "--members", "3"]
    out = run("train", IRIS, "--output", "m", *targets, *QUICK)[1]
    assert "R2 of petal_length 0.9" in out and "R2 of petal_width 0.9" in out
    assert len(gpunn.load("m").members) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.csv"], "missing.csv: No such file"),
        ([IRIS, "--output", "no/folder/m"], "Cannot write"),
        ([IRIS, "--output", "."], "is a folder"),
        (["own.csv", "--output", "./own.csv"], "would overwrite"),
        ([IRIS, "--test", "own.csv", "--plot", "link.png"], "would overwrite"),
        ([IRIS, "--plot", "p.xyz"], "Cannot draw"),
        ([IRIS, "--hidden", "wide"], "whole numbers"),
        ([IRIS, "--recipe", "tabula"], "Did you mean 'tabular'"),
        ([IRIS, "--device", "cuda:99"], "--fallback"),
        ([IRIS, "--test", DATA / "penguins.csv"], "no column 'sepal_length'"),
        (["own.csv"], "line 3, column 'species' is missing"),
    ],
)
def test_a_mistake_is_one_message_and_costs_no_training(run, tmp_path, words, message):
    (tmp_path / "own.csv").write_text(own := "x,species\n1,a\n2,\n")
    (tmp_path / "link.png").symlink_to("own.csv")
    status, out, err = run("train", *words, "--target", "species")
    assert (status, out) == (1, "") and message in err.splitlines()[-1] and "Trained" not in err
    assert (tmp_path / "own.csv").read_text() == own


@pytest.mark.parametrize("output", [["--output", "m"], []])
def test_ctrl_c_saves_the_best_model_so_far(run, monkeypatch, tmp_path, output):
    steps = iter(range(20, -1, -1))

    def advance(self, *figures):
        if not next(steps):
            raise KeyboardInterrupt

    monkeypatch.setattr("gpunn.training.progress.Progress.advance", advance)
    assert run("train", IRIS, "--target", "species", *output, *QUICK)[0] == 130
    (saved,) = tmp_path.iterdir()
    assert len(gpunn.load(saved).history["loss"]) == 21


def test_names_and_labels_stay_text(run, tmp_path):
    labels = ["=1+1", "[/bold]\x1b[2J", "-3"]
    rows = "".join(f"{i % 3},{labels[i % 3]}\n" for i in range(60))
    (tmp_path / "t.csv").write_text("[red]x,@$\\frac{$\n" + rows)
    words = ["--target", "@$\\frac{$", "--output", "m", "--plot", "p.png", *QUICK]
    status, out, err = run("train", "t.csv", *words)
    assert status == 0 and "[/bold]\\x1b[2J" in out and "[red]x" in err and "\x1b" not in out + err
    cells = [row[0] for row in csv.reader(io.StringIO(run("predict", "m", "t.csv")[1]))]
    assert cells[:4] == ["'@$\\frac{$", "'=1+1", labels[1], "-3"]


def test_bench_and_devices(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setenv("GPUNN_CPU_FALLBACK", "1")
    job = ["--sizes", "5,8,3", "--rows", "200", "--epochs", "2", "--sweep", "batch-size=20,50"]
    status, out, _ = run("bench", *job, "--json", "r.json", "--csv", "r.csv", "--plot", "r.svg")
    assert status == 0 and "not run" in out and "CuPy is not installed" in out
    rows = json.loads((tmp_path / "r.json").read_text())["timings"]
    assert [(row["device"], row["value"]) for row in rows if row["median"]] == [
        ("cpu", size) for size in (20, 20, 50, 50)
    ]
    assert pd.read_csv("r.csv")["batch_size"].tolist() == [20] * 4 + [50] * 4
    assert "<svg" in (tmp_path / "r.svg").read_text()
    assert "unusable: CuPy is not installed" in run("devices")[1]
    status, out, _ = run("timings", "r.json", "r.json", "--plot", "both.svg")
    assert status == 0 and "(2)" in out and "(2)" in (tmp_path / "both.svg").read_text()

    for devices, is_written in ("cuda", False), ("cpu,cuda", True):
        status, _, error = run("bench", *job, "--device", devices, "--json", "asked.json")
        assert status == 1 and "CuPy is not installed" in error
        assert (tmp_path / "asked.json").exists() == is_written
