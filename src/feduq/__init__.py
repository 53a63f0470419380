"""Uncertainty estimation in federated deep learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feduq.errors import FeduqError, FeduqWarning

__all__ = [
    "Comparison",
    "Description",
    "FeduqError",
    "FeduqWarning",
    "Method",
    "Participants",
    "Prediction",
    "Predictor",
    "RoundInfo",
    "TrainedMembers",
    "Validation",
    "calibrate",
    "compare",
    "describe",
    "evaluate",
    "fit",
    "load",
    "metrics",
    "monitor",
    "partition",
    "validate",
]

if TYPE_CHECKING:
    from feduq import metrics
    from feduq.api import (
        Comparison,
        Description,
        Method,
        Participants,
        Prediction,
        Predictor,
        RoundInfo,
        TrainedMembers,
        Validation,
        calibrate,
        compare,
        describe,
        evaluate,
        fit,
        load,
        monitor,
        partition,
        validate,
    )
else:

    def __getattr__(name: str) -> Any:
        # Importing torch takes seconds, which `feduq --help` must not pay.
        if name == "metrics":
            return import_module("feduq.metrics")
        if name in __all__:
            return getattr(import_module("feduq.api"), name)
        raise AttributeError(f"module 'feduq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
