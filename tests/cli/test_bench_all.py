import json
import sys

import pytest

from gpunn.bench import self_check, suite
from gpunn.bench.loops import Loop
from gpunn.bench.workloads import Workload
from tests.helpers import needed


@pytest.fixture(autouse=True)
def with_small_jobs(monkeypatch):
    monkeypatch.setattr(suite, "WORKLOADS", {"small": Workload(200, (5, 30, 2), 10, 15)})
    monkeypatch.setattr(suite, "LOOPS", {"loop": Loop("relu", (3, 8, 1), 4)})
    monkeypatch.setattr(self_check, "_JOBS", dict([next(iter(self_check._JOBS.items()))]))
    monkeypatch.setattr("gpunn.bench.compare._SETTLE_SECONDS", 0)
    monkeypatch.setattr("gpunn.bench.contests._REPEAT_SECONDS", 0)
    monkeypatch.setattr("gpunn.bench.contests._LOOP_SECONDS", 0)


@pytest.fixture
def with_no_frameworks(monkeypatch):
    for name in "pytorch", "jax":
        monkeypatch.setitem(sys.modules, f"gpunn.bench.peers.{name}", None)


def figures_in(path, call):
    return {f["library"]: f for f in json.loads(path.read_text())["figures"] if f["call"] == call}


@pytest.mark.usefixtures("with_no_frameworks")
def test_it_checks_and_times_everything_and_says_which_peers_are_absent(run, tmp_path):
    status, out, _ = run("bench", "--all", "--device", "cpu", "--json", "all.json")
    saved, trained = (
        json.loads((tmp_path / "all.json").read_text()),
        figures_in(tmp_path / "all.json", "train"),
    )
    assert not status and saved["checks"] == [
        {"job": "a tiny network", "device": "cpu", "problem": None}
    ]
    assert {"cpu", "gpunn", "sklearn"} <= saved["machine"].keys()
    ours, theirs = trained["gpunn"], trained["scikit-learn"]
    assert min(ours["accuracy"], theirs["accuracy"]) > 0.8
    assert f"gpunn has {theirs['warm'] / ours['warm']:.2f} times the speed" in out
    assert "JAX not installed" in out and "ModuleNotFoundError" in trained["JAX"]["problem"]
    assert figures_in(tmp_path / "all.json", "predict")["gpunn"]["warm"] > 0


def test_the_peers_learn_the_same_job(run, tmp_path):
    needed("torch"), needed("optax")
    run("bench", "--all", "--device", "cpu", "--json", "all.json")
    trained, stepped = (figures_in(tmp_path / "all.json", call) for call in ("train", "step"))
    assert len(trained) == 4 and all(figure["accuracy"] > 0.8 for figure in trained.values())
    assert len(stepped) == 3 and all(figure["warm"] for figure in stepped.values())


@pytest.mark.usefixtures("with_no_frameworks")
def test_a_wrong_engine_fails_the_command_and_is_in_the_file(run, tmp_path, monkeypatch):
    def too_fast(X, y, train=self_check.train, **options):
        wrong = {"learning_rate": 0.4} if options["engine"] == "compiled" else {}
        return train(X, y, **options | wrong)

    monkeypatch.setattr(self_check, "train", too_fast)
    status, out, _ = run("bench", "--all", "--device", "cpu", "--json", "all.json")
    assert status == 1 and "differs from NumPy's" in out
    assert "differs" in json.loads((tmp_path / "all.json").read_text())["checks"][0]["problem"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--epochs", "3"], "Drop --epochs"), (["--json", "absent/all.json"], "absent")],
)
def test_what_it_cannot_use_is_refused_before_any_timing(run, words, cause):
    status, out, error = run("bench", "--all", *words)
    assert status and not out and cause in error
