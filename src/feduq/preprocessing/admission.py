"""Letting a finished model admit what is usual in other rows, under `calibrate` and `start_from`.

Alarms for single cells may take half of `false_alarms`, beyond which a whole kind of them is turned off. So the columns
that would raise too many stop doing so, and all others keep their checks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from feduq.data.tables.column_names import digest, is_digest
from feduq.encoders.feature import Feature
from feduq.encoders.registry import AnyEncoder
from feduq.encoders.table import TableEncoder
from feduq.errors import listing, warn
from feduq.federation.protocol import Workers
from feduq.preprocessing.distributions import pooled_distributions
from feduq.preprocessing.possible_values import Caution, rows_outside, widened, with_possible_values
from feduq.preprocessing.window_encoding import admitting_windows
from feduq.statistics.counts import WITHHELD, CategoryCounts
from feduq.statistics.moments import InputHistograms, InputMoments, pooled_moments

_MOST = 0.4  # of `false_alarms`, which leaves room for the chance in which rows set the threshold
_WITHOUT_CHECK: dict[str, dict[str, Any]] = {
    "gap": {"admits_gaps": True},
    "category": {"admits_unlisted": True},
    "number": {"possible": ()},
}

Alarms = dict[tuple[str, str], int]  # the rows that would raise one, by column and kind


def admitting(encoder: AnyEncoder, workers: Workers, rows: int, caution: Caution, trains: bool) -> AnyEncoder:
    """Return the encoder that admits what is usual in the workers' rows.

    A number without bounds gets them only if the model `trains` on these, since a few must not rule out its own.
    """
    old = {own.name: own for own in encoder.table_features}
    numbers, alarms = _numbers([own for own in old.values() if own.kind != "category"], workers, rows, caution, trains)
    alarms |= _categories([own for own in old.values() if own.kind == "category"], workers, rows)
    if window := encoder.settings.get("window"):  # whose gaps have limits of their own
        encoder = admitting_windows(encoder, workers, caution.false_alarms * window)
        alarms = {own: count for own, count in alarms.items() if own[1] != "gap"}
    new = old | {own.name: own for own in numbers}
    while sum(alarms.values()) > _MOST * caution.false_alarms * rows:
        name, kind = costliest = max(alarms, key=alarms.__getitem__)
        new[name] = replace(new[name], **_WITHOUT_CHECK[kind])
        del alarms[costliest]
    _warn_of_changes([(own, new[name]) for name, own in old.items()])
    return encoder.with_revised([*new.values()])


def _numbers(
    numbers: Sequence[Feature], workers: Workers, rows: int, caution: Caution, trains: bool
) -> tuple[list[Feature], Alarms]:
    """Return the numbers and dates with wider bounds, and the alarms that remain."""
    if not numbers:
        return [], {}
    plain = [own.plain for own in numbers]
    encoder = TableEncoder.with_features(plain)
    filled, means, stds = pooled_moments(workers, InputMoments(encoder))
    found = pooled_distributions(
        lambda edges: workers.total(InputHistograms(edges, encoder)), means, stds, caution.min_rows, tails=True
    )
    result, alarms = [], {}
    for at, (number, fresh) in enumerate(zip(numbers, with_possible_values(plain, found, caution), strict=True)):
        if number.possible:
            wider = widened(replace(plain[at], possible=number.possible), found[at], caution, len(numbers))
            result.append(replace(number, possible=wider.possible))
            alarms[number.name, "number"] = rows_outside(wider, found[at])
        elif trains:
            result.append(replace(number, possible=fresh.possible, borderline=fresh.borderline))
        alarms[number.name, "gap"] = 0 if number.expects_gaps else rows - int(filled[at])
    return result, alarms


def _categories(columns: Sequence[Feature], workers: Workers, rows: int) -> Alarms:
    """Return the alarms that the categorical columns would raise."""
    known = {own.name: sorted(name if is_digest(name) else digest(name) for name in own.categories) for own in columns}
    totals, alarms = workers.total(CategoryCounts(tuple(known), known)) if known else {}, {}
    for own in columns:
        alarms[own.name, "gap"] = 0 if own.expects_gaps else rows - sum(totals[own.name].values())
        alarms[own.name, "category"] = 0 if own.expects_unlisted else totals[own.name][WITHHELD]
    return alarms


def _warn_of_changes(pairs: Sequence[tuple[Feature, Feature]]) -> None:
    """Name the columns that admit more than they did. Each pair is one before and after."""
    if names := [f'"{old.name}"' for old, new in pairs if old.possible not in ((), new.possible)]:
        warn(
            f"These rows have values of {listing(names)} that the model took for impossible, and from now on admits. "
            "If they are in another unit or coding, convert them and start again."
        )
    if names := [f'"{old.name}"' for old, new in pairs if old.admits_unlisted != new.admits_unlisted]:
        warn(
            f"These rows often have categories of {listing(names)} that the model does not know. From now on it admits "
            "any category there. If they are spelt otherwise than in training, correct them and start again."
        )
    if names := [f'"{old.name}"' for old, new in pairs if old.admits_gaps != new.admits_gaps]:
        warn(f"These rows often have gaps in {listing(names)}, unlike those of training. The model now admits them.")
