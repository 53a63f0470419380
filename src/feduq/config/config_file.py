"""Reading and writing settings in TOML files, and finding the recorded ones that a change rules out."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from feduq.config.settings import FIELDS, PLAIN_TRAINING
from feduq.errors import FeduqError, nearest

SOURCE_KEYS = ("train", "test", "ood")
KEYS = (*FIELDS, *SOURCE_KEYS, "federation", "start_from", "loss", "resume")


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, and turn any failure into an error that names the file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FeduqError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise FeduqError(f"{path} is not valid TOML in UTF-8: {error}") from error


def read_config(path: Path) -> dict[str, Any]:
    """Read a config file and check its keys. The values of `train`, `test` and `ood` always come as lists."""
    config = read_toml(path)
    for key, value in config.items():
        if isinstance(value, dict):
            raise FeduqError(f"{path}: settings are flat. Remove the [{key}] heading.")
        if key not in KEYS:
            raise FeduqError(f'{path}: there is no setting "{key}". {nearest(key, KEYS)}')
    for key in config.keys() & SOURCE_KEYS:
        config[key] = config[key] if isinstance(config[key], list) else [config[key]]
        if not all(isinstance(source, str) for source in config[key]):
            raise FeduqError(f"{path}: {key} must be a path in quotes, or a list of them.")
    if not isinstance(config.get("federation", ""), str):
        raise FeduqError(f"{path}: federation must be a path in quotes.")
    return config


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    """Write the config into the folder as config.toml."""
    (folder / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")


MUON_STEPS = 16  # the most in a round for which feduq chooses muon
ADAMW: dict[str, Any] = {"optimizer": "adamw", "keep_momentum": True}  # as feduq chooses it

_AGAINST_BOTH = {"model", "optimizer", "epsilon"}
_AGAINST_MUON = {*_AGAINST_BOTH, "server_optimizer", "aggregator", "local_epochs", "sync_threshold", "clip"}
_AGAINST_ADAMW = {*_AGAINST_BOTH, "numbers", "schema", "partition"}


def unfit_folds(recorded: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the recorded settings that belong to `cross-ensemble`, if the changes call for one split."""
    splits = changes.keys() & {"epsilon", "calibration_share", "method", "methods"}
    return ("method", "members", "calibration_share") if splits and recorded.get("method") == "cross-ensemble" else ()


def unfit_optimizers(recorded: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the recorded settings that are feduq's choice of optimiser, if the changes would rule that out."""
    if recorded.get("server_optimizer") == "muon" and (
        _AGAINST_MUON & changes.keys() or int(changes.get("local_steps", 0)) > MUON_STEPS
    ):
        return "server_optimizer", "server_lr", "lr", "swag_lr"
    chosen = recorded.get("numbers") == "bins" or "window" in recorded
    if chosen and ADAMW.items() <= recorded.items() and _AGAINST_ADAMW & changes.keys():
        return *PLAIN_TRAINING, "server_lr", "lr", "swag_lr", "rounds", "local_steps", "batch_size"
    return ()
