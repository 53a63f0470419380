"""A saved model: a folder with model.json and weights.safetensors. Nothing in it is ever run."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.statuses import Calibration
from feduq.config.config_file import write_config
from feduq.errors import FeduqError, cause, listing
from feduq.experiment.calibrate import Calibrated
from feduq.federation.protocol import Holdout, Setup
from feduq.federation.traffic import Cost
from feduq.models.architectures import ModelSpec
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import Layout
from feduq.schema.schema import Schema

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """How a model came about."""

    method: str
    setup: Setup
    config: dict[str, Any]
    workers: dict[str, int]  # who took part, with how many rows
    fingerprint: int  # of their targets, by which the held-out split is known to apply again
    cost: Cost
    remarks: dict[str, Any] = field(default_factory=dict)  # on the training, under their keys in results.json


@dataclass(frozen=True)
class Saved:
    path: Path
    record: Record
    calibrated: Calibrated
    dropout_samples: int
    seed: int
    tensors: dict[str, Tensor]

    def posterior(self, layout: Layout) -> Posterior:
        members, draws = _part(self.tensors, "members"), _part(self.tensors, "draws")
        saved = {name: tuple(tensor.shape[1:]) for name, tensor in members.items()}
        wanted = {name: entry.shape for name, entry in layout.entries.items()}
        if differing := [name for name in saved | wanted if saved.get(name) != wanted.get(name)]:
            raise FeduqError(
                f"The weights in {self.path} do not fit this model: {listing(differing, 4)} differ in name "
                "or shape. Pass the model that it was trained with."
            )
        drawn = layout.pack(members | draws, (_count(draws),)) if draws else None
        return Posterior(layout.pack(members, (_count(members),)), drawn, self.dropout_samples, self.seed)


def write(folder: Path, record: Record, posterior: Posterior, calibrated: Calibrated, layout: Layout) -> None:
    members = layout.views(posterior.members)
    draws = {} if posterior.draws is None else layout.views(posterior.draws)
    # What all draws share with the member is stored once.
    draws = {name: view for name, view in draws.items() if (view != members[name]).any()} or draws
    calibration = vars(calibrated.calibration) if calibrated.calibration else {}
    distance = vars(calibrated.distance) if calibrated.distance else {}
    parts = {"members": members, "draws": draws, "distance": distance, "calibration": calibration}
    tensors = {f"{part}/{k}": v.cpu().contiguous().clone() for part, named in parts.items() for k, v in named.items()}
    weights = folder / "weights.safetensors"
    save_file(tensors, weights)
    description = {
        "format": FORMAT,
        "method": record.method,
        "model": asdict(record.setup.model),
        "schema": record.setup.schema.to_json(),
        "posterior": {"dropout_samples": posterior.dropout_samples, "seed": posterior.seed},
        "holdout": asdict(record.setup.holdout),
        "workers": record.workers,
        "fingerprint": str(record.fingerprint),
        "calibration_bytes": calibrated.bytes,
        "cost": asdict(record.cost),
        "remarks": record.remarks,
        "config": record.config,
        "weights_sha256": _digest(weights),
    }
    (folder / "model.json").write_text(json.dumps(description, indent=1, allow_nan=False), encoding="utf-8")
    weights.chmod((folder / "model.json").stat().st_mode)  # safetensors ignores the umask
    write_config(folder, record.config)


def read(path: Path) -> Saved:
    if not (path / "model.json").is_file():
        why = "it has no model.json" if path.is_dir() else "it is no folder" if path.exists() else "it does not exist"
        raise FeduqError(f"{path} is not a saved feduq model: {why}.")
    try:
        description = json.loads((path / "model.json").read_text(encoding="utf-8"))
        if description["format"] != FORMAT:
            raise FeduqError(
                f"{path} has format {description['format']}, and this feduq reads format {FORMAT}. Upgrade feduq."
            )
        if _digest(path / "weights.safetensors") != description["weights_sha256"]:
            raise FeduqError(f"{path / 'weights.safetensors'} is truncated, damaged or from another model.")
        model = ModelSpec(**description["model"] | {"hidden": tuple(description["model"]["hidden"])})
        setup = Setup(Schema.from_json(description["schema"]), model, Holdout(**description["holdout"]))
        who = description["workers"], int(description["fingerprint"])
        how = Cost(**description["cost"]), description.get("remarks", {})
        record = Record(description["method"], setup, description["config"], *who, *how)
        tensors = load_file(path / "weights.safetensors")
        calibration = Calibration(**_part(tensors, "calibration")) if setup.holdout.share else None
        distance = Distance(**part) if (part := _part(tensors, "distance")) else None
        calibrated = Calibrated(distance, calibration, description["calibration_bytes"])
        return Saved(path, record, calibrated, tensors=tensors, **description["posterior"])
    except FeduqError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FeduqError(f"The saved model {path} is damaged ({cause(error)}).") from error


def _part(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{part}/")}


def _count(tensors: dict[str, Tensor]) -> int:
    return len(next(iter(tensors.values())))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
