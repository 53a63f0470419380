"""The images that a method is most and least sure of."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from feduq.data.rows import Array, Rows
from feduq.evaluation.figures import mistakes
from feduq.evaluation.results import Results
from feduq.inference.prediction import Prediction, present
from feduq.report.plot_style import data_url
from feduq.schema.schema import Schema

_SHOWN = 12


@dataclass(frozen=True)
class Tile:
    source: str
    answer: str
    truth: str | None  # given where the answer is wrong


def gallery(results: Results) -> dict[str, list[Tile]]:
    """Strips of images by their heading, for the first method."""
    if results.schema.kind != "image" or not results.by_method:
        return {}
    trial, evaluation_sets = next(iter(results.by_method.values())), results.sets
    wrong = mistakes(trial.test, evaluation_sets.truth(results.schema))
    strips = _ends(results.schema, "test images", list(evaluation_sets.tests.values()), trial.test, wrong)
    for name, rows in evaluation_sets.ood.items():
        strips |= _ends(results.schema, f"of {name}", [rows], trial.ood[name], None)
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
