"""The finished models that a site receives, each in a folder under its `models`."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from itertools import count
from pathlib import Path
from typing import Any

import torch

from feduq.data.rows import Array, Rows
from feduq.deploy.site.data_access import own_reading
from feduq.deploy.site.policy import Policy
from feduq.deploy.wire import ModelPart
from feduq.errors import Refusal, cause
from feduq.inference.model_card.card import write_card
from feduq.inference.model_description import read_description, write_description
from feduq.inference.model_files import SHARED_FILES, Saved, know_worker, read_model
from feduq.inference.private_paths import without_paths
from feduq.progress import log

_LARGEST = 2**34  # bytes of a file


def receive(part: ModelPart, stage: Path) -> None:
    """Add a part to its file in the folder `stage`. A part that comes again replaces itself and what followed."""
    content, path = part.content, stage / part.file
    if part.file not in SHARED_FILES or content.dtype != torch.uint8 or content.ndim != 1:
        raise Refusal("That is no file of a model.")
    stage.mkdir(exist_ok=True)
    with path.open("ab") as file:
        if not 0 <= part.offset <= min(file.tell(), _LARGEST):
            raise Refusal("It lacks an earlier part of the model, or the model is too large.")
        file.truncate(part.offset)
        file.write(content.numpy().tobytes())


def keep(stage: Path, models: Path, policy: Policy, site: str, rows: Rows | None, lots: Array | None) -> None:
    """Check the received model, give it the site's way of reading files and a card, and move it into `models`.

    `site` and `rows` are the name and rows that trained it. `lots` are those of a secret split.
    """
    try:
        saved = _reading_as_the_site(read_model(stage), policy)
        write_card(stage, without_paths(saved.record), saved.calibrated, saved.weights_sha256)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:  # it comes from outside
        raise Refusal(str(error), "The model that it received does not open.") from error
    try:
        if rows is not None and saved.record.workers.get(site) == len(rows):
            know_worker(saved, site, rows, lots)
    except Exception as error:  # the reply must not depend on the rows
        log.info(f"The model's schema does not fit this site's rows ({cause(error)}).")
    models.mkdir(exist_ok=True)
    names = (models / f"{date.today()}-{number}" for number in count(1))
    stage.rename(folder := next(name for name in names if not name.exists()))
    log.info(f"The model is in {folder}.")


def _reading_as_the_site(saved: Saved, policy: Policy) -> Saved:
    """Put the worker's options for reading into the model, which would otherwise misread this site's files."""
    changes = own_reading(saved.record.config, policy.settings, policy.guarded)

    def changed(config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in {**config, **changes}.items() if value is not None}

    description = read_description(saved.path)
    write_description(saved.path, description | {"config": changed(description["config"])})
    return replace(saved, record=replace(saved.record, config=changed(saved.record.config)))
