"""Checking that a job has the settings and the data of the checkpoint that it goes on from."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feduq.checkpoints.folder import Checkpoints
from feduq.checkpoints.migrations import schema_text
from feduq.checkpoints.runs import stored_runs
from feduq.config.settings import DECISIONS, OWN
from feduq.data.checksums import rows_checksum
from feduq.errors import listing, warn
from feduq.inference.trained_model import TrainedModel
from feduq.methods.registry import METHODS
from feduq.models.weight_layout import State
from feduq.planning.arguments import Arguments
from feduq.planning.datasets import Datasets
from feduq.planning.plan import asked_for


def open_checkpoints(arguments: Arguments, datasets: Datasets, command: str) -> Checkpoints | None:
    """Open the job's checkpoint folder, or return None if it keeps none. A folder of another job is refused."""
    if arguments.checkpoints is None:
        return None
    parts = {"training": datasets.train, "test": datasets.tests, "unfamiliar": datasets.ood}
    digests = {
        f"the {use} set {'' if datasets.split and use == 'training' else name}".strip(): rows_checksum(rows)
        for use, sets in parts.items()
        for name, rows in sets.items()
    }
    if len(datasets.tests) > 1:  # a method's result holds their predictions end to end
        digests["the order of the test sets"] = repr(list(datasets.tests))
    if (start := arguments.start) is not None:
        tensors = [_all_floats(start.posterior.members)] if isinstance(start, TrainedModel) else start.values()
        content = (tensor.detach().cpu().double().numpy().tobytes() for tensor in tensors if hasattr(tensor, "numpy"))
        digests["start_from"] = sha256(b"".join(content)).hexdigest()
    if arguments.settings.schema and (schema := arguments.schema):
        # Empty values are left out, so that a field which a later release adds is no change.
        values = asdict(schema, dict_factory=lambda items: {k: v for k, v in items if v and not isinstance(v, Path)})
        text = json.dumps(values, sort_keys=True) if arguments.rules.json_digest else schema_text(schema)
        digests["schema"] = sha256(text.encode()).hexdigest()
    # A job may change how it runs. Methods do not depend on each other, unless they spend privacy.
    ignored = ["device", "min_workers", "round_timeout", "show_images"]
    ignored += [] if arguments.settings.epsilon else ["methods"]
    asked = replace(arguments.settings, model=arguments.settings.model.rpartition("/")[2])
    settings = {name: value for name, value in asked_for(asked, arguments.rules).items() if name not in ignored}
    settings = {"the command": command} | settings
    settings |= {"federation": "given"} if arguments.federation else {}
    if arguments.settings.epsilon:
        settings |= {f"the method {name}": own.definition for name, own in arguments.methods.items() if own.definition}
    resumed = (arguments.checkpoints / "checkpoint.json").exists()
    checkpoints = Checkpoints(
        arguments.checkpoints,
        settings | arguments.own | {f"the score {name}": "given" for name in arguments.scores},
        digests,
        partial(_unused_in_training, arguments, arguments.checkpoints),
    )
    if resumed:
        _warn_of_own_code(arguments)
    return checkpoints


def _unused_in_training(
    arguments: Arguments, folder: Path, before: Mapping[str, Any], plans: Mapping[str, Any]
) -> set[str]:
    """Return the settings on which none of the checkpoint's training runs depends.

    A private job has none, since its noise was chosen for all that it planned. Nor has a job that has or had a method
    of the user's, which may read any of them.
    """
    settings, runs = arguments.settings, stored_runs(folder)
    if settings.epsilon or runs - METHODS.keys() or any(method.definition for method in arguments.methods.values()):
        return set()
    unused = {"samples", "fgsm", "repeats"}
    if "one-round" not in (before.get("method"), settings.method):  # for which another model and scale are chosen
        unused.add("method")
    if runs <= {"global", "swag", "swag-rounds"}:
        unused.add("members")
    if "swag-rounds" not in runs:
        unused.add("swag_rounds")
    if not runs & {"swag", "swag-rounds"}:  # the default swag_lr of both follows from swag_steps
        unused |= {"swag_lr", "swag_steps"}
    if settings.calibration_share is not None or any("calibration_share" in own["settings"] for own in plans.values()):
        unused |= set(DECISIONS)  # they reach training only through that share, which `check_choices` compares
    return unused


def _warn_of_own_code(arguments: Arguments) -> None:
    """Warn that the checkpoint cannot be checked against the user's functions, if the job trains with any."""
    job = arguments.own | {"aggregator": arguments.settings.aggregator}
    definitions = [job, *(method.definition for method in arguments.methods.values())]
    if functions := {part for parts in definitions for part, value in parts.items() if value == OWN}:
        warn(
            f"A checkpoint cannot tell whether your {listing(sorted(functions))} changed. "
            f"If so, remove {arguments.checkpoints}, since what it holds was made by the old code."
        )


def _all_floats(members: State) -> Tensor:
    """Return each member's floats followed by its frozen weights, [M, P + F]."""
    return torch.cat([members.floats, members.frozen.expand(len(members), -1)], 1)
