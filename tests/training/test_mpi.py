import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT


def test_three_real_ranks(tmp_path):
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")
    if mpiexec is None and not os.environ.get("CI"):
        pytest.skip("mpiexec is not installed")
    command = [mpiexec, "-n", "3", sys.executable, "-m", "tests.training.ranks", tmp_path]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert job.returncode != 0 and "row 3, column 1" in job.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    seen = {name: [results[name] for results in ranks] for name in ranks[0]}

    assert seen["eager"] == seen["frames"] == ["eager on cpu"] * 3
    assert seen["compiled"] == seen["any_layers"] == ["compiled on cpu"] * 3
    assert seen["own_gpus"] == [f"eager on cuda:{gpu}, with [{gpu}] open" for gpu in (0, 1, 0)]
    _, history, is_accurate = first = seen["small_batches"][0]
    assert seen["small_batches"] == [first] * 3
    assert len(history["validation_loss"]) == 4 and is_accurate

    assert seen["unlike_shares"] == ["classification"] * 3

    assert seen["resumed"] == [True] * 3

    assert seen["raced"] == [["smooth", seen["raced"][0][1], True]] * 3
    assert seen["shared_levels"] == [60] * 3
    assert seen["gaps_and_intervals"] == [seen["gaps_and_intervals"][0]] * 3
    assert all(-9 < width < 0 for row in seen["gaps_and_intervals"][0] for width in row)

    assert seen["one_row_in_a_sampled_race"] == ["regression"] * 3
    assert all("different values of groups" in message for message in seen["groups_on_one_rank"])

    def kinds(name):
        return [message.split(":")[0] for message in seen[name]]

    assert kinds("bad_cell") == ["RankError", "RankError", "InputError"]
    assert all("row 3, column 1" in message for message in seen["bad_cell"])
    assert kinds("late_failure") == ["RankError", "RankError", "ZeroDivisionError"]
    assert kinds("swapped_targets") == ["InputError"] * 3
    assert kinds("divergence") == ["DivergenceError"] * 3
    assert all("different values of epochs" in message for message in seen["different_options"])
