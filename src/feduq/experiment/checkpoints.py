"""A folder from which a killed run goes on, to end as an unbroken one would.

checkpoint.json says what the run is. Beside it lies one safetensors file for each training run, with the
workers' kept state, and one for each method that a comparison has judged. Each file is replaced atomically.
"""

import copy
import json
import re
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from feduq.atomic_write import write_whole
from feduq.calibration.statuses import STATUSES
from feduq.errors import FeduqError, cause, listing, warn
from feduq.evaluation.evaluate import MethodResult
from feduq.federation.protocol import Noise
from feduq.federation.rounds import Run
from feduq.federation.traffic import Cost
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.privacy.budget import Ledger
from feduq.progress import log
from feduq.schema.schema import Schema
from feduq.tasks.prediction import Prediction

FORMAT = 1
_INTERVAL = 2.0  # seconds between checkpoints, at least
_PATIENCE = 50  # times as long as the last one took to write


class Checkpoints:
    def __init__(self, folder: Path, settings: Mapping[str, Any], digests: Mapping[str, str]) -> None:
        """Refuses a folder that belongs to other settings or data."""
        self.folder, self._manifest = folder, {"format": FORMAT, "settings": settings, "data": digests}
        self.chosen: dict[str, str] = {}  # what `auto` picked
        if not (folder / "checkpoint.json").exists():
            if folder.exists() and (not folder.is_dir() or any(not f.name.endswith(".part") for f in folder.iterdir())):
                raise FeduqError(f"{folder} exists and holds no checkpoint. Choose another place.")
            return
        try:
            old = json.loads((folder / "checkpoint.json").read_text(encoding="utf-8"))
            if old["format"] != FORMAT:
                raise FeduqError(f"{folder} has format {old['format']}, and this feduq reads {FORMAT}. Upgrade feduq.")
            before, data, self.chosen = old["settings"], old["data"], old["chosen"]
        except (OSError, UnicodeError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise FeduqError(f"The checkpoint {folder} is damaged ({cause(error)}). Remove it.") from error
        changes = [
            f"{name} was {before.get(name, 'the default')} and is now {settings.get(name, 'the default')}"
            for name in before | dict(settings)
            if before.get(name) != settings.get(name)
        ]
        changes += [f"{name} has changed" for name in data | dict(digests) if data.get(name) != digests.get(name)]
        if changes:
            raise FeduqError(f"Cannot resume from {folder}: {listing(changes, 4)}. Undo that, or remove the folder.")
        log.info(f"Resuming from {folder}.")

    def write(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, Any], vital: bool = False) -> None:
        own = {
            key: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()
        }
        try:
            if not (self.folder / "checkpoint.json").exists():
                write_whole(
                    self.folder / "checkpoint.json", json.dumps(self._manifest | {"chosen": self.chosen}).encode()
                )
            text = json.dumps(facts)
            write_whole(self.folder / f"{name}.safetensors", save(own, {"facts": text, "crc32": _checksum(own, text)}))
        except OSError as error:
            problem = f"Cannot write the checkpoint {self.folder}: {error.strerror}."
            if vital:
                raise FeduqError(f"{problem} A private run stops, so that no step goes uncharged.") from error
            warn(f"{problem} Training goes on without it.")

    def read(self, name: str, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                names, header = file.keys(), file.metadata()
                tensors = {key: file.get_tensor(key) for key in names}
            if header["crc32"] != _checksum(tensors, header["facts"]):
                raise ValueError("its checksum is wrong")
        except (SafetensorError, OSError, KeyError, ValueError) as error:
            raise FeduqError(f"{path} is damaged ({cause(error)}). Remove it to do that part again.") from error
        return {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}, json.loads(header["facts"])


def _checksum(tensors: Mapping[str, Tensor], facts: str) -> str:
    checksum = zlib.crc32(facts.encode())
    for _, tensor in sorted(tensors.items()):
        if tensor.numel():
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)


class Keeper(Protocol):
    """Workers whose kept state a checkpoint holds."""

    def kept(self, run: str) -> dict[str, Tensor]: ...

    def restore(self, run: str, tensors: Mapping[str, Tensor]) -> None: ...


class RunStore:
    """The checkpoints of one repeat."""

    def __init__(
        self, checkpoints: Checkpoints, seed: int, workers: Keeper, network: Network, every_round: bool
    ) -> None:
        self._checkpoints, self._seed, self._workers, self._device = checkpoints, seed, workers, network.device
        layers = re.sub("0x[0-9a-f]+", "", repr(network.module))  # without the addresses of functions
        self._model = sha256(f"{layers} {network.layout.trainable}".encode()).hexdigest()
        self._due, self._every_round = 0.0, every_round
        self._account = ""

    def of(self, account: str) -> "RunStore":
        """For the runs that are charged to one privacy budget."""
        store = copy.copy(self)
        store._account = f"{account}-".replace(" ", "-")
        return store

    def record_ledger(self, ledger: Ledger) -> None:
        facts = {"ledger": [[asdict(noise), steps] for noise, steps in ledger]}
        self._checkpoints.write(f"{self._seed}-{self._account}budget", {}, facts, vital=True)

    def recall_ledger(self) -> Ledger:
        found = self._checkpoints.read(f"{self._seed}-{self._account}budget", self._device)
        if found is None and any(self._checkpoints.folder.glob(f"{self._seed}-{self._account}run-*.safetensors")):
            raise FeduqError(f"Cannot resume from {self._checkpoints.folder}: the record of its budget is gone.")
        return [(Noise(**noise), Counter(steps)) for noise, steps in found[1]["ledger"]] if found else []

    def record(self, run: Run) -> None:
        began = time.monotonic()
        if began < self._due and not (run.finished or self._every_round):
            return
        tensors = {f"notes/{name}": tensor for name, tensor in run.notes.items()}
        for member, state in run.members.items():
            tensors |= {f"floats/{member}": state.floats, f"integers/{member}": state.integers}
        tensors |= {f"kept/{name}": tensor for name, tensor in self._workers.kept(run.name).items()}
        facts: dict[str, Any] = {"cost": asdict(run.cost), "losses": run.losses, "curve": list(run.curve.items())}
        facts |= {"members": list(run.members), "updated": sorted(run.updated), "finished": run.finished}
        facts |= {"model": self._model, "sizes": run.norms}
        self._checkpoints.write(f"{self._seed}-{self._account}run-{run.name}", tensors, facts)
        self._due = time.monotonic() + max(_INTERVAL, _PATIENCE * (time.monotonic() - began))

    def recall(self, name: str) -> Run | None:
        if (found := self._checkpoints.read(f"{self._seed}-{self._account}run-{name}", self._device)) is None:
            return None
        tensors, facts = found
        self._check_layers(facts)
        self._workers.restore(name, _part(tensors, "kept/"))
        members = {m: State(tensors[f"floats/{m}"], tensors[f"integers/{m}"]) for m in facts["members"]}
        progress = facts["losses"], dict(facts["curve"]), _part(tensors, "notes/"), set(facts["updated"])
        return Run(name, members, Cost(**facts["cost"]), *progress, facts["finished"], facts.get("sizes", {}))

    def record_result(self, method: str, result: MethodResult) -> None:
        tensors: dict[str, Tensor] = {}
        for number, prediction in enumerate([result.test, *result.ood.values()]):
            arrays = vars(prediction) | {f"scores/{name}": score for name, score in prediction.scores.items()}
            if prediction.status is not None:
                arrays["status"] = (prediction.status[:, None] == np.array(STATUSES)).argmax(1)
            kept = {k: v for k, v in arrays.items() if isinstance(v, np.ndarray) and k != "labels"}
            tensors |= {f"{number}/{name}": torch.from_numpy(array) for name, array in kept.items()}
        facts = {"run": result.run, "ood": list(result.ood), "scores": list(result.test.scores), "model": self._model}
        self._checkpoints.write(f"{self._seed}-trial-{method}", tensors, facts)

    def recall_result(self, method: str, schema: Schema) -> MethodResult | None:
        if (found := self._checkpoints.read(f"{self._seed}-trial-{method}", torch.device("cpu"))) is None:
            return None
        tensors, facts = found
        self._check_layers(facts)

        def prediction(number: int) -> Prediction:
            arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in _part(tensors, f"{number}/").items()}
            scores = {name: arrays.pop(f"scores/{name}") for name in facts["scores"]}
            if "status" in arrays:
                arrays["status"] = np.array(STATUSES)[arrays["status"]]
            if "probabilities" in arrays:
                arrays["labels"] = np.array(schema.classes)[arrays["probabilities"].argmax(1)]
            return Prediction(scores=scores, **arrays)

        return MethodResult(
            facts["run"], prediction(0), {name: prediction(n) for n, name in enumerate(facts["ood"], 1)}
        )

    def _check_layers(self, facts: Mapping[str, Any]) -> None:
        if facts["model"] != self._model:
            raise FeduqError(f"Cannot resume from {self._checkpoints.folder}: the model's layers have changed.")


def _part(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
