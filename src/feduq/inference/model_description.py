"""model.json: the record of a model's training as JSON, with a checksum of its own content."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from feduq.atomic_write import write_whole
from feduq.data.holdout import Holdout
from feduq.errors import FeduqError
from feduq.federation.protocol import Setup
from feduq.federation.traffic import Cost
from feduq.inference.trained_model import Record
from feduq.models.architectures import ModelSpec
from feduq.schema.schema import Schema

# Format 1 holds the frozen weights once for each member. Formats 1 and 2 have no calibration but a temperature and
# thresholds, and no checksum of model.json. The same code reads them. Before format 4, sums could stand for few rows.
FORMAT = 4
_CHECKSUM = "description_sha256"
_OPTIONAL: tuple[str, ...] = ("worker_fingerprints", "class_counts", "remarks", "held_out", "data_warnings")
_OPTIONAL += ("promise_warnings", "site_columns", "target_name", "sealed_split", "exposed")


def described(record: Record) -> dict[str, Any]:
    """Return the entries of model.json that hold the record."""
    return {
        "method": record.method,
        "model": asdict(record.setup.model),
        "schema": record.setup.schema.to_json(),
        "holdout": asdict(record.setup.holdout),
        "workers": record.workers,
        "fingerprint": str(record.fingerprint),
        "cost": asdict(record.cost),
        **{name: getattr(record, name) for name in _OPTIONAL},
        "config": record.config,
        "omitted_paths": record.omitted_paths,
    }


def record_of(description: dict[str, Any]) -> Record:
    """Rebuild the record from what `described` gave, in this format or an earlier one."""
    model = ModelSpec(**description["model"] | {"hidden": tuple(description["model"]["hidden"])})
    return Record(
        description["method"],
        Setup(Schema.from_json(description["schema"]), model, Holdout(**description["holdout"])),
        description["config"],
        description["workers"],
        int(description["fingerprint"]),
        Cost(**description["cost"]),
        omitted_paths=tuple(description.get("omitted_paths", ())),
        **{name: description[name] for name in _OPTIONAL if name in description},
    )


def write_description(folder: Path, description: dict[str, Any]) -> None:
    """Write the folder's model.json, with the checksum of its content."""
    content = json.loads(json.dumps(description, allow_nan=False))  # as it will be read, with text for every key
    write_whole(folder / "model.json", json.dumps(content | {_CHECKSUM: _checksum(content)}, indent=1).encode())


def read_description(folder: Path) -> dict[str, Any]:
    """Read the folder's model.json, and refuse one that is of a newer format or has changed since it was written."""
    description = json.loads((folder / "model.json").read_text(encoding="utf-8"))
    if (number := description["format"]) not in range(1, FORMAT + 1):
        raise FeduqError(f"{folder} has format {number}, and this feduq reads up to {FORMAT}. Upgrade feduq.")
    checksum = description.pop(_CHECKSUM, None)
    if (number >= 3 or checksum is not None) and checksum != _checksum(description):
        raise FeduqError(
            f"{folder / 'model.json'} is damaged or was edited: it does not match its checksum. Copy the model again. "
            "To change its thresholds, run feduq calibrate."
        )
    return dict(description)


def _checksum(content: dict[str, Any]) -> str:
    """Return the SHA-256 of the values, so that other line endings or indentation do not count as damage."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
