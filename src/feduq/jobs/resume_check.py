"""Checking that a job has the settings and the data of the checkpoint that it goes on from."""

from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feduq.checkpoints.folder import Checkpoints
from feduq.checkpoints.runs import stored_runs
from feduq.config.settings import DECISIONS, OWN, Settings, as_config
from feduq.data.checksums import rows_checksum
from feduq.errors import JobError, listing, warn
from feduq.inference.trained_model import TrainedModel
from feduq.methods.registry import METHODS
from feduq.models.weight_layout import State
from feduq.planning.arguments import Arguments
from feduq.planning.datasets import Datasets
from feduq.progress import log

_SHARE, _SCALE = "calibration share", "target scale"  # their keys among a checkpoint's choices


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
    if arguments.settings.schema:
        digests["schema"] = sha256(repr(arguments.schema).encode()).hexdigest()
    # Defaults are left out, so that a setting which a later release adds is no change. A job may change how it runs.
    # Methods do not depend on each other, unless they spend privacy.
    ignored = ["device", "min_workers", "round_timeout", "show_images"]
    ignored += [] if arguments.settings.epsilon else ["methods"]
    defaults = as_config(Settings())
    settings = as_config(arguments.settings) | {"model": arguments.settings.model.rpartition("/")[2]}
    settings = {name: value for name, value in settings.items() if name not in ignored and defaults.get(name) != value}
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


def check_choices(checkpoints: Checkpoints, settings: Settings, prefix: str) -> None:
    """Refuse a job whose changed settings lead to other held-out rows, or another scale, than training had.

    `settings` holds those choices, and `prefix` tells a variant's from the job's.
    """
    share, scale = settings.calibration_share or 0.0, settings.target_scale
    cannot, changes = f"Cannot resume from {checkpoints.folder}", listing(checkpoints.changed, 4)
    if scale and (trained := checkpoints.chosen.setdefault(prefix + _SCALE, scale)) != scale:
        raise JobError(
            f"{cannot}: it trained on the {trained} scale of the target, and these methods take the {scale} scale. "
            "Undo that, or remove the folder."
        )
    before = float(checkpoints.chosen.setdefault(prefix + _SHARE, repr(float(share))))
    if changes and before != share:
        raise JobError(
            f"{cannot}: {changes}, which holds out {share:g} of the rows, and training held out {before:g}. "
            "Undo that, or remove the folder."
        )
    if changes:
        log.info(f"{changes}. The training so far did not depend on that, and is kept.")


def _unused_in_training(
    arguments: Arguments, folder: Path, before: Mapping[str, Any], chosen: Mapping[str, str]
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
    if _SHARE in chosen or settings.calibration_share is not None:  # these reach training only through that share
        unused |= set(DECISIONS)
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
