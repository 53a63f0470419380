"""One `calibrate` from start to end: a site adapts a finished model to its own labelled rows."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feduq.calibration.promises import Histograms, Promises
from feduq.calibration.sample_size import warn_of_too_few, warn_of_unkept
from feduq.calibration.statuses import Calibrated, with_true_risks
from feduq.config.settings import (
    CALIBRATE_SETTINGS,
    DECISIONS,
    FIELDS,
    READING,
    SHAPING,
    Settings,
    as_config,
    parse_settings,
)
from feduq.data import sources
from feduq.data.holdout import Holdout, draw_lots
from feduq.data.relabelling import relabelled
from feduq.data.rows import Array, Index, Rows
from feduq.data.tables.column_names import key
from feduq.data.tables.table import Table
from feduq.data.tables.windows import windowed
from feduq.data.unusual_values import Bounds
from feduq.errors import FeduqError, collect_for_card, listing, note_for_card, warn
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.metric_sums import figures
from feduq.evaluation.metrics.metric import MetricContext
from feduq.inference.batch_prediction import all_outputs
from feduq.inference.local_calibration import calibrate_locally, uses
from feduq.inference.model_outputs import ModelOutputs
from feduq.inference.trained_model import TrainedModel
from feduq.jobs.held_out_check import FEWEST_ROWS, kept_figures, tell_figures
from feduq.jobs.unseen_rows import unseen_rows
from feduq.models.posterior import Sampler
from feduq.monitoring.site_columns import site_columns
from feduq.preprocessing.admission import admitting
from feduq.preprocessing.possible_values import Caution, alarms_for_a_row
from feduq.preprocessing.promise_inference import infer_promises
from feduq.progress import log
from feduq.seeds import derive
from feduq.statistics.evaluation_sums import part_summary
from feduq.worker.engine import UserCode
from feduq.worker.local_workers import LocalWorkers

_OF_TRAINING: tuple[str, ...] = (*READING, *SHAPING, *DECISIONS, "min_rows", "workers", "partition", "seed")
_OF_TRAINING += ("group", "worker_column", "time")
_OF_THE_SITE = (*DECISIONS, "missing", "decimal", "date_order")  # the calibrated model keeps these


def calibrate_at_site(model: TrainedModel, data: Any, given: Mapping[str, Any]) -> TrainedModel:
    """Return the model with its probabilities and thresholds set anew from those rows of `data` that it never saw."""
    if (share := given.get("calibration_share")) not in (None, 1):
        raise FeduqError("In calibrate, calibration_share can only be 1, which says that no row trained the model.")
    missing = model.reading({"missing": given.get("missing")}).missing
    settings = _settings(model.record.config, {**given, "calibration_share": None, "missing": missing})
    name, rows = _read(model, data, settings)
    with collect_for_card() as said:
        result = _calibrated(_admitting(model, name, rows, settings), name, rows, settings, share == 1)
    columns = site_columns(model.schema.encoder, rows, settings.min_rows) if len(rows) >= FEWEST_ROWS else {}
    return replace(result, record=replace(result.record, promise_warnings=said, site_columns=columns))


def _calibrated(model: TrainedModel, name: str, rows: Rows, settings: Settings, all_new: bool) -> TrainedModel:
    """Return the model as the site's rows calibrate it, with its figures on them. `name` is that of their file."""
    record, task = model.record, model.schema.task
    unseen, members = unseen_rows(model, name, rows, settings, all_new)
    unseen = [*map(model.schema.as_cohort, unseen)]
    named = [(task.class_of(task.encode(part.labels)) >= 0).numpy() for part in unseen]
    parts = [part.take(np.flatnonzero(own)) for part, own in zip(unseen, named, strict=True)]
    if not (kept := np.concatenate(named)).all():
        note_for_card("shortfall", "The site has labels that the model does not know. No promise covers such rows.")
    if not (parts := [part for part in parts if len(part)]):
        raise FeduqError(f"{rows.origin} has no row that the model did not train on. Pass new rows.")
    joined = Rows.join(rows.origin, parts)
    if task.labels_are == "quantities":  # a wild target would show in the figures that are saved
        numbers = joined.labels.astype(float)[:, None]
        joined = replace(joined, y=Bounds.of(numbers, min(settings.min_rows, len(numbers))).coarsened(numbers)[:, 0])
    targets = task.encode(joined.labels)
    task.check_judged(task.truth(joined.labels), rows.origin)
    counts = task.class_of(targets).bincount(minlength=len(task.classes)).numpy()
    site = LocalWorkers({name: rows}, lambda _: model.network, UserCode())
    known = record.class_counts or counts.tolist()
    promises = infer_promises(site, settings, model.schema, known, record.remarks.get("positive"))
    before = _starting_point(model, counts)
    if members is None:
        outputs = all_outputs(model.sampler, before.detector, promises.subgroups, joined)
    else:
        outputs = _out_of_fold(model, promises, joined, members[kept])
    split = Holdout(1.0, derive(settings.seed, "calibrate"))
    lots = np.concatenate([draw_lots(str(number), part, split) for number, part in enumerate(parts)])
    grouped = settings.group if rows.groups is not None else None
    calibrated, found = calibrate_locally(task, outputs, targets, lots, before, promises, bool(grouped))
    _warn_of_few(
        model,
        replace(settings, holdout_by="group" if grouped else "row"),
        promises,
        calibrated,
        found,
        lots,
        task.class_of(targets).where(task.weights_of(targets) > 0, -1).numpy(),
    )
    config = {name: value for name, value in record.config.items() if name not in _OF_THE_SITE}
    config |= {name: value for name, value in as_config(settings).items() if name in _OF_THE_SITE}
    remarks = {name: value for name, value in record.remarks.items() if name not in ("withheld", "no_guarantee")}
    remarks |= {"recalibrated_on": len(joined)} | (
        {"positive": str(task.classes[promises.positive])} if promises.sensitivity else {}
    )
    result = replace(model, record=replace(record, config=config, remarks=remarks), calibrated=calibrated)
    return replace(result, record=replace(result.record, held_out=_report(model, result, outputs, joined)))


def _out_of_fold(model: TrainedModel, promises: Promises, rows: Rows, members: Index) -> ModelOutputs:
    """Return each row's outputs under the one member that `members` [N] names."""
    parts = []
    for member in np.unique(members).tolist():
        sampler = Sampler(model.network, model.posterior.folds[member])
        detector = model.calibrated.of_fold(member).detector
        parts.append(all_outputs(sampler, detector, promises.subgroups, rows.take(np.flatnonzero(members == member))))
    return ModelOutputs.join(parts)[members.argsort(kind="stable").argsort()]


def _settings(config: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """Return the model's settings for reading and for decisions, with the user's changes."""
    changes = {name: value for name, value in given.items() if value is not None}
    if others := [name for name in changes if name in FIELDS and name not in CALIBRATE_SETTINGS]:
        raise FeduqError(
            f"calibrate trains nothing, and takes no {others[0]}. It takes {listing(CALIBRATE_SETTINGS, 20)}."
        )
    return parse_settings({name: config.get(name) for name in _OF_TRAINING} | changes)


def _read(model: TrainedModel, data: Any, settings: Settings) -> tuple[str, Rows]:
    """Read and check the site's rows, with their groups and workers if it has the columns. Return their name too."""
    if sources.several(data):
        raise FeduqError("calibrate takes the rows of one site, as one data set.")
    (name,) = sources.named(data, "the data")
    rows = sources.read(data, name, replace(settings, group=None, worker_column=None), labelled=True)
    has = rows.x.cells.columns if isinstance(rows.x, Table) else None
    keys = {own: getattr(settings, own) for own in ("group", "worker_column")}
    keys = {own: column if column and (has is None or key(column) in has) else None for own, column in keys.items()}
    if any(keys.values()):
        rows = sources.read(data, name, replace(settings, **keys), labelled=True)
    if not len(rows := relabelled({name: windowed(rows, settings, split=True)}, settings)[0][name]):
        raise FeduqError(f"{rows.origin} has no labelled rows to calibrate on.")
    _check_classes(model, rows)
    model.check_no_column_is_forgotten(rows)
    EvaluationSets({name: rows}, {}).check(model.schema, "They are left out.")
    model.schema.encoder.warn_of_shifts(rows.x)
    return name, rows


def _check_classes(model: TrainedModel, rows: Rows) -> None:
    """Refuse rows that have unknown labels and lack a class of which they should have several."""
    task = model.schema.task
    found = task.class_of(task.encode(rows.labels)).numpy()
    if (found >= 0).all() or (found < 0).all():
        return
    counts = model.record.class_counts or [1] * len(task.classes)
    absent = (k for k, count in enumerate(counts) if count / sum(counts) * len(rows) >= 3 and k not in found)
    if lost := [task.classes[k] for k in absent]:
        strange = listing(sorted(set(map(str, rows.labels[found < 0]))))
        raise FeduqError(
            f"{rows.origin} has no row of the class {listing(lost)}, but has labels that the model does not know: "
            f"{strange}. Spell them as the model does, or remove those rows."
        )


def _admitting(model: TrainedModel, name: str, rows: Rows, settings: Settings) -> TrainedModel:
    """Return the model with the site's usual values as possible ones, and without a floor of 0 above its targets."""
    site = LocalWorkers({name: rows}, lambda _: model.network, UserCode())
    units = 0 if rows.groups is None else len(set(rows.groups.tolist()))
    caution = Caution(alarms_for_a_row(settings), settings.min_rows, units, key(settings.time or ""))
    encoder = admitting(model.schema.encoder, site, len(rows), caution, trains=False)
    if (
        schema := replace(model.schema, encoder=encoder, task=model.schema.task.admitting(rows.labels))
    ) == model.schema:
        return model
    network = copy.copy(model.network)
    network.schema = schema
    setup = replace(model.record.setup, schema=network.schema)
    return replace(model, network=network, record=replace(model.record, setup=setup))


def _starting_point(model: TrainedModel, counts: Array) -> Calibrated:
    """Return the calibration that the new one is pulled toward. `counts` holds the site's rows of each class.

    Models of format 1 still have their class weights in their probabilities, and do not record them.
    """
    calibrated = model.calibrated
    if not model.record.config.get("class_weight") or calibrated.decision:
        return calibrated
    weighted = with_true_risks(None, (1 / (counts + 1)).tolist())
    return replace(calibrated, scaling=calibrated.scaling.then(1, weighted.scaling.bias), decision=weighted.decision)


def _report(old: TrainedModel, new: TrainedModel, outputs: ModelOutputs, rows: Rows) -> dict[str, Any]:
    """Log what has changed on the site's rows, and how the new model does on them. Return the figures to keep."""
    task = new.schema.task
    earlier, summary = (
        replace(old.calibrated, calibration=None),
        part_summary(task, outputs, rows.labels, new.calibrated),
    )
    before = figures(part_summary(task, outputs, rows.labels, earlier), MetricContext(task, earlier, 0.0, exact=False))
    after = figures(summary, MetricContext(task, new.calibrated, 0.0, exact=False))
    what = task.mean_name
    means = before["calibration"]["predicted"], after["calibration"]["predicted"], after["calibration"]["observed"]
    was, now, observed = (format(mean, task.mean_format) for mean in means)
    log.info(
        f"Calibrated on {len(rows):,} rows. Their mean {what} was {was} and is now {now}, against {observed} observed."
    )
    if (own := old.calibrated.calibration) and (
        share := own.is_unfamiliar(outputs.novel, outputs.strangeness(task, earlier.detector)).numpy().mean()
    ):
        log.info(f"{share:.0%} of them were unfamiliar to the model as it was.")
    held_out = {}
    if len(rows) >= FEWEST_ROWS:
        tell_figures(task, after | new.record.remarks, new.record.config, "site's rows")
        held_out = kept_figures(task, summary, after, new.record.config, "site's rows")
    if "epsilon" in new.record.config:
        warn(
            "The new probabilities and thresholds follow from these rows without noise, outside the model's epsilon. "
            "The figures that it keeps on these rows have no noise either."
        )
    return held_out


def _warn_of_few(
    model: TrainedModel,
    settings: Settings,
    promises: Promises,
    calibrated: Calibrated,
    found: Histograms,
    lots: Array,
    labels: Array,
) -> None:
    """Warn of each promise that the rows or groups are too few for. `lots` and `labels` [N] give each row's.

    In regression, only some of the rows set the thresholds. The rows of a group share their lot.
    """
    task = model.schema.task
    share, setting = None if task.keeps_scores else 1.0, uses(task, lots)[1]
    counts = [len(np.unique(lots[setting & (labels == k)])) for k in range(task.conformal_groups)]
    warn_of_too_few(replace(settings, calibration_share=share), task, counts)
    warn_of_unkept(promises, calibrated, found, task, share)
