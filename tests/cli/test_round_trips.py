"""What `train` learned of a file holds for the next one, and no work is lost on the way."""

import os
import re
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import gpunn
from tests.helpers import DATA

QUICK = [
    "--recipe",
    "tabular",
    "--hidden",
    "16",
    "--epochs",
    "80",
    "--batch-size",
    "32",
    "--output",
    "m",
]
IRIS = [DATA / "iris_train.csv", "--target", "species", *QUICK]


def write(lines, name="t.csv"):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return name


@pytest.fixture
def learn(run):
    """Train on these lines, and give a function from further lines to their predictions."""

    def learn(lines, *flags, target="y"):
        status, _, err = run("train", write(lines), "--target", target, *QUICK, *flags)
        assert status == 0, err

        def predict(*lines, flags=()):
            status, out, err = run("predict", "m", write(lines, "new.csv"), *flags)
            assert status == 0, err
            return out.splitlines()[1:]

        return predict

    return learn


def test_the_training_files_spelling_settles_a_later_one_unless_that_shows_its_own(learn):
    rows = [f"{1 + i % 9}.{i:03};{i % 7},5;{13 + i % 9}/0{1 + i % 3}/2024;{i},5" for i in range(90)]
    predict = learn(["km;fuel;day;y", *rows])
    model = gpunn.load("m")
    for lines, km, day in [
        (["8.500;1;01/02/2024"], 8500, "2024-02-01"),
        (["8.500;1.5;01/02/2024"], 8.5, "2024-02-01"),
        (["8.500;1;01/02/2024", "8.5;1;01/13/2024"], 8.5, "2024-01-02"),
    ]:
        fuel = float(lines[0].split(";")[1])
        expected = model.predict({"km": km, "fuel": fuel, "day": pd.Timestamp(day)})
        assert float(predict("km;fuel;day", *lines)[0]) == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "flags", "kind"),
    [
        (["01", "02", "10"], [], "U"),
        (["+1", "-1", "0"], [], "U"),
        (["1234567890123456701", "1234567890123456702", "7"], [], "U"),
        (["1.1", "1.10", "1.2"], ["--task", "classification"], "U"),
        (["2024-01", "2024-02", "2024-03"], [], "U"),
        (["TRUE", "False", "maybe"], [], "U"),
        (["NA", "na", "EU"], ["--category", "y"], "U"),
        (["0", "1", "20"], [], "i"),
        (["0.0", "1.0", "2.0"], [], "f"),
    ],
)
def test_labels_come_back_as_written_and_stay_numbers_if_they_can(run, learn, labels, flags, kind):
    predict = learn(["x,y", *(f"{i % 3},{labels[i % 3]}" for i in range(150))], *flags)
    assert predict("x", 0, 1, 2) == labels and gpunn.load("m").classes.dtype.kind == kind
    assert "accuracy 1.0000" in run("evaluate", "m", "t.csv")[1]


def test_keep_passes_ids_through_as_written(learn):
    predict = learn(["x,y", *(f"{i % 2},{'ab'[i % 2]}" for i in range(60))])
    found = predict("id,x", "007,0", "=1+1,1.0", ",1", flags=["--keep", "id,x"])
    assert found == ["007,0,a", "'=1+1,1.0,b", ",1,b"]


def test_a_mark_for_missing_is_remembered(learn):
    rows = (f"{-999 if i % 3 == 0 else i},{i % 3 == 0}" for i in range(90))
    predict = learn(["x,n,y", *(row.replace(",", ",1,") for row in rows)], "--missing", "-999")
    first, *others = predict("x,n", ",1", "-999,1", "-999.0,1", flags=["--probabilities"])
    assert first.startswith("True") and others == [first, first]


def test_no_header_and_missing_targets(run, learn):
    rows = [f"{'' if i == 4 else 'ab'[i % 2]},{i % 2},{i}" for i in range(60)]
    assert "--no-header" in run("train", write(rows), "--target", "a")[2]
    err = run("train", "t.csv", "--target", "1", "--no-header")[2]
    assert "line 5, column '1' is missing" in err and "--drop-missing-targets" in err
    predict = learn(rows, "--no-header", "--drop-missing-targets", target="1")
    assert predict(*rows, flags=["--no-header"]) == ["a", "b"] * 30
    assert predict("1,7", "0,8", flags=["--no-header"]) == ["b", "a"]
    assert "(59 of 59)" in run("evaluate", "m", "t.csv", "--no-header", "--drop-missing-targets")[1]


def test_ignored_columns_may_share_a_name_and_test_labels_a_spelling(run):
    for name, end in ("t.csv", ""), ("u.csv", "."):
        rows = (f"{i % 2},p,q, {['<=50K', '>50K'][i % 2]}{end}" for i in range(60))
        write(["x,note,note,y", *rows], name)
    words = ["t.csv", "--target", "y", "--ignore", "note", "--test", "u.csv", *QUICK]
    assert "(60 of 60)" in run("train", *words)[1]


def test_the_report_has_log_loss_auc_and_a_constant_guess(run):
    file = DATA / "penguins.csv"
    run("train", file, "--target", "island", *QUICK)
    frame = pd.read_csv(file)
    y, p = frame["island"], gpunn.load("m").predict_proba(frame)
    ours, guess = run("evaluate", "m", file)[1].splitlines()[:2]
    auc, shares = roc_auc_score(y, p, multi_class="ovr"), y.value_counts(normalize=True)
    assert ours.endswith(f"log-loss {log_loss(y, p):.4f}, AUC {auc:.4f}")
    assert f"accuracy {shares.max():.4f}, log-loss {-shares @ np.log(shares):.4f}" in guess

    run("train", file, "--target", "body_mass_g", "--drop-missing-targets", *QUICK)
    guess = run("evaluate", "m", file, "--drop-missing-targets")[1].splitlines()[1]
    assert f"RMSE {frame['body_mass_g'].std(ddof=0):.5g}" in guess


def test_evaluate_looks_at_each_label_a_few_times_however_many_classes(run, monkeypatch):
    write(["x,y", *(f"{i},class {i % 1000}" for i in range(2000))])
    run("train", "t.csv", "--target", "y", "--hidden", "2", "--epochs", "1", "--output", "m")
    calls = []
    normalize = unicodedata.normalize
    monkeypatch.setattr("unicodedata.normalize", lambda *a: calls.append(a) or normalize(*a))
    assert run("evaluate", "m", "t.csv")[0] == 0 and len(calls) < 50 * 1000


def test_output_is_utf8_whatever_the_console(learn):
    learn(["x,y", *(f"{i % 2},{['Łódź', 'Kraków'][i % 2]}" for i in range(60))])
    command = [sys.executable, "-m", "gpunn", "predict", "m", "t.csv"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert done.stdout.decode().split()[:3] == ["y", "Łódź", "Kraków"]


def test_the_fallback_variable_takes_words_and_refuses_nonsense(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("gpunn.backend.selection._warn_once", lambda message: None)
    for value, status, text in ("True", 0, "on cpu"), ("no", 1, "Cannot use"), ("2", 1, "nothing"):
        monkeypatch.setenv("GPUNN_CPU_FALLBACK", value)
        found = run("train", *IRIS, "--device", "cuda")
        assert found[0] == status and text in found[2]


def test_sigterm_saves_the_best_model_so_far(run, monkeypatch):
    steps = iter(range(200, -1, -1))
    advance = lambda self, *figures: next(steps) > 140 or os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    monkeypatch.setattr("gpunn.training.progress.Progress.advance", advance)
    assert run("train", *IRIS, "--patience", "80")[0] == 143
    assert "accuracy 0.9" in run("evaluate", "m", IRIS[0])[1]


def test_a_final_save_that_fails_goes_elsewhere(run, monkeypatch):
    Path("out").mkdir()
    remove = lambda self, *figures: Path("out").exists() and Path("out").rmdir()  # noqa: E731
    monkeypatch.setattr("gpunn.training.progress.Progress.advance", remove)
    status, out, err = run("train", *IRIS, "--output", "out/m")
    assert status == 1 and "Cannot write out/m" in err and "accuracy" in out
    assert "accuracy 0.9" in run("evaluate", re.search(r"model to (\S+)", err)[1], IRIS[0])[1]


def test_start_checkpoint_and_metric(run):
    assert run("train", *IRIS, "--checkpoint", "run", "--metric", "auc")[0] == 0
    assert "validation_metric" in gpunn.load("m").history
    assert "differs in its metric" in run("train", *IRIS, "--checkpoint", "run")[2]
    frame = pd.read_csv(IRIS[0])
    frame[frame["species"] != frame["species"][0]].iloc[:, ::-1].to_csv("more.csv", index=False)
    words = ["more.csv", "--target", "species", "--start", "m", "--output", "n", "--epochs", "2"]
    assert run("train", *words)[0] == 0
    old, new = (gpunn.load(name).predict_proba(frame) for name in "mn")
    assert 0 < abs(new - old).mean() < 0.05
