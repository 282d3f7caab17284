"""What a released gpunn stored opens whole, and answers as it did."""

import json
import pickle
import pickletools

import numpy as np
import pytest

import gpunn
from tests.formats.samples import FOLDER, answers, jobs, later_jobs, resumable, tables, three_losses
from tests.helpers import Snake

JOBS = jobs() | later_jobs()
STORED = sorted(path for name in JOBS for path in FOLDER.glob(f"*-{name}.*"))


def opened(path):
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    return gpunn.load(path, activation=Snake() if "own-activation" in path.name else None)


def assert_answers_as_it_did(fitted, path):
    version, name = path.stem.split("-", 1)
    expected = json.loads((FOLDER / f"{version}-answers.json").read_text())[name]
    found = answers(fitted, JOBS[name][1])
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(found[key], value, rtol=1e-4, err_msg=key)
        else:
            assert found[key] == value, key


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_it_opens_and_can_be_stored_again(path):
    assert_answers_as_it_did(opened(path), path)
    assert_answers_as_it_did(pickle.loads(pickle.dumps(opened(path))), path)


@pytest.mark.parametrize("name", jobs())
def test_a_new_pickle_names_nothing_internal(name):
    again = pickle.dumps(opened(FOLDER / f"1-{name}.pickle"))
    texts = {arg for _, arg, _ in pickletools.genops(again) if isinstance(arg, str)}
    assert {text for text in texts if text.startswith("gpunn")} <= {"gpunn", "gpunn.sklearn"}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.checkpoint")), ids=lambda path: path.name)
def test_a_checkpoint_goes_on_from_where_it_was(path, tmp_path):
    expected = json.loads((FOLDER / f"{path.stem}-answers.json").read_text())["checkpoint"]
    (tmp_path / "run").write_bytes(path.read_bytes())
    epochs = []
    model = resumable(tmp_path / "run", callback=lambda epoch: epochs.append(epoch.number))
    assert epochs == [4, 5, 6] and model.history["loss"][:3] == expected["so far"]
    np.testing.assert_allclose(model.history["loss"], expected["whole"], rtol=1e-4)


def test_a_checkpoint_of_fine_tuning_goes_on_with_its_start_model(tmp_path):
    """Release 0.2.0 made this call, stopped it after epoch 3, and ran it whole for the loss."""
    (tmp_path / "run").write_bytes((FOLDER / "2-fine-tuning.state").read_bytes())
    (_, X, _, y), epochs = tables(), []
    options = {"start": opened(FOLDER / "2-own-activation.model"), "checkpoint": tmp_path / "run"}
    model = gpunn.train(X, y, epochs=6, callback=lambda e: epochs.append(e.number), **options)
    assert epochs == [4, 5, 6] and model.history["loss"][-1] == pytest.approx(0.06372, rel=1e-3)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.learner*")), ids=lambda path: path.name)
def test_a_learner_goes_on_from_where_it_was(path):
    expected = json.loads((FOLDER / f"{path.stem}-answers.json").read_text())["learner"]
    is_pickle = path.suffix.endswith("pickle")
    learner = pickle.loads(path.read_bytes()) if is_pickle else gpunn.nn.Learner.load(path)
    np.testing.assert_allclose(three_losses(learner), expected, rtol=1e-4)
