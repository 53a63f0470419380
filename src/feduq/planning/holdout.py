"""Choosing the rows that are held out for calibration, also where training goes on from a finished model."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from feduq.calibration.private_calibration import private_share, rows_for_a_threshold
from feduq.calibration.promises import Promises
from feduq.calibration.sample_size import needed_share
from feduq.config.settings import DELTA, Settings, as_config
from feduq.data.holdout import MOST_PINNED_FOLDS, SHARE_STEP, Holdout, on_grid
from feduq.data.row_sketch import FEWEST_ROWS, Sketch, SketchSums
from feduq.errors import FeduqError, warn_on_card
from feduq.federation.protocol import Workers
from feduq.federation.summed_workers import LEAST_WORKERS
from feduq.inference.trained_model import Record, TrainedModel
from feduq.planning.arguments import Arguments
from feduq.planning.method_choice import only_folds, which_cross
from feduq.preprocessing.schema_inference import DataSummary
from feduq.privacy.budget import release_noise
from feduq.progress import log
from feduq.statistics.counts import SubgroupCounts

_DECIDE_LOTS = ("group", "positive", "missing", "window", "stride", "horizon")


def share_for(promises: Promises, workers: Workers, settings: Settings, summary: DataSummary) -> float:
    """Return the share of the rows that must be held out to keep the promises well."""
    counts = np.array([summary.class_counts], np.int64)
    if promises.subgroups:
        counts = workers.total(SubgroupCounts(promises.subgroups, summary.schema.task)).numpy()
    positives = summary.class_counts[promises.positive] if promises.sensitivity and summary.class_counts else 0
    return needed_share(settings, sum(summary.row_counts.values()), counts, positives)


def choose_holdout(
    arguments: Arguments, settings: Settings, summary: DataSummary, needed: float, pinned: bool, streamed: bool
) -> Holdout:
    """Choose the share and the seed of the held-out rows. `needed` is the share that the promises call for.

    A finished model's own split is kept where it still applies. Otherwise the result says why the rows are in doubt.
    The items of a `streamed` Dataset may change at random, so they draw their lots by place.
    """
    start, share = arguments.start, settings.calibration_share
    before = start.record if isinstance(start, TrainedModel) else None
    if share is None:
        share = (before and min(before.setup.holdout.share, _unseen_share(before))) or needed
    if pinned and any(which_cross(arguments, settings)) and (settings.members or 0) > MOST_PINNED_FOLDS:
        raise FeduqError(f"Sites with a roster take at most {MOST_PINNED_FOLDS} folds. Lower members.")
    if crosses := share > 0 and only_folds(arguments, settings):  # that of the first member, on the grid if need be
        share = 1 / max(2, settings.members or 0)
        share = on_grid(share - SHARE_STEP + 1e-6) if pinned else share
    share = _for_pinned_sites(share) if pinned else share
    by_place = pinned or streamed or settings.window or not arguments.rules.content_lots
    content = None if by_place else summary.schema.column_kinds
    split = Holdout(share, settings.seed, top_up=arguments.rules.top_up and not crosses, content=content)
    if start is None:
        return split
    if before is None:
        doubt = "feduq cannot know what the first weights were trained on"
    elif not (doubt := _doubt_of_split(arguments, settings, before, summary, share, pinned)):
        split, doubt = before.setup.holdout, before.setup.holdout.doubt
        # Among other rows, a small site would top up with some that have trained.
        split = replace(split, top_up=split.top_up and before.fingerprint == summary.fingerprint)
    holdout = replace(split, share=share, doubt=doubt)
    warn_of_doubt(holdout)
    return holdout


def _doubt_of_split(
    arguments: Arguments, settings: Settings, before: Record, summary: DataSummary, share: float, pinned: bool
) -> str:
    """Return why the rows that a finished model left out are not all that this job holds out, or "" if they are."""
    earlier, now, folds = before.setup.holdout, as_config(settings), before.remarks.get("folds")
    if not earlier.share:
        return "it held no rows out"
    if earlier.secret:
        return "it held its rows out in secret"
    if changed := [name for name in _DECIDE_LOTS if now.get(name) != before.config.get(name)]:
        return f"it had another {changed[0]}, so its held-out split does not apply"
    stays = before.lots_stay and not pinned and arguments.rules.content_lots
    if not stays and before.fingerprint != summary.fingerprint:
        return "it was not trained on the same rows at the same workers, so its held-out split does not apply"
    if any(which_cross(arguments, settings)) and folds != settings.members:
        return f"it had {folds} folds and not {settings.members}" if folds else "it trained on all folds but the first"
    unseen = _unseen_share(before)
    return f"it held out a share of only {unseen:g} and trained on the rest" if share > unseen else ""


def takes_sketch(holdout: Holdout, row_counts: Iterable[int], masked: bool) -> bool:
    """Return whether changed rows are looked for, since they would draw other lots.

    A small site sends zeros, so a `masked` sum needs enough others.
    """
    hidden = not masked or sum(rows >= FEWEST_ROWS for rows in row_counts) >= LEAST_WORKERS
    return hidden and holdout.share > 0 and holdout.by == "row" and holdout.content is not None and not holdout.doubt


def with_changes_noticed(holdout: Holdout, arguments: Arguments, rows: SketchSums) -> Holdout:
    """Return the rule with a doubt if rows that stand behind the start's weights seem to be here with other values."""
    if any(map(rows.may_have_changed, _earlier_sketches(arguments))):
        doubt = "some of its rows were changed or replaced, so that they count as new. Fit afresh, or undo the changes"
        warn_of_doubt(holdout := replace(holdout, doubt=doubt))
    return holdout


def kept_sketch(holdout: Holdout, arguments: Arguments, rows: SketchSums) -> Sketch:
    """Return the sums that the model keeps beside those of its earlier generations, or none if rows could show."""
    return rows.sketch if not holdout.doubt and rows.sketch.stands_apart(_earlier_sketches(arguments)) else Sketch()


def _earlier_sketches(arguments: Arguments) -> list[Sketch]:
    return [own.sketch for own in arguments.start.record.lineage] if isinstance(arguments.start, TrainedModel) else []


def _unseen_share(model: Record) -> float:
    """Return the share that the first member left out. In a comparison, a fold is not the other methods' share."""
    return 1 / int(model.remarks["folds"]) if "folds" in model.remarks else model.setup.holdout.share


def private_holdout(
    arguments: Arguments, settings: Settings, summary: DataSummary, promises: Promises, pinned: bool
) -> Holdout:
    """Choose the held-out share of a job with epsilon, from public facts. Each worker draws the rows in secret."""
    share = settings.calibration_share
    if share is None or share > 0:
        noise = release_noise(1, settings.epsilon or 0.0, settings.delta or DELTA)
        needed = rows_for_a_threshold(promises, noise.multiplier, len(summary.row_counts))
        rows, classes = sum(summary.row_counts.values()), len(summary.schema.classes)
        share = share or private_share(needed, promises, rows, classes)
        share = _for_pinned_sites(share) if pinned else share
        if (held := share * rows / promises.shape(classes)[1]) < needed / 2:
            outcome = (
                "few answers will be ok" if "ambiguous" in summary.schema.task.statuses else "intervals will be wide"
            )
            warn_on_card(
                "shortfall",
                f"At this epsilon, each threshold needs about {needed:,.0f} held-out rows, and will have about "
                f"{held:,.0f}. So {outcome}. Stop now to "
                "raise epsilon, lower coverage, or set calibration_share to 0 and train on all rows.",
                f"Beside the noise of epsilon, few rows were held out, so {outcome}.",
            )
    doubt = "" if arguments.start is None else "with epsilon the held-out rows are drawn anew"
    warn_of_doubt(holdout := Holdout(share, settings.seed, doubt, secret=share > 0))
    return holdout


def _for_pinned_sites(share: float) -> float:
    """Return the share on the grid of a site with a roster. It holds for all sites, so that every row counts alike."""
    if (taken := on_grid(share)) != share:
        log.info(f"A share of {taken:g} is held out, since sites with a roster take only multiples of {SHARE_STEP}.")
    return taken


def warn_of_doubt(holdout: Holdout) -> None:
    """Warn if the model to start from may have trained on the held-out rows."""
    if holdout.share and holdout.doubt:
        need = "The coverage guarantee needs rows that the model to start from never saw"
        warn_on_card("seen_rows", f"{need}, and {holdout.doubt}.")
