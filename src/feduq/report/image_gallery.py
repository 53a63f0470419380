"""The report's gallery of the images that a method is most and least sure of."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from feduq.data.rows import Array, Rows
from feduq.evaluation.results import Results
from feduq.report.plot_style import data_url
from feduq.schema.schema import Schema
from feduq.tasks.prediction import Prediction

_SHOWN = 12


@dataclass(frozen=True)
class Tile:
    """One image of the gallery, as a data: URL, with the model's answer."""

    source: str
    answer: str
    truth: str | None  # given where the answer is wrong


def gallery(results: Results) -> dict[str, list[Tile]]:
    """Return the first method's strips of images, by their heading. It is empty without `show_images`."""
    if not results.config.get("show_images") or not results.schema.encoder.gives_pixels or not results.by_method:
        return {}
    result, sets = next(iter(results.by_method.values())), results.sets
    wrong = results.schema.task.mistakes(result.test, sets.truth(results.schema.task))
    strips = _ends(results.schema, "test images", list(sets.tests.values()), result.test, wrong)
    for name, rows in sets.ood.items():
        strips |= _ends(results.schema, f"of {name}", [rows], result.ood[name], None)
    return strips


def _ends(
    schema: Schema, what: str, sets: list[Rows], prediction: Prediction, wrong: Array | None
) -> dict[str, list[Tile]]:
    """Return two strips by their heading: the images of lowest entropy, and those of highest."""
    places = [(rows, row) for rows in sets for row in range(len(rows))]

    def tile(place: int) -> Tile:
        rows, row = places[place]
        answer = schema.task.answer_text(prediction, place)
        image = _thumbnail(schema.store(rows.x[row : row + 1])[0].numpy())
        return Tile(image, answer, f"{rows.labels[row]!s:.20}" if wrong is not None and wrong[place] else None)

    order = np.argsort(prediction.scores["entropy"], kind="stable")
    return {
        f"Most certain {what}": [tile(place) for place in order[:_SHOWN]],
        f"Least certain {what}": [tile(place) for place in order[::-1][:_SHOWN]],
    }


def _thumbnail(pixels: Array) -> str:
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:  # deep pixels often fill a small part of their range
        pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((128, 128))
    image.save(file, "PNG")
    return data_url("image/png", file.getvalue())
