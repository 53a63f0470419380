"""Jobs that leave the encoding, the normalisation or the optimisers to feduq, whose choices have changed over time."""

import math

import numpy as np
import pandas as pd

import feduq

N = np.arange(2400)
# A checkpoint knows its rows by a hash, and the last digit of numpy's exp and power depends on the processor.
TABLE = pd.DataFrame(
    [(math.sin(n), math.cos(3 * n), math.exp(3 * math.sin(n) ** 9)) for n in N], columns=["size", "other", "amount"]
)
IMAGES = (np.arange(80 * 64).reshape(80, 8, 8) ** 2 % 251).astype(np.uint8), N[:80] % 2
JOBS = {
    "table": ("mlp", TABLE, {"target": "amount", "hidden": 4}),
    "named": ("mlp", TABLE, {"target": "amount", "hidden": 4, "optimizer": "sgd", "weight_decay": 1e-4}),
    "skewed": ("cnn", IMAGES, {"partition": "classes:1", "width": 2}),
}


def with_open_defaults(name, folder):
    """Fit the job with checkpoints in the folder, and return its answers on six rows."""
    model, data, settings = JOBS[name]
    predictor = feduq.fit(model, data, workers=2, rounds=4, local_steps=2, resume=folder, **settings)
    p = predictor.predict(data[:6] if model == "mlp" else data[0][:6])
    return np.column_stack([p.mean, p.std] if model == "mlp" else [predictor.sample(data[0][:6])[0]]).tolist()
