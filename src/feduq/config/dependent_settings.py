"""Which recorded settings no longer fit once another is changed, as by a flag beside a config, or with `start_from`."""

from collections.abc import Mapping
from typing import Any

from feduq.config.settings import PLAIN_TRAINING

MUON_STEPS = 16  # the most in a round for which feduq chooses muon
ADAMW: dict[str, Any] = {"optimizer": "adamw", "keep_momentum": True}  # as feduq chooses it

_AGAINST_BOTH = {"model", "optimizer", "epsilon"}
_AGAINST_MUON = {*_AGAINST_BOTH, "server_optimizer", "aggregator", "local_epochs", "sync_threshold", "clip"}
_AGAINST_ADAMW = {*_AGAINST_BOTH, "numbers", "schema", "partition"}


def unfit_optimizers(recorded: Mapping[str, Any], changes: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the recorded settings that are feduq's choice of optimiser, if the changes would rule that out."""
    if recorded.get("server_optimizer") == "muon" and (
        _AGAINST_MUON & changes.keys() or int(changes.get("local_steps", 0)) > MUON_STEPS
    ):
        return "server_optimizer", "server_lr", "lr", "swag_lr"
    if recorded.get("numbers") == "bins" and ADAMW.items() <= recorded.items() and _AGAINST_ADAMW & changes.keys():
        return *PLAIN_TRAINING, "server_lr", "lr", "swag_lr", "rounds", "local_steps", "batch_size"
    return ()
