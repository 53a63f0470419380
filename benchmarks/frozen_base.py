"""Traffic, saved size and time for a model with 20 million frozen and 10,000 trainable weights.

Usage: python benchmarks/frozen_base.py
"""

import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import feduq

torch.manual_seed(0)
BODY = nn.Sequential(nn.Linear(4000, 4000), nn.ReLU(), nn.Linear(4000, 1000), nn.ReLU()).requires_grad_(False)


def main():
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    x, y = np.random.default_rng(0).standard_normal((1200, 4000), "f"), np.arange(1200) % 10
    print("| Method | Up, MB | Down, MB | Calibration, MB | Saved, MB | Seconds |")
    for method in ("global", "global-ensemble", "swag"):
        began = time.perf_counter()
        predictor = feduq.fit(
            lambda: nn.Sequential(BODY, nn.Linear(1000, 10)), (x, y), method=method, workers=4, rounds=5
        )
        seconds, run = time.perf_counter() - began, feduq.evaluate(predictor, (x[:20], y[:20]))
        with tempfile.TemporaryDirectory() as folder:
            predictor.save(Path(folder, "model"))
            saved = Path(folder, "model", "weights.safetensors").stat().st_size
        cells = [f"{size / 1e6:,.1f}" for size in (run["bytes_up"], run["bytes_down"], run["calibration_bytes"], saved)]
        print(f"| `{method}` | {' | '.join(cells)} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
