"""The seven methods on MNIST against KMNIST, beside the figures that each of them must reach.

Usage: python benchmarks/mnist_table.py DATA_FOLDER
The folder holds mnist_train.npz, mnist_test.npz and kmnist_test.npz. Exits with 1 if an accuracy is more than
1 point below the reference, or an AUROC more than 0.03.
"""

import sys
from pathlib import Path

from torch import nn

import feduq

# Accuracy; AUROC against KMNIST by entropy and variance; AUROC of wrong answers by entropy and variance.
REFERENCE = {
    "global": (0.9541, 0.905, None, 0.932, None),
    "local-ensemble": (0.9469, 0.909, 0.885, 0.934, 0.928),
    "global-ensemble": (0.9554, 0.911, 0.907, 0.933, 0.929),
    "coordinators-fixed": (0.9541, 0.909, 0.894, 0.931, 0.923),
    "coordinators-random": (0.9502, 0.905, 0.869, 0.934, 0.925),
    "mc-dropout": (0.9523, 0.907, 0.836, 0.926, 0.886),
    "swag": (0.9538, 0.905, 0.873, 0.934, 0.928),
}
COLUMNS = ["accuracy"] + [
    f"{target}.{score}.auroc" for target in ("ood.kmnist_test", "errors") for score in ("entropy", "variance")
]


def network():
    hidden = [layer for inputs in (784, 128) for layer in (nn.Linear(inputs, 128), nn.ReLU(), nn.Dropout(0.5))]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def main(folder):
    comparison = feduq.compare(
        network,
        folder / "mnist_train.npz",
        test=folder / "mnist_test.npz",
        ood=folder / "kmnist_test.npz",
        methods=list(REFERENCE),
        workers=20,
        calibration_share=0,
        rounds=10,
        local_epochs=2,
        batch_size=100,
        lr=0.05,
        lr_schedule="constant",
        momentum=0.9,
        weight_decay=1e-5,
        members=4,
        samples=10,
        swag_lr=0.05,
        swag_steps=60,
    )
    frame, short = comparison.to_frame().set_index("method"), []
    for method, references in REFERENCE.items():
        cells = []
        for column, reference in zip(COLUMNS, references, strict=True):
            value, is_accuracy = frame.loc[method, column], column == "accuracy"
            show = (lambda v: f"{100 * v:.2f}") if is_accuracy else "{:.3f}".format
            cells.append("" if reference is None else f"{show(value)} ({show(reference)})")
            if reference is not None and not value >= reference - (0.01 if is_accuracy else 0.03):
                short.append(f"{method} {column}")
        print(f"| `{method}` | {' | '.join(cells)} |")
    sys.exit(f"Below the reference: {', '.join(short)}" if short else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
