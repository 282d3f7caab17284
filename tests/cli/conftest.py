import sys

import pytest

from gpunn.cli import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run the command in an empty folder, and give (status, standard output, standard error)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gpunn", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run
