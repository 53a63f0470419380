"""Choosing the method that `auto` stands for: folds where one split would be too small, and otherwise `global`."""

from collections.abc import Callable
from dataclasses import replace

from feduq.config.settings import Settings
from feduq.inference.trained_model import TrainedModel
from feduq.methods import cross_ensemble
from feduq.models.network import Network
from feduq.planning.arguments import Arguments

_ENOUGH_ROWS = 20_000  # that are independent; from there on a split costs training little and sets steady thresholds
_FEWEST_ROWS = 20
# Past these, training several members takes minutes where one took seconds.
_MOST_WEIGHTS, _MOST_PRODUCTS, _MOST_PRODUCTS_OF_UNITS = 2_000_000, 4e9, 4e10


def choose_method(
    arguments: Arguments, settings: Settings, build: Callable[[], Network], rows: int, by_units: bool
) -> Settings:
    """Return the settings with a method in place of `auto`, and with the number of folds if the job names them.

    `by_units` says that whole groups, workers or stretches of time are held out, of which one split has few.
    """
    if settings.method == "auto":
        crosses = not arguments.compares and _suits_folds(arguments, settings, build, rows, by_units)
        settings = replace(settings, method=cross_ensemble.NAME if crosses else "global")
    if has_folds(arguments, settings):
        start = arguments.start.posterior if isinstance(arguments.start, TrainedModel) else None
        folds = len(start.members) if start and start.cross else cross_ensemble.FOLDS
        return replace(settings, members=settings.members or folds)
    return settings


def has_folds(arguments: Arguments, settings: Settings) -> bool:
    """Return whether any of the job's methods trains on folds."""
    return any(which_cross(arguments, settings))


def only_folds(arguments: Arguments, settings: Settings) -> bool:
    """Return whether all the job's methods train on folds, so that no row is lost to training."""
    return bool(crosses := which_cross(arguments, settings)) and all(crosses)


def which_cross(arguments: Arguments, settings: Settings) -> list[bool]:
    """Return, for each method that the job names, whether it trains on folds."""
    asked = settings.methods if arguments.compares else [settings.method]
    return [arguments.methods[name].cross for name in asked or ()]


def _suits_folds(
    arguments: Arguments, settings: Settings, build: Callable[[], Network], rows: int, by_units: bool
) -> bool:
    if settings.epsilon or settings.calibration_share is not None or settings.members == 1 or settings.lora:
        return False
    if arguments.start is not None:  # its weights have left out one split, or each one fold
        return isinstance(arguments.start, TrainedModel) and arguments.start.posterior.cross
    if rows < _FEWEST_ROWS or not (by_units or rows < _ENOUGH_ROWS):
        return False
    network, most = build(), _MOST_PRODUCTS_OF_UNITS if by_units else _MOST_PRODUCTS
    return network.layout.trainable <= _MOST_WEIGHTS and rows * network.work.products <= most
