"""The images that a method is most and least sure of."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from feduq.data.rows import Array, Rows
from feduq.evaluation.findings import Findings
from feduq.predictor.prediction import Prediction
from feduq.report.canvas import data_url

_SHOWN = 12


@dataclass(frozen=True)
class Tile:
    source: str
    answer: str
    truth: str | None  # given where the answer is wrong


def gallery(findings: Findings) -> dict[str, list[Tile]]:
    """Strips of images by their heading, for the first method."""
    if findings.schema.kind != "image":
        return {}
    trial, exam = next(iter(findings.trials.values())), findings.exam
    truth = exam.truth(findings.schema.classes)
    strips = _ends("test images", list(exam.tests.values()), trial.test, truth)
    for name, rows in exam.ood.items():
        strips |= _ends(f"of {name}", [rows], trial.ood[name], None)
    return strips


def _ends(what: str, sets: list[Rows], prediction: Prediction, truth: Array | None) -> dict[str, list[Tile]]:
    places = [(rows, row) for rows in sets for row in range(len(rows))]

    def tile(place: int) -> Tile:
        assert prediction.labels is not None and prediction.probabilities is not None  # noqa: PT018
        rows, row = places[place]
        wrong = truth is not None and prediction.probabilities[place].argmax() != truth[place]
        image = _thumbnail(np.asarray(rows.x[row : row + 1])[0])
        return Tile(image, str(prediction.labels[place]), str(rows.labels[row]) if wrong else None)

    order = np.argsort(prediction.scores["entropy"], kind="stable")
    return {
        f"Most certain {what}": [tile(place) for place in order[:_SHOWN]],
        f"Least certain {what}": [tile(place) for place in order[::-1][:_SHOWN]],
    }


def _thumbnail(pixels: Array) -> str:
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((128, 128))
    image.save(file, "PNG")
    return data_url("image/png", file.getvalue())
