"""Going on from a finished model: opening `start_from`, and the settings and weights that it brings along."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load

from feduq.checkpoints.migrations import Rules
from feduq.config.config_file import unfit_optimizers
from feduq.config.settings import DECISIONS, FIELDS, OWN, READING, SHAPING, parse_settings
from feduq.data.tables.column_names import key
from feduq.encoders.table import TableEncoder
from feduq.errors import FeduqError, listing, warn
from feduq.federation.protocol import Workers
from feduq.inference.model_files import load_model
from feduq.inference.predictor import Predictor, unwrap
from feduq.inference.trained_model import TrainedModel
from feduq.models.factories import Factory
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.preprocessing.distributions import pooled_distributions
from feduq.progress import log
from feduq.schema.schema import Schema
from feduq.statistics.moments import InputHistograms, InputMoments, pooled_moments

# The settings that a model which is trained further brings along, unless the user says otherwise.
_INHERITED = (
    *READING,
    *SHAPING,
    "backbone",
    "lora",
    "seed",
    "group",
    "batch_size",
    "momentum",
    "weight_decay",
    "class_weight",
    "augment",
    "weighting",
    "head",
    *DECISIONS,
)
ARCHITECTURE = ("hidden", "width", "dropout", "norm")
_WIDER = 3  # times a start's spread, beyond which a number is scaled anew


def open_start(
    start_from: Any, factory: Factory | None, device: str, backbone: str | None
) -> TrainedModel | Mapping[str, Any] | None:
    """Return the model or the state_dict that `start_from` names, or None if there is none."""
    if isinstance(start_from, Predictor):
        return unwrap(start_from)
    if start_from is None or isinstance(start_from, Mapping):
        return start_from
    if not isinstance(start_from, str | PathLike):
        raise FeduqError("start_from takes a saved model, a predictor, a state_dict or a safetensors file.")
    path = Path(start_from)
    if not path.is_file():
        return load_model(path, factory, device, {}, predicts=False, backbone=backbone)
    if path.name == "weights.safetensors" and path.with_name("model.json").exists():
        raise FeduqError(f"{path} is part of a saved model. Pass its folder.")
    try:
        return load(path.read_bytes())
    except (SafetensorError, OSError) as error:
        raise FeduqError(
            f"{path} is not a whole safetensors file, and feduq never loads pickles such as .pt files. "
            "Write the state_dict with safetensors.torch.save_file."
        ) from error


def inherit_settings(
    given: dict[str, Any], start: TrainedModel, own: bool, several: bool, rules: Rules
) -> dict[str, Any]:
    """Return the keywords, completed by the start's settings. What would not fit its weights is refused.

    `own` says that the network is the user's, and `several` that the data is one set for each worker.
    """
    before = start.record.config
    split = () if several or "worker_column" in given else ("workers", "partition", "worker_column")
    inherited = [*_INHERITED, *split]
    asked, kinds = parse_settings(given), {key(feature.name): feature.kind for feature in start.schema.features}
    changed = [*asked.ignore, *(name for name in asked.categorical if kinds.get(key(name)) != "category")]
    if used := [name for name in changed if key(name) in kinds]:
        raise FeduqError(f'The model to start from uses "{used[0]}" as it is. To change that, train a new one.')
    if learnt := set(asked.ood_classes) & set(map(str, start.schema.classes)):
        raise FeduqError(f"ood_classes names {min(learnt)}, which the model to start from has learnt.")
    for name in ("text", "window", "horizon", "lora"):
        if getattr(asked, name) not in (None, before.get(name)):
            raise FeduqError(f"{name} is {given[name]}, but the model to start from has {before.get(name, 'none')}.")
    if given.get("optimizer", before["optimizer"]) == before["optimizer"] != OWN:
        inherited += ["optimizer", "lr", *(["keep_momentum"] if rules.inherits_momentum else [])]
    if before.get("server_optimizer") == "muon":  # the rate is made for it, and it for short rounds
        inherited += ["server_optimizer", "server_lr", *([] if "local_epochs" in given else ["local_steps"])]
    changes = {
        name: value
        for name, value in given.items()
        if name in FIELDS and str(value) not in ("auto", str(before.get(name)))
    }
    inherited = [name for name in inherited if name not in unfit_optimizers(before, changes)]
    if not own:
        inherited += ("hidden", "width", "dropout")
        before = before | {"norm": "group" if start.record.setup.model.rowwise else "batch"}
        old = parse_settings({k: before.get(k) for k in ("model", *ARCHITECTURE)})
        for name in ("model", "hidden", "width", "norm"):
            if getattr(asked, name) not in (None, "auto", getattr(old, name)):
                raise FeduqError(f"{name} is {given[name]}, but the model to start from has {before.get(name)}.")
    if ("epsilon" in given) != ("epsilon" in before):  # these are chosen otherwise with noise
        inherited = [name for name in inherited if name not in ("batch_size", "lr", "keep_momentum", "class_weight")]
    if "epsilon" in given or given.get("calibration_share") == 0:  # the promises may be such as it cannot keep
        inherited = [name for name in inherited if name not in DECISIONS]
    inherited += [] if "epsilon" in given else ["time"]
    result = {name: before[name] for name in inherited if name in before} | given
    if asked.missing and rules.adds_missing:
        result["missing"] = start.reading({"missing": asked.missing}).missing
    if given["model"] == "auto":
        result["model"] = before["model"]
    if given.get("rounds") == 0 and len(start.posterior.members) > 1:
        result.setdefault("members", len(start.posterior.members))
    return result


def with_wider_scales(schema: Schema, workers: Workers, min_rows: int) -> Schema:
    """Return a start's schema with a new spread for each number that the workers' rows move far more than its own did.

    Inputs of many standard deviations would make training diverge. Wild values do not count.
    """
    numbers = [own for own in schema.features if own.kind == "number" and own.limit > _WIDER]
    if not numbers:
        return schema
    plain = TableEncoder.with_features([own.plain for own in numbers])
    _, mean, std = pooled_moments(workers, InputMoments(plain))
    centres, most = np.array([own.mean for own in numbers]), np.array([_WIDER * own.std for own in numbers])
    if (np.hypot(std, mean - centres) <= most).all():
        return schema
    found = pooled_distributions(lambda edges: workers.total(InputHistograms(edges, plain)), mean, std, min_rows)
    wider = {}
    for own, values, plain_spread in zip(numbers, found, np.hypot(std, mean - centres), strict=True):
        middle, spread = values.without_wild.moments() if values.rows else (own.mean, 0.0)
        if (spread := min(plain_spread, np.hypot(spread, middle - own.mean))) > _WIDER * own.std:
            wider[own.name] = replace(own, std=float(spread))
    if wider:
        log.info(f"Scaled anew, since they lie far wider than in the model to start from: {listing(wider)}.")
    return replace(schema, encoder=schema.encoder.with_revised([*wider.values()]))


def start_weights(start: TrainedModel | Mapping[str, Any] | None, network: Network) -> State | None:
    """Return the members to begin from, [M], or None for fresh weights."""
    if start is None:
        return None
    if not isinstance(start, TrainedModel):
        return network.adopt(start, "start_from")[None]
    if "link" in start.record.remarks.get("definition", {}) and not network.own_link:
        warn(f'The model to start from was trained with the link of "{start.record.method}", which is not used here.')
    if len(start.posterior.members) > 1 and not start.posterior.cross:
        log.info("The model to start from is an ensemble. A method with one member takes its first.")
    if start.network.layout.entries == network.layout.entries:
        return network.shared(start.posterior.members)
    # The same network with other layers frozen has another layout.
    return State.stack([network.adopt(weights, "start_from") for weights in Predictor(start).state_dicts()])
