"""What checkpoints of earlier formats left unsaid. No other module asks which format a job began in.

A checkpoint stores its job's plan, which no new default changes. Formats 1 and 3 stored only what was asked, so their
plans are made again under the `Rules` of their time. To keep a format on an earlier choice, add to `_UNTIL` a setting's
earlier default, or a field of `Rules`. Choices that precede the plan, such as how rows are read, always need that.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from feduq.config.settings import FIELDS, PLAIN_TRAINING
from feduq.schema.schema import Schema

FORMAT = 4
FORMATS = (1, 3, FORMAT)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The rules by which a job's plan is made, as far as they differ between releases. The defaults are today's."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the settings that had another
    masks: bool = True  # real sites mask their replies unasked
    text_reading: bool = True  # a text encoder reads as its own files say
    exact_scales: bool = False  # unusual rows count in the scales as they are
    thin_is_rare: bool = False  # a category counts as a rare one at a real site that has few of it
    json_digest: bool = True  # a given schema is known by its values, and not by `schema_text`
    frozen_base: bool = True  # see `ModelSpec`
    top_up: bool = True  # see `Holdout`
    content_lots: bool = True  # see `Holdout.content`
    yes_words: bool = True  # Y, yes and true are one class
    all_quantities: bool = True  # times of day and counters are numbers, and a column with 0117 and 117 is none
    signals: bool = True  # may go to `cnn1d`
    robust_encoding: bool = True  # image files keep more than 8 bits, and a few wild targets do not set the scale
    skew: bool = True  # the workers' differences count in the defaults
    wider_scales: bool = True  # `start_from` scales a number anew that now lies far wider
    possible_values: bool = True  # each column is judged by itself, by what it can plausibly hold
    inherits_momentum: bool = True  # `start_from` brings `keep_momentum` along
    private_holdout: bool = True  # a job with epsilon may hold rows out
    long_private_steps: bool = True  # which kept momentum bears
    stretch: bool = True  # see `Plan`
    projection: bool = True  # the distance narrows its vectors
    layers: bool = True  # see `Projection`
    units: bool = True  # a group and a time are looked for, and time or workers may be held out
    usual_windows: bool = True  # windows end at any row, are summarised, and are held to those of training
    absent_as_gaps: bool = True  # a column that some workers lack is kept
    huge_tables: bool = True  # the target chooses their bins, and their batches grow with the rows
    adds_missing: bool = True  # words for `missing` add to those of the model to start from

    def overrides(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that these rules decide, for a job that was given those."""
        unset = {name: value for name, value in self.defaults.items() if name not in given}
        return unset | ({"calibration_share": 0.0} if "epsilon" in given and not self.private_holdout else {})


# By the last format that had them, the defaults of settings and the fields of `Rules` that have changed since.
_UNTIL: dict[int, dict[str, Any]] = {
    3: {"masks": False, "text_reading": False, "exact_scales": True, "thin_is_rare": True, "json_digest": False}
    | {"method": "global", "early_stopping": False, "units": False, "content_lots": False, "yes_words": False}
    | {"all_quantities": False, "wider_scales": False, "layers": False, "possible_values": False}
    | {"usual_windows": False, "absent_as_gaps": False, "huge_tables": False, "adds_missing": False},
    1: PLAIN_TRAINING
    | {"numbers": "standard"}
    | dict.fromkeys(["frozen_base", "top_up", "signals", "robust_encoding", "skew", "inherits_momentum"], False)
    | dict.fromkeys(["private_holdout", "long_private_steps", "stretch", "projection"], False),
}


def rules_for(folder: str | PathLike[str] | None) -> Rules:
    """Return the rules of the checkpoint in that folder, or today's if it has none. Damage shows on opening it."""
    try:
        manifest: Any = json.loads(Path(folder, "checkpoint.json").read_bytes()) if folder else {"format": FORMAT}
        number, asked = int(manifest["format"]), dict(manifest.get("settings", {}))
        stride = 0 if "stride" in asked else int(asked.get("window", 0)) // 2
    except (OSError, ValueError, KeyError, TypeError):
        number, stride = FORMAT, 0
    then = {name: value for last in sorted(_UNTIL)[::-1] if last >= number for name, value in _UNTIL[last].items()}
    then |= {"stride": stride} if stride and number <= 3 else {}
    return Rules(defaults={name: then.pop(name) for name in FIELDS if name in then}, **then)


def stored_plans(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plans in a checkpoint.json. Of its first repeat's, an earlier format holds only a few settings."""
    plans: dict[str, Any] = {}
    for key, value in manifest["chosen"].items():
        for name in ("engine", "precision", "target_scale", "calibration_share"):
            if (prefix := key.removesuffix(name.replace("_", " "))) != key:
                plan = plans.setdefault(f"{prefix}{manifest['settings'].get('seed', 0)}", {"settings": {}})
                plan["settings"][name] = float(value) if name == "calibration_share" else value
    return plans | manifest.get("plans", {})


def schema_text(schema: object) -> str:
    """Return the text by whose hash formats 1 and 3 know a given schema or declaration."""
    if not isinstance(schema, Schema):
        return repr(schema)
    values = {"features": (), "target_mean": 0.0, "target_std": 1.0} | vars(schema.encoder) | vars(schema.task)
    names = "kind", "shape", "dtype", "classes", "mean", "std", "features", "target_mean", "target_std"
    backbone = schema.encoder.pretrained.identity if schema.encoder.pretrained else ""
    return f"Schema({', '.join(f'{name}={values[name]!r}' for name in names)}){backbone}"
