"""scikit-learn's own tests of its MLP, run from its wheel with our estimators in their place."""

import subprocess
import sys
from xml.etree import ElementTree

from tests.estimators.peer import NEEDS_A_RECENT_PEER

RUN = """
import sys, pytest, sklearn.neural_network as theirs, gpunn.sklearn as ours
theirs.MLPClassifier, theirs.MLPRegressor = ours.MLPClassifier, ours.MLPRegressor
pytest.main(["--pyargs", "sklearn.neural_network.tests.test_mlp", "-q", "--tb=line",
             "-p", "no:cacheprovider", "--junitxml", sys.argv[1]])
"""
READ_PRIVATE_STATE = {
    "test_gradient",
    "test_learning_rate_warmstart",
    "test_adaptive_learning_rate",
}
EXPECTS_SILENT_DIVERGENCE = {"test_mlp_diverging_loss"}


@NEEDS_A_RECENT_PEER
def test_only_cases_that_need_their_internals_or_their_bugs_fail(tmp_path):
    command = [sys.executable, "-c", RUN, "report.xml"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    failed = {case.get("name") for case in cases if len(case)}
    assert len(cases) >= 59
    assert failed == READ_PRIVATE_STATE | EXPECTS_SILENT_DIVERGENCE, output
