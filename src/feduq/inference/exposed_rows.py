"""Finding the columns and classes through which a model of format 3 or earlier may give single training rows away.

Those formats summed every row into the scales and the covariance, also where few rows alone moved a column.
"""

import math

import numpy as np

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.projection import WIDEST
from feduq.config.settings import Settings
from feduq.data.rows import Array
from feduq.encoders.feature import FARTHEST, Feature
from feduq.inference.trained_model import Record


def exposed_by(record: Record, distance: Distance | None) -> list[str]:
    """Name each column and class that fewer than `min_rows` rows move, as far as the model shows it."""
    if distance is None or "epsilon" in record.config:
        return []
    schema, few = record.setup.schema, Settings().min_rows - 0.5
    all_rows, encoder = sum(record.workers.values()), schema.encoder
    rows = distance.rows or all_rows * (1 - record.setup.holdout.share)
    found = [
        f'the class "{label}"'
        for label, count in zip(schema.classes, record.class_counts, strict=False)
        if 0 < count * rows / all_rows < few
    ]
    if not encoder.reads_table:
        scales = zip(encoder.mean[: encoder.distance_inputs], encoder.std, strict=False)
        columns = [Feature(f"x[{at}]", "number", False, *scale) for at, scale in enumerate(scales)]
        return [f'the column "{own.name}"' for own in columns if _few_move(own, all_rows, few)] + found
    counts = np.zeros(encoder.shape[0])
    if 0 < encoder.distance_inputs <= WIDEST:
        means = distance.mean_inputs(encoder.distance_inputs)
        counts[: len(means)] = rows * means.where(~distance.projection.is_counted(len(means)), 0).numpy()
    columns = [
        own
        for own in encoder.table_features
        if own.lone_gap
        or own.lone_category
        or _has_rare_level(own, counts[encoder.inputs_of[own]], rows, few)
        or (own.kind != "category" and _few_move(own, all_rows, few))
    ]
    return [f'the column "{own.name}"' for own in columns] + found


def _has_rare_level(feature: Feature, counts: Array, rows: float, few: float) -> bool:
    """Whether few rows have, or lack, one of the column's categories or its gap. `counts` holds its inputs' sums."""
    levels = counts if feature.kind == "category" else counts[len(counts) - feature.missing :]
    return any(0.2 < count < few for count in (*levels, *(rows - levels)))


def _few_move(feature: Feature, rows: int, few: float) -> bool:
    """Whether a number's spread seems to come from few rows: wild values, or the few that differ from a constant."""
    if feature.usual:
        # The usual range of a normal distribution spans 3.9 standard deviations. With a limit, no wild value counted.
        return feature.limit == FARTHEST and feature.usual[1] - feature.usual[0] < 1.5 * feature.std
    if feature.nonnegative and feature.std > 2.5 * feature.mean:
        is_flag = math.isclose(feature.std**2, feature.mean * (1 - feature.mean))
        return not is_flag or rows * feature.mean < few
    # If m rows differ alike from a constant, the mean lies √(m / (rows − m)) standard deviations from it.
    squares = [((feature.mean - constant) / feature.std) ** 2 for constant in (0, round(feature.mean))]
    return any(math.isclose(own * (rows - m), m, rel_tol=1e-6) for own in squares for m in range(1, math.ceil(few)))
