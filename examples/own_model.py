"""Your own PyTorch model across skewed workers: train, predict, save and load."""

import tempfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import feduq


def make_model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))


x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, random_state=0)

data = feduq.partition((x_train, y_train), workers=10, partition="dirichlet:0.5")
predictor = feduq.fit(make_model, data, method="swag")

familiar, inverted = predictor.predict(x_test), predictor.predict(1 - x_test)
print(f"accuracy {(familiar.labels == y_test).mean():.1%}")
print(f"mean entropy {familiar.scores['entropy'].mean():.2f}, inverted {inverted.scores['entropy'].mean():.2f}")

with tempfile.TemporaryDirectory() as folder:
    predictor.save(Path(folder, "model"))
    again = feduq.load(Path(folder, "model"), model=make_model)
print(again.predict(x_test[:5]).labels)
