"""Reading and writing settings in TOML files."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from feduq.config.settings import FIELDS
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
