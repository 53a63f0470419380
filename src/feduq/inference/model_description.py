"""model.json: the record of a model's training and its calibration, with a checksum of its own content."""

import hashlib
import json
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter
from torch import Tensor

from feduq.atomic_write import write_whole
from feduq.calibration.detector import Detector
from feduq.calibration.statuses import Calibrated
from feduq.errors import FeduqError
from feduq.inference.exposed_rows import exposed_by
from feduq.inference.trained_model import Record
from feduq.schema.schema import Schema

# Format 1 holds the frozen weights once for each member, no calibration but a temperature and thresholds, and no
# checksum of model.json. The same code reads it. Before format 4, sums could stand for few rows.
FORMAT = 4
_CHECKSUM = "description_sha256"
Tensors = dict[str, Tensor]
# The fields of a `Distance`, by their names in the file.
_DISTANCE = {"whitening": "factor", "overall_whitening": "overall_factor"}
_DISTANCE |= {name: name for name in ("means", "overall_mean", "level_counts", "class_rows")}


def described(record: Record) -> dict[str, Any]:
    """Return the entries of model.json that hold the record."""
    setup = {"schema": record.setup.schema.to_json(), "model": asdict(record.setup.model)}
    setup |= {"holdout": asdict(record.setup.holdout)}
    rest = {name: value for name, value in vars(record).items() if name != "setup"}
    rest |= {"ancestors": list(map(asdict, record.ancestors)), "sketch": asdict(record.sketch)}
    rest["coefficients"] = record.coefficients and asdict(record.coefficients)
    return rest | setup | {"fingerprint": str(record.fingerprint), "cost": asdict(record.cost)}


def restored(description: dict[str, Any], thresholds: Tensors, distance: Tensors) -> tuple[Record, Calibrated]:
    """Rebuild the record and the calibration, from this format or an earlier one."""
    task = "classification" if description["schema"].get("classes") else "regression"  # format 1 names none
    setup = description | {"schema": Schema.from_json({"task": task} | description["schema"])}
    record = _adapter(Record).validate_python([description | {"setup": setup}])[0]
    calibrated = _calibrated(description, thresholds, distance)
    if description["format"] >= 4:
        return record, calibrated
    if window := record.config.get("window"):  # the stride that they took unasked, by which their lots were drawn
        record = replace(record, config={"stride": window // 2} | record.config)
    # Earlier formats lack the rows of the distance's classes, and the list of what may give rows away.
    counts = [count for count in record.class_counts if count] if record.setup.schema.classes else [1]
    if (fitted := calibrated.distance) and len(counts) == len(fitted.means):
        calibrated = replace(calibrated, detector=Detector((replace(fitted, class_rows=torch.tensor(counts)),)))
    return replace(record, exposed=exposed_by(record, calibrated.distance)), calibrated


def stored(calibrated: Calibrated) -> tuple[dict[str, Any], Tensors, Tensors]:
    """Return the entry for model.json, the tensors of the thresholds, and those of the distance."""
    entry: dict[str, Any] = {"scaling": asdict(calibrated.scaling), "decision": calibrated.decision}
    if calibration := calibrated.calibration:
        entry["score_scaling"], entry["flags_novel"] = asdict(calibration.scaling), calibration.flags_novel
        entry["subgroups"] = list(map(asdict, calibration.subgroups))
    thresholds = {k: v for k, v in vars(calibration).items() if isinstance(v, Tensor)} if calibration else {}
    tensors: dict[str, Tensor | None] = {}
    if detector := calibrated.detector:
        entry["detector"], tensors["scales"] = [len(detector.distances), len(detector.layers)], detector.scales
        for layer, distances in enumerate([detector.distances, *detector.layers]):
            for member, own in enumerate(distances):
                suffix = _suffix(member, layer)
                entry[f"distance{suffix}"] = {"blocks": own.blocks, "rows": own.rows} | asdict(own.projection)
                tensors |= {name + suffix: getattr(own, part) for name, part in _DISTANCE.items()}
    return entry, thresholds, {name: own for name, own in tensors.items() if own is not None}


def _suffix(member: int, layer: int) -> str:
    """Return what the names of a distance end in. Layer 0 is the last, and the inner ones follow."""
    return f" {member}" * bool(member) + f" layer {layer}" * bool(layer)


def _calibrated(description: dict[str, Any], thresholds: Tensors, distance: Tensors) -> Calibrated:
    """Rebuild what `stored` gave. Format 1 has no entry, and holds the temperature among the thresholds."""
    if (entry := description.get("calibration")) is None:
        scaling = {"temperature": float(thresholds.pop("temperature", 1.0))}
        entry = {"scaling": scaling, "score_scaling": scaling}
        thresholds = {name: tensor[None] if name == "thresholds" else tensor for name, tensor in thresholds.items()}

    def distance_of(suffix: str) -> dict[str, Any]:
        tensors = {part: distance[name + suffix] for name, part in _DISTANCE.items() if name + suffix in distance}
        return (sizes := entry.get(f"distance{suffix}", {})) | {"projection": sizes} | tensors

    members, layers = entry.get("detector", (1, 0))
    last, *inner = ([distance_of(_suffix(m, layer)) for m in range(members)] for layer in range(1 + layers))
    parts = {
        "detector": {"distances": last, "layers": inner, "scales": distance.get("scales")} if distance else None,
        "calibration": entry | {"scaling": entry["score_scaling"]} | thresholds if thresholds else None,
        "bytes": description["calibration_bytes"],
    }
    return _adapter(Calibrated).validate_python([entry | parts])[0]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Return the adapter for a list of that kind, since pydantic takes no config for a dataclass at the top."""
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))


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
