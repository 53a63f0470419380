"""The checkpoints of one repeat: its training runs, its privacy ledgers and its finished methods' results."""

import copy
import re
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.private_calibration import PrivateSums
from feduq.calibration.statuses import STATUSES
from feduq.checkpoints.folder import RESULT, Checkpoints
from feduq.errors import JobError
from feduq.evaluation.local_evaluation import MethodResult
from feduq.federation.protocol import Noise, Setup, Workers
from feduq.federation.rounds import Run
from feduq.federation.traffic import Cost
from feduq.methods.registry import METHODS
from feduq.models.network import Network
from feduq.models.weight_layout import State, checksum
from feduq.privacy.budget import Ledger
from feduq.tasks.prediction import Prediction, by_row

SHARED_BUDGET = "all methods"  # the name of the one budget that a job has at real sites
_INTERVAL = 2.0  # seconds between checkpoints, at least
_PATIENCE = 50  # times as long as the last one took to write


class RunCheckpoints:
    """Writes and reads the checkpoints of one repeat, each as a file in the checkpoint folder."""

    def __init__(
        self, checkpoints: Checkpoints, seed: int, workers: Workers, network: Network, setup: Setup, real: bool
    ) -> None:
        self._checkpoints, self._seed, self._workers, self._device = checkpoints, seed, workers, network.device
        layers = re.sub("0x[0-9a-f]+", "", repr(network.module))  # without the addresses of functions
        frozen = checksum(network.sample_state.frozen) if setup.model.frozen_base else b""  # which it does not store
        self._model = sha256(f"{layers} {network.layout.trainable}".encode() + frozen).hexdigest()
        # A real site keeps its state for a few rounds only, and a private round that is lost stays charged.
        self._due, self._every_round = 0.0, real or setup.private
        self._prefix, self._task = f"{seed}-", network.schema.task

    def of(self, account: str) -> "RunCheckpoints":
        """Return the checkpoints of runs that share nothing with the others: those of one budget, or of a variant."""
        store = copy.copy(self)
        store._prefix += f"{_file_name(account)}-"
        return store

    def check_model(self, prefix: str) -> None:
        """Refuse other layers than the folder's before anything is written. `prefix` names a variant's model."""
        chosen, key = self._checkpoints.chosen, f"{prefix}model {self._seed}"  # a repeat's split may give other inputs
        if not any(self._checkpoints.folder.glob(f"{self._seed}-*run-*.safetensors")):
            chosen[key] = self._model
        self._check_layers({"model": chosen.get(key, self._model)})

    def record_ledger(self, ledger: Ledger) -> None:
        """Write a budget's ledger. If that fails the job stops, so that no step goes uncharged."""
        facts = {"ledger": [[asdict(noise), steps] for noise, steps in ledger]}
        self._checkpoints.write(f"{self._prefix}budget", {}, facts, vital=True)

    def recall_ledger(self) -> Ledger:
        """Read a budget's ledger, which is empty at first. Runs whose ledger is gone are refused."""
        found = self._checkpoints.read(f"{self._prefix}budget", self._device)
        if found is None and any(self._checkpoints.folder.glob(f"{self._prefix}run-*.safetensors")):
            raise JobError(f"Cannot resume from {self._checkpoints.folder}: the record of its budget is gone.")
        return [(Noise(**noise), Counter(steps)) for noise, steps in found[1]["ledger"]] if found else []

    def record_releases(self, charged: dict[str, Noise]) -> None:
        """Write the noise of each method's release on the held-out rows. If that fails the job stops."""
        facts = {"charged": {method: asdict(noise) for method, noise in charged.items()}}
        self._checkpoints.write(f"{self._prefix}releases", {}, facts, vital=True)

    def recall_releases(self) -> dict[str, Noise]:
        """Read what `record_releases` wrote."""
        found = self._checkpoints.read(f"{self._prefix}releases", self._device)
        return {method: Noise(**noise) for method, noise in found[1]["charged"].items()} if found else {}

    def record_sums(self, method: str, sums: PrivateSums, traffic: int) -> None:
        """Write what a method's release gave, and its bytes."""
        tensors, facts = sums.parts, {"workers": sums.workers, "bytes": traffic}
        self._checkpoints.write(f"{self._prefix}release-{_file_name(method)}", tensors, facts)

    def recall_sums(self, method: str) -> tuple[PrivateSums, int] | None:
        """Read what `record_sums` wrote, or return None."""
        found = self._checkpoints.read(f"{self._prefix}release-{_file_name(method)}", torch.device("cpu"))
        return found and (PrivateSums(**found[0], workers=found[1]["workers"]), found[1]["bytes"])

    def record(self, run: Run) -> None:
        """Write a run and the workers' kept state, if the run has finished or a checkpoint is due."""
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
        self._checkpoints.write(f"{self._prefix}run-{_file_name(run.name)}", tensors, facts)
        self._due = time.monotonic() + max(_INTERVAL, _PATIENCE * (time.monotonic() - began))

    def recall(self, name: str) -> Run | None:
        """Read a run and give the workers their kept state back. Return None if it was never recorded."""
        if (found := self._checkpoints.read(f"{self._prefix}run-{_file_name(name)}", self._device)) is None:
            return None
        tensors, facts = found
        self._check_layers(facts)
        self._workers.restore(name, _part(tensors, "kept/"))
        members = {m: State(tensors[f"floats/{m}"], tensors[f"integers/{m}"]) for m in facts["members"]}
        run = Run(name, members, Cost(**facts["cost"]), facts["losses"], dict(facts["curve"]), _part(tensors, "notes/"))
        return replace(run, updated=set(facts["updated"]), finished=facts["finished"], norms=facts.get("sizes", {}))

    def record_result(self, method: str, result: MethodResult) -> None:
        """Write a finished method's figures and predictions."""
        tensors: dict[str, Tensor] = {}
        for number, prediction in enumerate([result.test, *result.ood.values()]):
            arrays = by_row(prediction) | {f"scores/{name}": score for name, score in prediction.scores.items()}
            if prediction.status is not None:
                arrays["status"] = (prediction.status[:, None] == np.array(STATUSES)).argmax(1)
            if prediction.labels is not None:
                arrays["labels"] = self._task.predicted_classes(prediction)
            kept = {k: v for k, v in arrays.items() if isinstance(v, np.ndarray)}
            tensors |= {f"{number}/{name}": torch.from_numpy(array) for name, array in kept.items()}
        facts = {"run": result.run, "ood": list(result.ood), "scores": list(result.test.scores), "model": self._model}
        self._checkpoints.write(f"{self._seed}{RESULT}{_file_name(method)}", tensors, facts)

    def recall_result(self, method: str) -> MethodResult | None:
        """Read a finished method's figures and predictions. Return None if they were never recorded."""
        if (found := self._checkpoints.read(f"{self._seed}{RESULT}{_file_name(method)}", torch.device("cpu"))) is None:
            return None
        tensors, facts = found
        self._check_layers(facts)

        def prediction(number: int) -> Prediction:
            arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in _part(tensors, f"{number}/").items()}
            scores = {name: arrays.pop(f"scores/{name}") for name in facts["scores"]}
            if "status" in arrays:
                arrays["status"] = np.array(STATUSES)[arrays["status"]]
            if "probabilities" in arrays:
                arrays["labels"] = np.array(self._task.classes)[arrays.get("labels", arrays["probabilities"].argmax(1))]
            return Prediction(scores=scores, **arrays, **self._task.axes)

        return MethodResult(
            facts["run"], prediction(0), {name: prediction(n) for n, name in enumerate(facts["ood"], 1)}
        )

    def _check_layers(self, facts: Mapping[str, Any]) -> None:
        """Refuse a checkpoint of a model with other layers or other frozen weights."""
        if facts["model"] != self._model:
            raise JobError(
                f"Cannot resume from {self._checkpoints.folder}: the model's frozen weights or layers have changed."
            )


def stored_runs(folder: Path) -> set[str]:
    """Return the names of the training runs in a checkpoint folder, finished or not, as its files have them.

    The run of a budget or of a variant begins with that one's name.
    """
    return {path.stem.partition("-")[2].removeprefix("run-") for path in folder.glob("*-run-*.safetensors")}


def _file_name(name: str) -> str:
    """Return a name as it stands in a file's name: a built-in one with hyphens for spaces, and a user's hashed.

    A user's name may hold any character.
    """
    return name.replace(" ", "-") if name in (*METHODS, SHARED_BUDGET) else sha256(name.encode()).hexdigest()[:16]


def _part(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names begin with the prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
