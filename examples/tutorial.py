"""The second half of docs/tutorial.md: your own model in Python. It writes the page's two plots into this folder."""

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import feduq

# Train your own model
x, y = load_digits(return_X_y=True)
x, known = x / 16, y < 8
x_train, x_test, y_train, y_test = train_test_split(x[known], y[known], random_state=0)
x_strange = x[~known]


def make_model():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 8))


data = feduq.partition((x_train, y_train), workers=5, partition="dirichlet:0.5")
print([len(labels) for _, labels in data])

predictor = feduq.fit(make_model, data, method="mc-dropout", rounds=30)

# Read a prediction
p, strange = predictor.predict(x_test), predictor.predict(x_strange)
answers = pd.DataFrame({"status": p.status, "right": p.labels == y_test})
print(answers.groupby("status")["right"].agg(["size", "mean"]).round(3))
print(f"The set holds the true label for {p.sets[range(len(y_test)), y_test].mean():.1%} of the rows.")
print(f"Of the eights and nines, {(strange.status == 'unfamiliar').mean():.1%} are marked unfamiliar.")

figure, axes = plt.subplots(1, 2, figsize=(8, 2.6), layout="constrained")
for ax, score in zip(axes, ["entropy", "ood_score"], strict=True):
    ax.hist([p.scores[score], strange.scores[score]], bins=20, label=["digits 0 to 7", "eights and nines"])
    ax.set(xlabel=score, ylabel="rows")
axes[0].legend()
figure.savefig("scores.png")

# Compare methods
comparison = feduq.compare(
    make_model,
    data,
    test=(x_test, y_test),
    ood={"strange": x_strange},
    methods=["global", "mc-dropout", "laplace", "global-ensemble"],
    rounds=30,
    repeats=3,
)
columns = ["accuracy", "ood.strange.entropy.auroc", "ood.strange.ood_score.auroc", "bytes_up"]
print(comparison.to_frame().groupby("method", sort=False)[columns].mean().round(3).to_string())
comparison.save("digits", overwrite=True)

# Watch a run
history = []


def watch(info):
    labels = info.predictor(calibrate=False).predict(x_test).labels
    history.append({"round": info.round, "training loss": info.loss, "test accuracy": (labels == y_test).mean()})
    if info.round % 10 == 0:
        print(f"Round {info.round} of {info.rounds}: loss {info.loss:.3f}, accuracy {(labels == y_test).mean():.1%}")


feduq.fit(make_model, data, rounds=30, on_round=watch)
pd.DataFrame(history).plot(x="round", subplots=True, layout=(1, 2), figsize=(8, 2.6))
plt.tight_layout()
plt.savefig("rounds.png")
plt.close("all")
