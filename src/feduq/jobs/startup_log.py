"""Logging, before training, how the data was understood and which settings were chosen."""

from dataclasses import replace

from feduq.calibration.sample_size import warn_of_too_few
from feduq.encoders.feature import Feature
from feduq.errors import listing, warn, warn_of_data
from feduq.inference.model_card.promises import new_rows
from feduq.jobs.fitting import Fitting
from feduq.planning.method_choice import only_folds
from feduq.planning.protection import counts_classes
from feduq.progress import log


def log_startup(federation: Fitting) -> None:
    """Log the rows, columns, classes, model and rounds of a job, and warn of what looks like a mistake."""
    s, summary = federation.coordinator.settings, federation.summary
    schema, row_counts, crosses = summary.schema, summary.row_counts, only_folds(federation.arguments, s)
    each = listing(f"{name} {size:,}" for name, size in row_counts.items())
    if s.partition or len(row_counts) > 8:
        each = " to ".join(f"{n:,}" for n in sorted({min(row_counts.values()), max(row_counts.values())})) + " each"
    form = "" if schema.encoder.reads_table and not (s.window or s.text) else f" {schema.encoder}"
    log.info(f"Rows: {sum(row_counts.values()):,}{form}. Workers: {len(row_counts):,} ({each}).")
    for kind, title in (("number", "Numbers"), ("date", "Dates"), ("category", "Categories")):
        if features := [_feature(feature) for feature in schema.features if feature.kind == kind]:
            log.info(f"{title}: {listing(features, 40)}.")
    if backbone := schema.encoder.pretrained:
        tuning = f"with adapters of rank {backbone.lora}" if backbone.lora else "frozen"
        log.info(f"Backbone: {backbone.name}, {tuning}, with {backbone.width:,} features.")
    if holed := [feature.name for feature in schema.features if feature.missing and not s.schema]:
        log.info(f"With missing cells: {listing(holed, 40)}.")
    if summary.dropped:
        log.info(f"Dropped: {listing((f'{name} ({why})' for name, why in summary.dropped.items()), 40)}.")
    given = s.schema or federation.arguments.schema  # its target's mean is not that of these rows
    log.info(schema.task.describe(s.target or "y", summary.class_counts or (None if given else ())))
    if classes := schema.task.define_classes(federation.config, _quoted, sum(row_counts.values())):
        log.info(classes)
    if sentences := schema.encoder.describe(_quoted):
        log.info(" ".join(sentences))
    if s.window and not (summary.order or s.epsilon):
        log.info("If a column gives the time, name it with --time.")
    if schema.encoder.reads_table and len(summary.class_counts) > 6 and not isinstance(schema.classes[0], str):
        log.info("If the target is a quantity, pass --task regression.")
    if s.calibration_share and not s.epsilon:
        held = sum(row_counts.values()) - sum(federation.coordinator.row_counts.values())
        if crosses:
            log.info(f"All rows train and all calibrate, in {s.members} folds, for a coverage of {s.coverage}.")
        else:
            log.info(f"Held out for calibration: {held:,} rows, for a coverage of {s.coverage}.")
        log.info(f"The promise holds for {new_rows(federation.config, 'the training rows', _quoted)}.")
        for own in federation.plan.promises.subgroups:
            log.info(f"Subgroups of {own.column}: {listing(own.values or own.names[:-1], 12)}.")
        if s.sensitivity:
            positive = schema.classes[federation.plan.promises.positive]
            log.info(f"The decision is to find {s.sensitivity:.0%} of the class {positive}.")
        warn_of_too_few(replace(s, calibration_share=None) if crosses else s, schema.task, federation.threshold_rows)
    if s.epsilon and s.delta:
        if s.calibration_share:
            log.info(
                f"Each worker holds out about {s.calibration_share:.0%} of its rows, for a coverage of {s.coverage}."
            )
        else:
            log.info("No rows are held out, so the answers have no status or set.")
        if counts_classes(s):
            warn(f"With the partition {s.partition}, the workers' sizes tell of the classes' counts, outside epsilon.")
        if s.delta * sum(row_counts.values()) >= 1:
            warn(
                f"A delta of {s.delta:g} allows some of the {sum(row_counts.values()):,} rows to leak whole. Lower it."
            )
        if (schema.encoder.mean, schema.encoder.std) == ((0.0,), (1.0,)) and not s.schema:
            log.info("The input is taken as it is. If it is not near 0 ± 1, declare its mean and std with --schema.")
    held_whole = s.holdout_by == "worker"
    if (idle := sorted(row_counts.keys() - federation.coordinator.row_counts)) and not (crosses or held_whole):
        warn_of_data(f"These workers have too few rows to train or were absent, and are left out: {listing(idle)}.")
    if s.warmup >= federation.coordinator.settings.rounds > 0:
        warn(f"A warmup of {s.warmup:g} rounds fills the run, so the rate never peaks or falls. A share is below 1.")
    local = f"local epochs: {s.local_epochs}" if s.local_epochs else f"local steps: {s.local_steps}"
    weights = federation.coordinator.network.layout.trainable
    training = "" if set(s.methods or [s.method]) == {"one-round"} else f" Rounds: {s.rounds:,}; {local}."
    log.info(f"Model: {s.model}, {weights:,} weights.{training}")
    log.info(federation.running)


def _quoted(name: str) -> str:
    return f'"{name}"'


def _feature(feature: Feature) -> str:
    """Return a column's name for the log, with the number of its categories if it has any."""
    if feature.part:
        return f"{feature.name} (only its {listing(own.part for own in (feature, *feature.parts))})"
    if feature.kind != "category":
        return feature.name
    return f"{feature.name} ({len(feature.categories):,}{', and rarer ones merged' if feature.rare else ''})"
