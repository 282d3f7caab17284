"""Our estimators follow the newest scikit-learn, so an older one is no measure of all of them."""

import pytest
import sklearn

IS_AN_OLD_PEER = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 9)
NEEDS_A_RECENT_PEER = pytest.mark.skipif(IS_AN_OLD_PEER, reason="needs scikit-learn 1.9")
