"""The settings as command-line flags, and their merging with a config file."""

from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

from cyclopts import Group, Parameter, Token

from feduq.config.config_file import read_config, unfit_folds, unfit_optimizers
from feduq.config.parsers import augmentation, subgroups, words
from feduq.config.settings import FIELDS, GROUPS

_PANELS = {title: Group(title, sort_key=place) for place, title in enumerate(GROUPS)}
# A flag that changes a setting also undoes what a config says about those that follow from it.
_DEPENDENT = {
    "local_epochs": ("local_steps",),
    "local_steps": ("local_epochs",),
    "model": ("hidden", "width", "dropout", "norm", "numbers", "target_scale", "engine", "precision"),
    "optimizer": ("lr", "swag_lr"),
    "lr": ("swag_lr",),
    "server_optimizer": ("server_lr",),
    "epsilon": ("engine", "precision", "calibration_share", "norm", "numbers", "target_scale"),
    "schema": ("numbers", "target_scale"),
    "partition": ("norm",),
    "clip": ("engine", "precision", "norm"),
    "target": ("task", "target_scale"),
    "task": ("target_scale",),
    "train": ("workers", "partition"),
    "worker_column": ("workers", "partition"),
    "federation": ("train", "workers", "partition", "worker_column"),
}
_LISTS = {name for name, setting in FIELDS.items() if setting.metadata["parse"] in (words, augmentation, subgroups)}


def basic(help: str, **options: Any) -> Parameter:
    """Make a command-line parameter that the help shows under "Basics"."""
    return Parameter(help=help, group=_PANELS["Basics"], negative=(), show_default=False, **options)


def help_text(name: str) -> str:
    """Return a setting's help, followed by its default unless that is unset, empty or false."""
    setting = FIELDS[name]
    quiet = setting.default is None or setting.default == () or setting.default is False
    return str(setting.metadata["help"]) + ("" if quiet else f" Default: {setting.default}.")


def flags(*without: str, only: Sequence[str] = tuple(FIELDS)) -> Any:
    """Make a dataclass with a flag for each setting in `only` that is not in `without`.

    All fields default to None, which tells that a flag was not given.
    """
    chosen = []
    for title, setting in ((title, setting) for title, group in GROUPS.items() for setting in fields(group)):
        if (name := setting.name) in only and name not in without:
            simple = [kind for kind in (setting.type, *get_args(setting.type)) if kind in (bool, int, float)]
            kind: Any = list[str] if name in _LISTS else simple[0] if simple else str
            group, negative = _PANELS[title], None if kind is bool else ()
            options: dict[str, Any] = {"converter": _whole} if kind is int else {}
            parameter = Parameter(help=help_text(name), group=group, negative=negative, show_default=False, **options)
            chosen.append((name, Annotated[kind | None, parameter], field(default=None)))
    made = make_dataclass("Flags", chosen, kw_only=True)
    made.__module__ = __name__  # cyclopts would take a class of the module `types` for a plain value
    return Annotated[made | None, Parameter(name="*")]


def _whole(_: type, tokens: Sequence[Token]) -> int:
    """Convert a flag's value to a whole number, and refuse a fraction, which cyclopts would round."""
    try:
        return int(tokens[0].value)
    except ValueError:
        raise ValueError("It must be a whole number.") from None


def merged(config: Path | None, given: Any, **others: Any) -> dict[str, Any]:
    """Return the config file's values, overridden by the flags that were given.

    A flag that changes a setting also drops the config's values for the settings that followed from it.
    """
    chosen = {name: value for name, value in ((vars(given) if given else {}) | others).items() if value is not None}
    for name in chosen.keys() & _LISTS:
        chosen[name] = [word for item in chosen[name] for word in words(item)]
    values = read_config(config) if config else {}
    train = chosen.get("train") or ()
    changed = [name for name, value in chosen.items() if values.get(name) != value]
    changes = {name: chosen[name] for name in changed}
    for name in (*unfit_optimizers(values, changes), *unfit_folds(values, changes)):
        values.pop(name, None)
    for flag in changed:
        # A config that names no model or optimiser leaves them to the flags.
        if (flag in values or flag not in ("model", "optimizer", "server_optimizer", "lr", "target")) and (
            flag != "train" or len(train) > 1
        ):
            for name in _DEPENDENT.get(flag, ()):
                values.pop(name, None)
    if "epsilon" in changed and "epsilon" in values:  # these followed from its noise
        values = {name: value for name, value in values.items() if name not in ("lr", "swag_lr")}
    if values.keys() & changed & {"train", "test", "ood"}:  # it allowed only its own images to be shown
        values.pop("show_images", None)
    if train:
        values = {name: value for name, value in values.items() if name not in ("federation", "sites")}
    if "workers" in chosen and 1 < chosen["workers"] < values.get("members", 0):
        del values["members"]
    return values | chosen
