"""Every example in the README, the docs and examples/ runs."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

import gpunn
from tests.helpers import ROOT, needed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # Examples run as a user's would, with compiled code kept from one process to the next.
    cache = {"GPUNN_CACHE": "true", "XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp())}
    environment = os.environ | {"PATH": path} | cache

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, run):
    if code := blocks(page, "python"):
        if "import torch" in code[0]:
            needed("torch")
        run(sys.executable, "-c", "\n".join(code))
    for commands in blocks(page, "sh") if page.name != "README.md" else ():
        run("bash", "-ec", commands)
    for target in re.findall(r"\]\(([\w/.-]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_the_readmes_first_command_prints_test_accuracy(run):
    after_installing = blocks(PAGES[0], "sh")[0].split("&& .venv/bin/")[-1]
    assert float(re.match(r"Test accuracy (\S+)", run("bash", "-c", after_installing))[1]) >= 0.9


@pytest.mark.parametrize("script", ["iris.py", "digits_grid_search.py"])
def test_example_scripts(script, run):
    assert float(run(sys.executable, f"examples/{script}").split()[-1]) >= 0.85


@pytest.mark.parametrize(
    ("script", "least", "most"),
    [("cartpole", 450, 500), ("image", 35, 60), ("ratings", 0.29, 0.32)],
)
def test_examples_with_loops_of_their_own(script, least, most, run):
    assert least <= float(run(sys.executable, f"examples/{script}.py").split()[-1]) <= most


@pytest.mark.parametrize("library", ["numpy", "array_api_strict", "torch", "jax"])
def test_the_three_steps_example_in_each_library(library, run):
    needed(library)
    assert float(run(sys.executable, "examples/three_steps.py", library).split()[-1]) >= 0.9


def test_the_reference_is_what_the_docstrings_say(run):
    expected = run(sys.executable, ROOT / ".ci" / "reference.py")
    assert (ROOT / "docs" / "reference.md").read_text() == expected, "see docs/contributing.md"
    for name in [*gpunn.__all__, *inspect.signature(gpunn.train).parameters]:
        assert re.search(rf"(`|## ){name}\b", expected), name


def test_links_to_headings_lead_to_one():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.-]*)#([\w-]+)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (target or page)).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_every_picture_is_drawn_by_a_script(run, tmp_path):
    for script in (ROOT / "examples" / "pictures").glob("*.py"):
        run(sys.executable, script, tmp_path)
    drawn = {path.name for path in tmp_path.glob("*.png") if imread(path).std() > 0.05}
    assert drawn == {path.name for path in (ROOT / "docs" / "images").iterdir()}
