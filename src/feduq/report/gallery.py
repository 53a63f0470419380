"""The images that a method is most and least sure of."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from feduq.data.rows import Array, Rows
from feduq.data.schema import Schema
from feduq.evaluation.figures import mistakes
from feduq.evaluation.findings import Findings
from feduq.predictor.prediction import Prediction, present
from feduq.report.canvas import data_url

_SHOWN = 12


@dataclass(frozen=True)
class Tile:
    source: str
    answer: str
    truth: str | None  # given where the answer is wrong


def gallery(findings: Findings) -> dict[str, list[Tile]]:
    """Strips of images by their heading, for the first method."""
    if findings.schema.kind != "image" or not findings.trials:
        return {}
    trial, exam = next(iter(findings.trials.values())), findings.exam
    wrong = mistakes(trial.test, exam.truth(findings.schema))
    strips = _ends(findings.schema, "test images", list(exam.tests.values()), trial.test, wrong)
    for name, rows in exam.ood.items():
        strips |= _ends(findings.schema, f"of {name}", [rows], trial.ood[name], None)
    return strips


def _ends(
    schema: Schema, what: str, sets: list[Rows], prediction: Prediction, wrong: Array | None
) -> dict[str, list[Tile]]:
    places = [(rows, row) for rows in sets for row in range(len(rows))]

    def tile(place: int) -> Tile:
        rows, row = places[place]
        answer = (
            f"{present(prediction.mean)[place]:.4g}" if schema.regression else str(present(prediction.labels)[place])
        )
        image = _thumbnail(schema.store(rows.x[row : row + 1])[0].numpy())
        return Tile(image, answer, f"{rows.labels[row]!s:.20}" if wrong is not None and wrong[place] else None)

    order = np.argsort(prediction.scores["entropy"], kind="stable")
    return {
        f"Most certain {what}": [tile(place) for place in order[:_SHOWN]],
        f"Least certain {what}": [tile(place) for place in order[::-1][:_SHOWN]],
    }


def _thumbnail(pixels: Array) -> str:
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((128, 128))
    image.save(file, "PNG")
    return data_url("image/png", file.getvalue())
