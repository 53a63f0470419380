"""One `calibrate` from start to end: a site adapts a finished model to its own labelled rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feduq.calibration.promises import Histograms, Promises
from feduq.calibration.sample_size import warn_of_too_few, warn_of_unkept
from feduq.calibration.statuses import Calibrated, with_true_risks
from feduq.config.settings import CALIBRATE_SETTINGS, DECISIONS, FIELDS, READING, Settings, as_config, parse_settings
from feduq.data import sources
from feduq.data.holdout import Holdout, draw_lots
from feduq.data.relabelling import relabelled
from feduq.data.rows import Array, Rows
from feduq.data.tables.column_names import key
from feduq.data.tables.table import Table
from feduq.errors import FeduqError, listing, warn
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.experiment.unseen_rows import unseen_rows
from feduq.inference.batch_prediction import all_outputs
from feduq.inference.local_calibration import calibrate_locally
from feduq.inference.model_outputs import ModelOutputs
from feduq.inference.trained_model import TrainedModel
from feduq.preprocessing.promise_inference import infer_promises
from feduq.progress import log
from feduq.seeds import derive
from feduq.worker.engine import UserCode
from feduq.worker.local_workers import LocalWorkers

_OF_TRAINING = (*READING, *DECISIONS, "min_rows", "workers", "partition", "seed", "group", "worker_column")


def calibrate_at_site(model: TrainedModel, data: Any, given: Mapping[str, Any]) -> TrainedModel:
    """Return the model with its probabilities and thresholds set anew from those rows of `data` that it never saw."""
    record, task = model.record, model.schema.task
    settings = _settings(record.config, given)
    name, rows = _read(model, data, settings)
    parts = [
        part.take(np.flatnonzero(task.class_of(task.encode(part.labels)) >= 0))
        for part in unseen_rows(record, name, rows, settings)
    ]
    if not (parts := [part for part in parts if len(part)]):
        raise FeduqError(f"{rows.origin} has no row that the model did not train on. Pass new rows.")
    joined = Rows.join(rows.origin, parts)
    targets = task.encode(joined.labels)
    counts = task.class_of(targets).bincount(minlength=len(task.classes)).numpy()
    site = LocalWorkers({name: rows}, lambda _: model.network, UserCode())
    promises = infer_promises(site, settings, model.schema, record.class_counts or counts.tolist())
    before = _starting_point(model, counts)
    outputs = all_outputs(model.sampler, before.distance, promises.subgroups, joined)
    split = Holdout(1.0, derive(settings.seed, "calibrate"))
    lots = np.concatenate([draw_lots(str(number), part, split) for number, part in enumerate(parts)])
    calibrated, found = calibrate_locally(task, outputs, targets, lots, before, promises)
    _report(model, calibrated, outputs, joined)
    _warn_of_few(model, settings, promises, calibrated, found, counts)
    config = {name: value for name, value in record.config.items() if name not in DECISIONS}
    config |= {name: value for name, value in as_config(settings).items() if name in DECISIONS}
    remarks = {name: value for name, value in record.remarks.items() if name not in ("withheld", "no_guarantee")}
    remarks["recalibrated_on"] = len(joined)
    return replace(model, record=replace(record, config=config, remarks=remarks), calibrated=calibrated)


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
    if not len(rows := relabelled({name: rows}, settings)[0][name]):
        raise FeduqError(f"{rows.origin} has no labelled rows to calibrate on.")
    EvaluationSets({name: rows}, {}).check(model.schema, "They are left out.")
    model.schema.encoder.warn_of_shifts(rows.x)
    return name, rows


def _starting_point(model: TrainedModel, counts: Array) -> Calibrated:
    """Return the calibration that the new one is pulled toward. `counts` holds the site's rows of each class.

    Models of formats 1 and 2 still have their class weights in their probabilities, and do not record them.
    """
    calibrated = model.calibrated
    if not model.record.config.get("class_weight") or calibrated.decision:
        return calibrated
    weighted = with_true_risks(None, (1 / (counts + 1)).tolist())
    return replace(calibrated, scaling=calibrated.scaling.then(1, weighted.scaling.bias), decision=weighted.decision)


def _report(model: TrainedModel, calibrated: Calibrated, outputs: ModelOutputs, rows: Rows) -> None:
    """Log the mean prediction and the share of unfamiliar rows, before and after."""
    task = model.schema.task
    log.info(f"Calibrated on {len(rows):,} rows.")
    before, after = (task.predict(outputs.samples, own) for own in (model.calibrated, calibrated))
    if before.mean is not None and after.mean is not None:
        means = before.mean.mean(), after.mean.mean(), task.truth(rows.labels).mean()
        log.info("The mean prediction on them was {:.4g} and is now {:.4g}, against {:.4g} observed.".format(*means))
    elif len(task.classes) == 2 and before.probabilities is not None and after.probabilities is not None:
        means = before.probabilities[:, 1].mean(), after.probabilities[:, 1].mean(), task.truth(rows.labels).mean()
        risks = "was {:.1%} and is now {:.1%}, against {:.1%} observed".format(*means)
        log.info(f'The mean risk of "{task.classes[1]}" on them {risks}.')
    if (old := model.calibrated.calibration) and (share := old.is_unfamiliar(outputs.novel, outputs.distances).mean()):
        log.info(f"{share:.0%} of them were unfamiliar to the model as it was.")
    if "epsilon" in model.record.config:
        warn("The new probabilities and thresholds follow from these rows without noise, outside the model's epsilon.")


def _warn_of_few(
    model: TrainedModel,
    settings: Settings,
    promises: Promises,
    calibrated: Calibrated,
    found: Histograms,
    counts: Array,
) -> None:
    """Warn of each promise that the rows are too few for. In regression, only some of them set the thresholds."""
    classes = model.schema.classes
    share = None if classes else 1.0
    setting = counts.tolist() if classes else [sum(map(len, found.distances.by_group()))]
    warn_of_too_few(replace(settings, group=None, calibration_share=share), classes, setting)
    warn_of_unkept(promises, calibrated, found, classes, share)
