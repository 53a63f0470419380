"""Predictions as CSV."""

import csv
import re
from collections.abc import Sequence
from typing import Any, TextIO

from feduq.predictor.prediction import Prediction
from feduq.predictor.predictor import Predictor

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky and not _NUMBER.fullmatch(value) else value


def export(predictor: Predictor, source: Any, file: TextIO) -> None:
    writer, start, classes = csv.writer(file, lineterminator="\n"), 0, predictor.classes
    for number, part in enumerate(predictor._predictions(predictor._read(source), {})):
        columns = {"row": range(start, start + len(part)), **_columns(part, classes)}
        if number == 0:
            writer.writerow(map(inert, columns))
        writer.writerows(zip(*columns.values(), strict=True))
        start += len(part)


def _columns(part: Prediction, classes: Sequence[Any]) -> dict[str, Any]:
    assert part.probabilities is not None and part.labels is not None  # noqa: PT018
    blank = [""] * len(part)
    return {
        "prediction": [inert(label) for label in part.labels.tolist()],
        "confidence": part.probabilities.max(1).tolist(),
        "status": blank,
        "set": blank,
        **{name: score.tolist() for name, score in part.scores.items()},
        **{f"p_{label}": p.tolist() for label, p in zip(classes, part.probabilities.T, strict=True)},
    }
