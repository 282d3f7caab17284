"""How often the default's 90% intervals hold the truth, on the regression tables.

python examples/benchmarks/intervals.py      (needs the tables that public_tables.py names)
"""

import pickle

import numpy as np
from public_tables import SEEN, UNSEEN

import gpunn

TEST_ROWS = 1000  # a small table is split again until so many have been tried

print(f"{'':12}all rows  narrower half  wider half")
for name, table in (SEEN | UNSEEN).items():
    if table.task != "regression":
        continue
    hits, is_wide = np.zeros((2, 0), bool)
    for seed in range(10):
        X, y, X_test, y_test = table.split(seed)
        model = pickle.loads(pickle.dumps(gpunn.train(X, y, task="regression")))
        low, high = model.predict_interval(X_test, 0.9)
        hits = np.append(hits, (low <= y_test) & (y_test <= high))
        is_wide = np.append(is_wide, high - low > np.median(high - low))
        if len(hits) >= TEST_ROWS:
            break
    print(f"{name:12}{hits.mean():8.1%}{hits[~is_wide].mean():15.1%}{hits[is_wide].mean():12.1%}")
