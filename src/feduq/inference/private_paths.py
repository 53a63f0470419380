"""Keeping the paths of the machine that trained out of model.json, and finding them again in config.toml."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from feduq.config.config_file import SOURCE_KEYS, read_config
from feduq.errors import FeduqError
from feduq.inference.trained_model import Record

_PATHS = (*SOURCE_KEYS, "federation", "schema", "start_from")  # the settings that are nothing but paths


def without_paths(record: Record) -> Record:
    """Return the record as it is passed to others. Of a model's file and a backbone's folder, only the names stay."""
    config = {name: value for name, value in record.config.items() if name not in _PATHS}
    omitted = {*record.omitted_paths, *(record.config.keys() - config.keys())}
    if "model" in config:
        config["model"] = _without_folder(config["model"])
    if backbone := record.setup.schema.encoder.pretrained:
        if _is_folder(backbone.name):
            record, omitted = _with_backbone(record, PureWindowsPath(backbone.name).name), omitted | {"backbone"}
        if "backbone" in config:  # it may name a folder that holds a copy of one from the hub
            config["backbone"] = PureWindowsPath(backbone.name).name if "backbone" in omitted else backbone.name
    setup = replace(record.setup, model=replace(record.setup.model, name=_without_folder(record.setup.model.name)))
    return replace(record, setup=setup, config=config, omitted_paths=tuple(sorted(omitted)))


def with_paths(record: Record, folder: Path) -> Record:
    """Return the record with the paths that `without_paths` took out, as far as the folder's config.toml has them."""
    try:
        full = read_config(folder / "config.toml") if (folder / "config.toml").is_file() else {}
    except FeduqError:  # the model does not depend on it
        full = {}
    found = {name: full[name] for name in record.omitted_paths if name in _PATHS and name in full}
    if isinstance(model := full.get("model"), str) and _without_folder(model) == record.config.get("model"):
        found["model"] = model
    if "backbone" in record.omitted_paths and (backbone := record.setup.schema.encoder.pretrained):
        place = str(full.get("backbone", backbone.name))
        place = place if _is_folder(place) else f"./{place}"  # a bare name would be looked up on the hub
        record = _with_backbone(record, place)
        found |= {"backbone": place} if "backbone" in record.config else {}
    return replace(record, config={name: found[name] for name in _PATHS if name in found} | record.config | found)


def _is_folder(backbone: str) -> bool:
    """Return whether a schema's backbone is a folder, on any system, and not a name on the hub."""
    return backbone.startswith((".", "/")) or PureWindowsPath(backbone).is_absolute()


def _without_folder(model: str) -> str:
    """Return file.py:factory without the file's folder, and any other model's name as it is."""
    place, _, factory = model.rpartition(":")
    return f"{PureWindowsPath(place).name}:{factory}" if place.endswith(".py") else model


def _with_backbone(record: Record, name: str) -> Record:
    """Return the record with another name or place for the same backbone."""
    schema = record.setup.schema
    encoder: Any = schema.encoder
    encoder = replace(encoder, backbone=replace(encoder.backbone, name=name))
    return replace(record, setup=replace(record.setup, schema=replace(schema, encoder=encoder)))
