"""Your own loss, optimiser, score and rival method, in one table with the built-in methods."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import feduq

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x[y < 8], y[y < 8], random_state=0)
forest = RandomForestClassifier(random_state=0).fit(x_train, y_train)

comparison = feduq.compare(
    "mlp",
    (x_train, y_train),
    test=(x_test, y_test),
    ood={"eights and nines": x[y >= 8]},
    methods=["global", "mc-dropout"],
    workers=5,
    rounds=10,
    loss=lambda logits, y: F.cross_entropy(logits, y, label_smoothing=0.05, reduction="none"),
    optimizer=lambda weights: torch.optim.RMSprop(weights, lr=0.001),
    scores={"doubt": lambda samples: 1 - samples.mean(0).max(1)},
    others={"pooled forest": lambda x: forest.predict_proba(x)[None]},
)
print(comparison.to_frame()[["method", "accuracy", "ood.eights and nines.doubt.auroc"]])
