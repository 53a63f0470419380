"""The calibration as a saved model holds it: thresholds and the distance as tensors, and the rest in model.json."""

from dataclasses import asdict
from typing import Any

from torch import Tensor

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.projection import Projection
from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import Calibrated, Thresholds
from feduq.calibration.subgroups import Subgrouping

Tensors = dict[str, Tensor]

# The fields of a `Distance`, by their names in the file.
_DISTANCE = {"whitening": "factor", "overall_whitening": "overall_factor"}
_DISTANCE |= {name: name for name in ("means", "overall_mean", "level_counts", "class_rows")}


def stored(calibrated: Calibrated) -> tuple[dict[str, Any], Tensors, Tensors]:
    """Return the entry for model.json, the tensors of the thresholds, and those of the distance."""
    entry: dict[str, Any] = {"scaling": asdict(calibrated.scaling), "decision": calibrated.decision}
    if calibration := calibrated.calibration:
        entry["score_scaling"], entry["flags_novel"] = asdict(calibration.scaling), calibration.flags_novel
        entry["subgroups"] = list(map(asdict, calibration.subgroups))
    thresholds = {k: v for k, v in vars(calibration).items() if isinstance(v, Tensor)} if calibration else {}
    tensors = {}
    if distance := calibrated.distance:
        entry["distance"] = {"blocks": distance.blocks, "rows": distance.rows} | asdict(distance.projection)
        tensors = {name: own for name, part in _DISTANCE.items() if (own := getattr(distance, part)) is not None}
    return entry, thresholds, tensors


def restored(entry: dict[str, Any] | None, thresholds: Tensors, distance: Tensors, traffic: int) -> Calibrated:
    """Rebuild what `stored` gave. Formats 1 and 2 have no entry, and hold the temperature among the thresholds."""
    if entry is None:
        scaling = {"temperature": float(thresholds.pop("temperature", 1.0)), "bias": ()}
        entry = {"scaling": scaling, "score_scaling": scaling, "decision": (), "subgroups": ()}
        entry["flags_novel"] = True, True
        thresholds = {name: tensor[None] if name == "thresholds" else tensor for name, tensor in thresholds.items()}
    calibration = None
    if thresholds:
        calibration = Thresholds(
            _scaling(entry["score_scaling"]),
            subgroups=tuple(Subgrouping(s["column"], tuple(s["cuts"]), tuple(s["values"])) for s in entry["subgroups"]),
            flags_novel=tuple(entry["flags_novel"]),
            **thresholds,
        )
    rule = _scaling(entry["scaling"]), tuple(entry["decision"])
    return Calibrated(_distance(entry.get("distance"), distance) if distance else None, calibration, traffic, *rule)


def _distance(entry: dict[str, Any] | None, tensors: Tensors) -> Distance:
    """Rebuild a distance. Without an entry, its whitening is a whole matrix and its vectors are not narrowed."""
    parts: dict[str, Any] = {_DISTANCE[name]: tensor for name, tensor in tensors.items()}
    if entry:
        projection = Projection(entry["width"], tuple((start, end) for start, end in entry["counted"]))
        parts |= {"blocks": tuple(entry["blocks"]), "rows": entry["rows"], "projection": projection}
    return Distance(**parts)


def _scaling(entry: dict[str, Any]) -> Scaling:
    return Scaling(entry["temperature"], tuple(entry["bias"]))
