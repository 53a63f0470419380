"""Choosing the unit that every split keeps whole, and so what counts as a new row: a row, group, worker or time."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.holdout import ENOUGH_WORKERS, SHARE_STEP, THRESHOLD_SHARE, THRESHOLDS, Holdout, fold_of
from feduq.data.tables.column_names import key
from feduq.data.times import STRETCHES, Clock
from feduq.errors import FeduqError
from feduq.federation.protocol import Workers
from feduq.federation.summed_workers import LEAST_WORKERS
from feduq.inference.trained_model import TrainedModel
from feduq.methods.cross_ensemble import FOLDS
from feduq.planning.arguments import Arguments
from feduq.planning.holdout import warn_of_doubt
from feduq.planning.method_choice import has_folds, only_folds
from feduq.preprocessing.distributions import Distribution
from feduq.preprocessing.schema_inference import DataSummary
from feduq.preprocessing.unit_choice import with_cuts
from feduq.seeds import derive
from feduq.statistics.counts import GroupSpread

_EVEN = 0.25  # the part of its rows that a fold may lack
_SHARE_OF_WORKERS, _MOST_SHARE = 0.25, 0.5
_BEYOND = 0.01  # of a period's rows, and a few more, may lie beyond its last cut, and keep their lots


def fixed_inputs(arguments: Arguments) -> list[str] | None:
    """Return the columns that a given schema reads as they are, or None if the job looks for no group or time.

    With epsilon nothing is learnt from the rows without noise, and a finished model brings its own.
    """
    settings = arguments.settings
    if settings.epsilon or settings.holdout_by == "row" or not arguments.rules.units or _start(arguments):
        return None
    return [own.name for own in arguments.schema.features if not own.part] if arguments.schema else []


def choose_unit(arguments: Arguments, settings: Settings, workers: Collection[str], folds: bool) -> str:
    """Return the unit that the user named, or the first that fits. `folds` says that the job trains only on folds."""
    if settings.holdout_by:
        return settings.holdout_by
    plain = settings.epsilon or not arguments.rules.units
    if not plain and (start := _start(arguments)) and _same_columns(start, settings):
        return "row" if _unit_of(start) == "worker" and len(workers) < 2 else _unit_of(start)
    if settings.group or plain:
        return "group" if settings.group else "row"
    if (settings.time or settings.window) and not settings.latest_rows_end_early:
        return "time"
    made_up = sorted(workers) == sources.numbered("worker", len(workers)) and "train" not in arguments.sources
    by_column = key(settings.worker_column or "") in (key(own.partition(":")[0]) for own in settings.subgroups)
    masked = settings.secure and (arguments.settings.members or 0) > len(workers) // LEAST_WORKERS
    real = len(workers) >= ENOUGH_WORKERS and not settings.partition and (arguments.federation or not made_up)
    return "worker" if folds and real and not (by_column or masked) else "row"


def with_unit(arguments: Arguments, settings: Settings, workers: Collection[str]) -> Settings:
    """Return the settings with the unit and as many folds as it allows. A unit that cannot be had is refused."""
    crosses = only_folds(arguments, settings)
    unit = choose_unit(arguments, settings, workers, crosses)
    if unit == "group" and not settings.group:
        raise FeduqError("holdout_by is group, but no column is plainly one. Name it with group.")
    if unit == "time" and not (settings.time or settings.window):
        raise FeduqError("holdout_by is time, but no single column of a table dates the rows. Name it with time.")
    if unit == "time" and settings.latest_rows_end_early and not crosses:
        raise FeduqError(
            "holdout_by is time, but the latest rows have been followed least, so calibration would see too many "
            "events. Leave holdout_by out, or take the method cross-ensemble."
        )
    if unit == "worker":
        size = LEAST_WORKERS if settings.secure else 1
        if has_folds(arguments, settings) and not (arguments.settings.members or _start(arguments)):
            settings = replace(settings, members=max(2, min(FOLDS, len(workers) // size)))
        parts = settings.members or 2 if settings.secure and has_folds(arguments, settings) else 2
        if len(workers) < parts * size:
            why = f", {size} in each masked sum" if settings.secure else ""
            raise FeduqError(
                f"holdout_by is worker, which needs {parts * size} workers{why}, and there are {len(workers)}. Leave "
                "holdout_by out."
            )
    return replace(settings, holdout_by=unit)


def by_unit(
    holdout: Holdout, arguments: Arguments, settings: Settings, workers: Workers, summary: DataSummary
) -> Holdout:
    """Return the rule with what its unit needs: a group's column, the cuts of time or the deal of the workers.

    A finished model's own are kept, so that its rows keep their lots.
    """
    start, unit = _start(arguments), settings.holdout_by or "row"
    if not holdout.share or not arguments.rules.units:
        return holdout
    same = start and _unit_of(start) == unit and _same_columns(start, settings)
    kept = start.record.setup.holdout if start and same and start.record.setup.holdout.share else None
    if start and not holdout.doubt and not same:
        warn_of_doubt(holdout := replace(holdout, doubt="it held out other units, so its split does not apply"))
    names = summary.row_counts.keys()
    if kept and not holdout.doubt and kept.deal.keys() - names and names - kept.deal.keys():
        doubt = "some of its workers are gone, and their rows may be here under new names"
        warn_of_doubt(holdout := replace(holdout, doubt=doubt))
    holdout = replace(holdout, by=unit, group="", salt=0, clock=None, deal={}, top_up=holdout.top_up and unit == "row")
    folds = settings.members or FOLDS if has_folds(arguments, settings) else 0
    if unit == "group":
        holdout = replace(holdout, group=settings.group or "")
        if start or "pinned" in workers.remarks:  # a pinned site draws in secret
            return replace(holdout, salt=kept.salt if kept else 0)
        return replace(holdout, salt=_even_salt(holdout, workers, folds))
    open_share = settings.calibration_share is None and not (start or only_folds(arguments, settings))
    if unit == "worker":
        holdout = replace(holdout, share=max(holdout.share, _SHARE_OF_WORKERS)) if open_share else holdout
        deal = kept.deal if kept else _dealt(summary.row_counts, holdout, folds, bool(settings.secure))
        return replace(holdout, deal=_with_newcomers(deal, summary.row_counts, folds or FOLDS))
    if unit != "time" or summary.clock is None:
        return holdout
    clock, found = with_cuts(summary.clock, workers, settings.min_rows)
    if start and kept and kept.clock:
        rows = sum(start.record.workers.values())
        return replace(holdout, clock=_with_later_period(kept.clock, rows, found, settings.min_rows))
    if not clock.cuts:
        raise FeduqError(f'All rows have the same "{clock.column}", so time splits nothing. Set holdout_by row.')
    ages, share = np.interp(found.values, clock.cuts, np.linspace(1, 0, len(clock.cuts))), holdout.share
    if open_share:
        # Where many rows share a time, a short stretch may hold none that sets the thresholds.
        while share < _MOST_SHARE and found.counts[THRESHOLDS.holds(ages, (0, share))].sum() < found.rows * share / 3:
            share = round(share + SHARE_STEP, 6)
    return replace(holdout, clock=clock, share=share)


def _with_later_period(clock: Clock, rows: int, found: Distribution, min_rows: int) -> Clock:
    """Return the clock of a model of that many rows, with cuts of their own for the times in `found` that follow it.

    Every fold then has its share of the new period, however long that is, and the first has the latest rows.
    """
    first, *_, last = (clock.cuts, *clock.later)[-1]
    begin = last + (last - first) * (_BEYOND + 2 * min_rows / rows)
    values, counts = (own[(found.values > begin) & (found.counts > 0)] for own in (found.values, found.counts))
    if counts.sum() < min_rows:
        return clock
    end = values[counts[::-1].cumsum()[::-1] >= min_rows][-1]
    middles = (counts.cumsum() - counts / 2) / counts.sum()
    cuts = np.interp(np.linspace(0, 1, STRETCHES + 1)[1:], middles, values).clip(max=end)
    return replace(clock, later=(*clock.later, (begin, *cuts.tolist())))


def _start(arguments: Arguments) -> TrainedModel | None:
    return arguments.start if isinstance(arguments.start, TrainedModel) else None


def _unit_of(model: TrainedModel) -> str:
    return str(model.record.config.get("holdout_by", "group" if "group" in model.record.config else "row"))


def _same_columns(model: TrainedModel, settings: Settings) -> bool:
    return all(key(model.record.config.get(own, "")) == key(getattr(settings, own) or "") for own in ("group", "time"))


def _even_salt(holdout: Holdout, workers: Workers, folds: int) -> int:
    """Return the first salt under which every part of the split has about its share of the rows, or else the best."""
    counts = workers.total(GroupSpread(holdout.group, holdout.seed)).numpy()  # [salts, steps]
    if not counts.any():
        return 0
    one_split = [0, holdout.share * (1 - THRESHOLD_SHARE), holdout.share, 1]
    edges = np.linspace(0, 1, folds + 1) if folds else np.array(one_split)
    below = np.pad(counts.cumsum(1), ((0, 0), (1, 0))) / np.maximum(1, counts.sum(1, keepdims=True))
    parts = np.diff([np.interp(edges, np.linspace(0, 1, below.shape[1]), own) for own in below]) / np.diff(edges)
    even = parts.min(1) >= 1 - _EVEN
    return int(even.argmax() if even.any() else (np.sqrt(parts).sum(1)).argmax())


def _dealt(rows: Mapping[str, int], holdout: Holdout, folds: int, masked: bool) -> dict[str, float]:
    """Return each worker's lot, such that all folds have equally many workers, and about equally many rows.

    Under masks a lot is shared by three or more, who follow from the names alone, so that no job's sum differs from
    another's by fewer sites.
    """
    names = sorted(rows)
    if masked:
        count = max(folds, min(FOLDS, len(names) // LEAST_WORKERS))
        units = [names[first::count] for first in range(count)]
    else:
        units = [[name] for name in sorted(names, key=lambda name: derive(holdout.seed, "deal", name))]
    if folds:
        units.sort(key=lambda unit: -sum(rows[name] for name in unit))
        parts: list[list[list[str]]] = [[] for _ in range(folds)]
        for unit in units:
            min(parts, key=lambda part: (len(part), sum(rows[name] for own in part for name in own))).append(unit)
        edges = np.linspace(0, 1, folds + 1)
    else:  # one unit sets the scaling, and another the thresholds
        held = min(
            max(2, round(holdout.share * len(units))), len(units) // 2 if holdout.share <= 0.5 else len(units) - 1
        )
        parts, edges = [units[:held], units[held:]], np.array([0, holdout.share, 1])
    return {
        name: float(low + (high - low) * (place + 0.5) / len(part))
        for part, low, high in zip(parts, edges, edges[1:], strict=False)
        for place, unit in enumerate(part)
        for name in unit
    }


def _with_newcomers(deal: Mapping[str, float], workers: Collection[str], folds: int) -> dict[str, float]:
    """Return the deal with the workers that it lacks, each of which joins one in the fold that has the fewest."""
    result = dict(deal)
    for name in sorted(set(workers) - set(deal)):
        sharing = Counter(result.values())
        of_lot = dict(zip(sharing, fold_of(np.array([*sharing]), folds).tolist(), strict=True))
        sizes = Counter(of_lot[lot] for lot in result.values())
        result[name] = min((sizes[of_lot[lot]], count, lot) for lot, count in sharing.items())[2]
    return result
