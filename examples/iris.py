"""Train the classic 4-5-3 sigmoid network on iris, from a training file and a test file."""

from pathlib import Path

import pandas as pd

import gpunn

DATA = Path(__file__).parent / "data"
X, X_test = pd.read_csv(DATA / "iris_train.csv"), pd.read_csv(DATA / "iris_test.csv")
y, y_test = X.pop("species"), X_test.pop("species")

model = gpunn.train(X, y, recipe="classic")

print(model)
print(f"Test accuracy {model.score(X_test, y_test):.4f}")
