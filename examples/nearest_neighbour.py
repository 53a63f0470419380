"""A nearest-neighbour score on the features (Sun et al. 2022), for a model whose training stops early."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import feduq

PATIENCE, NEIGHBOURS = 5, 5

x, y = load_digits(return_X_y=True)
x_train, x_rest, y_train, y_rest = train_test_split(x[y < 8], y[y < 8], test_size=0.4, random_state=0)
x_validation, x_test, y_validation, y_test = train_test_split(x_rest, y_rest, test_size=0.5, random_state=0)
losses = []


def stop_early(info):
    """Stop when the loss on the validation rows has not fallen for PATIENCE rounds."""
    probabilities = info.predictor(calibrate=False).predict(x_validation).probabilities
    losses.append(feduq.metrics.nll(probabilities, y_validation))
    return info.round - 1 - np.argmin(losses) >= PATIENCE


predictor = feduq.fit("mlp", (x_train, y_train), workers=5, rounds=500, on_round=stop_early)

# This score needs the training rows' features in one place, as only a simulation has them.
neighbours = NearestNeighbors(n_neighbors=NEIGHBOURS).fit(normalize(predictor.features(x_train)))


def nearest_neighbour(*, features):
    return neighbours.kneighbors(normalize(features))[0][:, -1]


run = feduq.evaluate(predictor, (x_test, y_test), {"eights and nines": x[y >= 8]}, scores={"knn": nearest_neighbour})
print(f"Stopped after {len(run['rounds'])} of 500 rounds, with an accuracy of {run['accuracy']:.1%}.")
for score, figures in run["ood"]["eights and nines"].items():
    print(f"{score:>8} finds the unfamiliar digits with an AUROC of {figures['auroc']:.3f}")
