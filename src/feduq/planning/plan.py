"""The plan of a job, with every choice made, and what a resumed job keeps of the one that its checkpoint holds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from feduq.calibration.projection import Projection
from feduq.calibration.promises import Promises
from feduq.checkpoints.migrations import Rules
from feduq.config.settings import DECISIONS, ResolvedSettings, Settings, as_config
from feduq.errors import JobError, cause, listing
from feduq.federation.protocol import LocalTraining, Setup
from feduq.schema.schema import Schema

# The choices that training depends on, with the settings that may change and that they follow from.
_FOLLOWS = {"target_scale": ("method", "methods"), "model": ("method", "methods"), "calibration_share": DECISIONS}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that is chosen for one repeat of a job. A checkpoint stores it, so no later default reaches that job."""

    settings: ResolvedSettings
    setup: Setup
    training: LocalTraining
    promises: Promises
    stretch: bool  # calibration scales a quantity's `std`
    projection: Projection  # of the distance's vectors

    def to_json(self) -> dict[str, Any]:
        values = asdict(self)
        return values | {"setup": values["setup"] | {"schema": self.setup.schema.to_json()}}


@dataclass(frozen=True, kw_only=True)
class Stored:
    """What a checkpoint holds of a repeat's plan. It is empty for a repeat that has not begun."""

    plan: Plan | None
    settings: Mapping[str, Any]  # those of the plan, or the few that a checkpoint without one holds
    changed: set[str]  # the settings for which the user now asks otherwise

    @staticmethod
    def read(entry: Mapping[str, Any], asked: Mapping[str, Any], folder: Path | None) -> "Stored":
        """Read a checkpoint's entry for one plan, and compare what was asked for then with what is `asked` now."""
        if "setup" not in entry:
            return Stored(plan=None, settings=entry.get("settings", {}), changed=set())
        try:
            setup = entry["setup"] | {"schema": Schema.from_json(entry["setup"]["schema"])}
            plan, before = TypeAdapter(Plan).validate_python({**entry, "setup": setup}), dict(entry["asked"])
        except (ValueError, KeyError, TypeError) as error:
            raise JobError(f"The checkpoint {folder} is damaged ({cause(error)}). Remove it.") from error
        changed = {name for name in {*before, *asked} if before.get(name) != asked.get(name)}
        return Stored(plan=plan, settings=vars(plan.settings), changed=changed)

    @property
    def kept(self) -> dict[str, Any]:
        """The settings that stay as they were chosen. A `swag_lr` that is left open follows from `swag_steps`."""
        anew = self.changed | ({"swag_lr"} if "swag_steps" in self.changed else set())
        return {name: value for name, value in self.settings.items() if name not in anew}

    def check_choices(self, now: Settings, folder: Path | None) -> None:
        """Refuse changes that lead to another scale, another model or other held-out rows than training had."""
        for name, causes in _FOLLOWS.items():
            before, value = self.kept.get(name), getattr(now, name)
            changes = sorted(self.changed.intersection(causes))
            if (changes or not self.plan) and before not in (None, value):
                raise JobError(
                    f"Cannot resume from {folder}: it trained with {name} {before}, but the change of "
                    f"{listing(changes or causes)} leads to {value}. Undo that, or remove the folder."
                )


def asked_for(settings: Settings, rules: Rules) -> dict[str, Any]:
    """Return the settings without the defaults, so that one which a later release adds or changes is no change."""
    defaults = as_config(Settings(secure=False)) | dict(rules.defaults)
    return {name: value for name, value in as_config(settings).items() if defaults.get(name) != value}
