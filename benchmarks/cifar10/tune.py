"""Try a CIFAR-10 recipe on the last 5,000 training rows, which it does not train on. It reads no other set.

Usage: python benchmarks/cifar10/tune.py CONFIG.toml [NAME=VALUE ...]
Values are TOML. For example, three epochs: cpu.toml rounds=270 'augment=["flip"]' 'methods=["global","swag"]'
"""

import sys
import tomllib
from pathlib import Path

import numpy as np

import feduq

HELD_OUT = 5000

if __name__ == "__main__":
    config = (
        {"methods": ["global"]} | tomllib.loads(Path(sys.argv[1]).read_text()) | tomllib.loads("\n".join(sys.argv[2:]))
    )
    with np.load(config.pop("train")) as file:
        x, y = file["x"], file["y"]
    del config["test"], config["ood"]
    sets = (x[:-HELD_OUT], y[:-HELD_OUT]), (x[-HELD_OUT:], y[-HELD_OUT:])
    frame = feduq.compare(config.pop("model"), *sets, **config).to_frame()
    print(
        frame.filter(regex=r"^(method|accuracy|nll|errors\.(entropy|variance)\.auroc|train_seconds)$")
        .round(4)
        .to_string()
    )
