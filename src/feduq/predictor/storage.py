"""A saved model: a folder with model.json and weights.safetensors. Nothing in it is ever run."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from feduq.config.files import write_config
from feduq.data.schema import Schema
from feduq.errors import FeduqError, cause, listing
from feduq.federation.protocol import Setup
from feduq.federation.traffic import Cost
from feduq.models.builtin import ModelSpec
from feduq.models.layout import Layout, State
from feduq.models.posterior import Posterior

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """How a model came about."""

    method: str
    setup: Setup
    config: dict[str, Any]
    workers: dict[str, int]  # who took part, with how many rows
    cost: Cost


@dataclass(frozen=True)
class Saved:
    path: Path
    record: Record
    dropout_samples: int
    seed: int
    tensors: dict[str, Tensor]

    def posterior(self, layout: Layout) -> Posterior:
        members = self._state("members", layout)
        if members is None:
            raise FeduqError(f"{self.path} holds no weights.")
        return Posterior(members, self._state("draws", layout), self.dropout_samples, self.seed)

    def _state(self, part: str, layout: Layout) -> State | None:
        prefix = f"{part}/"
        found = {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}
        if not found:
            return None
        saved = {name: tuple(tensor.shape[1:]) for name, tensor in found.items()}
        wanted = {name: entry.shape for name, entry in layout.entries.items()}
        if differing := [name for name in saved | wanted if saved.get(name) != wanted.get(name)]:
            raise FeduqError(
                f"The weights in {self.path} do not fit this model: {listing(differing, 4)} differ in name "
                "or shape. Pass the model that it was trained with."
            )
        return layout.pack(found, (len(next(iter(found.values()))),))


def write(folder: Path, record: Record, posterior: Posterior, layout: Layout) -> None:
    tensors = {
        f"{part}/{name}": view.cpu().contiguous().clone()
        for part, state in (("members", posterior.members), ("draws", posterior.draws))
        if state is not None
        for name, view in layout.views(state).items()
    }
    weights = folder / "weights.safetensors"
    save_file(tensors, weights)
    description = {
        "format": FORMAT,
        "method": record.method,
        "model": asdict(record.setup.model),
        "schema": record.setup.schema.to_json(),
        "posterior": {"dropout_samples": posterior.dropout_samples, "seed": posterior.seed},
        "workers": record.workers,
        "cost": asdict(record.cost),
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
        setup = Setup(Schema.from_json(description["schema"]), model)
        cost = Cost(**description["cost"])
        record = Record(description["method"], setup, description["config"], description["workers"], cost)
        return Saved(path, record, tensors=load_file(path / "weights.safetensors"), **description["posterior"])
    except FeduqError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FeduqError(f"The saved model {path} is damaged ({cause(error)}).") from error


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
