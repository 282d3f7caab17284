import json

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.engines.eager import EagerEngine
from tests.helpers import ROOT, blobs

JOB = {"recipe": "plain", "hidden": 8, "epochs": 3, "devices": ["cpu"], "repeats": 2}


def test_each_row_is_what_really_ran_on_the_users_data():
    comparison = gpunn.compare_devices(*blobs(), **JOB)
    loss = gpunn.train(*blobs(), recipe="plain", hidden=8, epochs=3).history["loss"][-1]
    assert [timing.engine for timing in comparison.timings] == ["compiled", "eager"]
    for timing in comparison.timings:
        assert 0 < timing.fastest <= timing.median <= timing.slowest and timing.first > 0
        assert timing.agrees and timing.loss == pytest.approx(loss, rel=1e-5)
    assert {"cpu", "threads", "numpy", "llvmlite"} <= comparison.machine.keys()
    assert "compiled" in repr(comparison) and "<td>eager</td>" in comparison._repr_html_()
    assert comparison.plot().axes[0].get_xlabel().startswith("seconds")


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("rate", [0.01, 1e-5])
def test_a_result_that_differs_is_flagged_however_little_was_learned(rate, share, monkeypatch):
    adjust = EagerEngine._adjust

    def slower(engine, member, sums, rate, key):
        adjust(engine, member, sums, rate * share, key)

    monkeypatch.setattr(EagerEngine, "_adjust", slower)
    comparison = gpunn.compare_devices(*blobs(), learning_rate=rate, **JOB)
    assert [timing.agrees for timing in comparison.timings] == [True, False]
    assert "NO" in repr(comparison)


def test_a_converged_job_that_stops_short_is_flagged(monkeypatch):
    def train(X, y, **options):
        epochs = min(options["epochs"], 1000 if options["engine"] == "eager" else 5000)
        return gpunn.train(X, y, **options | {"epochs": epochs})

    monkeypatch.setattr("gpunn.bench.jobs.train", train)
    comparison = gpunn.compare_devices(workload="classic", devices=["cpu"], repeats=1)
    assert [timing.agrees for timing in comparison.timings] == [True, False]


def test_one_repeat_has_no_spread():
    comparison = gpunn.compare_devices(*blobs(), **JOB | {"repeats": 1})
    assert comparison.timings[0].fastest is None and "%" not in repr(comparison)


@pytest.mark.parametrize("own_data", [False, True])
@pytest.mark.parametrize("swept", ["width", "batch_size", "rows", "threads", "members"])
def test_a_sweep_reaches_train(swept, own_data, monkeypatch):
    seen = []

    def watched(X, y, **options):
        seen.append((options | {"rows": len(X), "width": np.ravel(options["hidden"])[0]})[swept])
        return gpunn.train(X, y, **options)

    monkeypatch.setattr("gpunn.bench.jobs.train", watched)
    monkeypatch.setattr("gpunn.bench.compare._SETTLE_SECONDS", 0)
    X, _ = blobs()
    data = {"X": pd.DataFrame(X), "y": X[:, 0]} if own_data else {"sizes": (3, 4, 1), "rows": 40}
    options = JOB | data | {"repeats": 1, "engines": ["eager"], "sweep": {swept: [12, 20]}}
    assert [t.value for t in gpunn.compare_devices(**options).timings] == [12, 20]
    assert seen == [12, 12, 20, 20]


def test_files_from_several_machines_make_one_table_and_plot(tmp_path):
    paths, job = [tmp_path / f"{n}.json" for n in range(4)], JOB | {"engines": ["eager"]}
    for path, name, threads in zip(paths, ["=laptop$", "server", "server"], [1, 2, 2]):
        gpunn.compare_devices(*blobs(), machine=name, threads=threads, **job).to_json(path)
    merged = gpunn.load_timings(*paths[:3])
    names = ["=laptop$", "server", "server (2)"]
    assert all(name in repr(merged) for name in names) and "yes" not in repr(merged)
    assert len(merged.plot(tmp_path / "plot.png").axes[0].get_yticklabels()) == 3
    merged.to_csv(tmp_path / "all.csv")
    rows = pd.read_csv(tmp_path / "all.csv")
    assert rows["machine"].tolist() == ["'=laptop$", *names[1:]]
    assert rows["machine threads"].tolist() == [1, 2, 2]
    assert set(rows["machine numpy"]) == {np.__version__} and "epochs=3" in rows["job"][2]
    merged.to_json(paths[3])
    assert gpunn.load_timings(paths[3]) == merged

    gpunn.compare_devices(*blobs(seed=1), **job).to_json(paths[3])
    with pytest.raises(gpunn.InputError, match="one job"):
        gpunn.load_timings(*paths)
    saved = json.loads(paths[0].read_text())
    saved["timings"][0]["median"] = "fast"
    for text in "", "[1]", paths[0].read_text()[:-9], json.dumps(saved):
        paths[3].write_text(text)
        with pytest.raises(gpunn.InputError, match=r"3\.json is not a whole file"):
            gpunn.load_timings(paths[3])


def test_timings_saved_by_the_first_release_open():
    comparison = gpunn.load_timings(ROOT / "tests" / "formats" / "timings-0.1.0.json")
    assert comparison.machine["gpunn"] == "0.1.0" and "compiled" in repr(comparison)


@pytest.mark.parametrize(
    "mistake", [{"workload": "x"}, {"sizes": (3,)}, {"sweep": {"depth": [1]}}, {"device": "cpu"}]
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(gpunn.InputError):
        gpunn.compare_devices(**mistake)


@pytest.mark.filterwarnings("error:This model has learned")
def test_a_job_that_learns_is_timed_without_a_warning():
    comparison = gpunn.compare_devices(sizes=(20, 64, 3), rows=2000, epochs=20, repeats=1)
    assert "yes" in str(comparison)


@pytest.mark.parametrize("workload", ["control", "residual", "field", "ratings"])
def test_a_learners_steps_are_timed_on_each_engine(workload, monkeypatch):
    monkeypatch.setattr("gpunn.bench.loops._BATCHES", 3)
    options = {"sizes": (4, 8, 2), "sweep": {"batch_size": [9]}, "epochs": 2, "repeats": 1}
    timings = gpunn.compare_devices(workload=workload, devices=["cpu"], **options).timings
    assert [(t.engine, t.agrees) for t in timings] == [("compiled", True), ("eager", True)]
    with pytest.raises(gpunn.InputError, match="but not recipe"):
        gpunn.compare_devices(workload=workload, recipe="plain")


@pytest.mark.parametrize("made_up", [{"workload": "control"}, {"rows": 50}, {"sizes": (5, 3)}])
def test_settings_of_made_up_data_are_refused_beside_your_own(made_up):
    with pytest.raises(gpunn.InputError, match="describe made-up data"):
        gpunn.compare_devices(*blobs(), epochs=1, repeats=1, **made_up)
