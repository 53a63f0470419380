"""A job's plan, which a checkpoint stores. `prepare` asks the workers what it must know, and `resolve` chooses."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from feduq.calibration.projection import UNPROJECTED, Projection
from feduq.calibration.promises import Promises
from feduq.checkpoints.migrations import Rules
from feduq.config.settings import DECISIONS, FIELDS, OWN, ResolvedSettings, Settings, as_config
from feduq.data.holdout import Holdout
from feduq.data.rows import Rows
from feduq.data.torch_datasets import DatasetRows
from feduq.errors import FeduqError, JobError, cause, listing, warn
from feduq.federation.protocol import LocalTraining, Noise, Setup, Workers
from feduq.inference.model_files import open_backbone_of
from feduq.inference.trained_model import TrainedModel
from feduq.inference.user_scores import check_scores
from feduq.models.network import Network
from feduq.planning.arguments import Arguments
from feduq.planning.defaults import SKEWED, choose_model, choose_training, model_spec
from feduq.planning.encoding import find_schema, may_take_cnn1d, with_encoding, with_rows_checked
from feduq.planning.holdout import (
    choose_holdout,
    kept_sketch,
    private_holdout,
    share_for,
    takes_sketch,
    with_changes_noticed,
)
from feduq.planning.method_choice import choose_method, only_folds
from feduq.planning.units import by_unit, choose_unit, with_unit
from feduq.preprocessing.promise_inference import infer_promises
from feduq.preprocessing.schema_inference import DataSummary, target_skew
from feduq.schema.schema import Schema
from feduq.statistics.counts import RowSketch, ThresholdRows, TrainingRows
from feduq.statistics.profiles import shared_out
from feduq.statistics.second_moments import projection_for
from feduq.worker.augmentation import check_augment
from feduq.worker.engine import OptimizerFactory
from feduq.worker.engine_choice import choose_engine, choose_precision

# The choices that training depends on, with the settings that may change and that they follow from.
_FOLLOWS = dict.fromkeys(["target_scale", "model"], ("method", "methods")) | {
    "calibration_share": (*DECISIONS, "method", "methods", "members")
}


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


@dataclass(frozen=True)
class Prepared:
    """What the workers told, with the set-up under which they counted their rows."""

    settings: Settings  # with the choices of that set-up
    setup: Setup
    network: Network
    summary: DataSummary
    promises: Promises
    row_counts: dict[str, int]  # of training, for the workers that are able to
    threshold_rows: list[int]  # that set the conformal thresholds, by class
    skew: Callable[[], float]  # the workers tell it once, and only if a choice depends on it


def prepare(
    arguments: Arguments,
    settings: Settings,
    workers: Workers,
    worker_rows: Mapping[str, Rows],
    build: Callable[[Setup], Network],
    stored: Stored,
) -> Prepared:
    """Learn the schema and the promises, give the workers a set-up, and have them count their rows under it."""
    summary, pinned = find_schema(arguments, settings, workers, worker_rows), "pinned" in workers.remarks
    settings = replace(settings, **summary.unit_columns)
    promises = infer_promises(workers, settings, summary.schema, summary.class_counts, arguments.positive)
    skew = cache(lambda: target_skew(workers, summary) if arguments.rules.skew else 0.0)
    settings, setup = _choose_setup(arguments, settings, summary, skew)
    settings = replace(
        settings, **{name: stored.kept[name] for name in ("method", "holdout_by") if name in stored.kept}
    )
    rows, by_units = (
        sum(summary.row_counts.values()),
        choose_unit(arguments, settings, summary.row_counts, True) != "row",
    )
    settings = choose_method(arguments, settings, lambda: build(setup), rows, by_units)
    settings = with_unit(arguments, settings, summary.row_counts)
    if settings.epsilon:
        holdout = private_holdout(arguments, settings, summary, promises, pinned)
    else:
        needed = share_for(promises, workers, settings, summary)
        streamed = any(isinstance(own.x, DatasetRows) for own in worker_rows.values())
        holdout = choose_holdout(arguments, settings, summary, needed, pinned, streamed)
        holdout = by_unit(holdout, arguments, settings, workers, summary)
    settings, setup = replace(settings, calibration_share=holdout.share), replace(setup, holdout=holdout)
    stored.check_choices(settings, arguments.checkpoints)
    if stored.plan:
        setup, name = stored.plan.setup, stored.kept.get("model", settings.model)  # the user's file may have moved
        setup = replace(setup, model=replace(setup.model, name=name))
        open_backbone_of(setup.schema, settings.backbone, settings.device)
    summary = with_rows_checked(replace(summary, schema=setup.schema), settings, worker_rows)
    network = build(setup)
    if network.head is None and not setup.private:
        warn(
            "The model's last linear layer was not found, so distance is taken on its outputs. Name a layer with head."
        )
    setting = ThresholdRows(only_folds(arguments, settings))
    sketches = [RowSketch()] * takes_sketch(setup.holdout, summary.row_counts.values(), bool(workers.roster))
    if has_thresholds := bool(setup.holdout.share and not setup.private):
        workers.ask_ahead([TrainingRows(), setting, *sketches], setup)
    row_counts = _training_rows(workers, setup, summary, network)
    threshold_rows = workers.total(setting, setup).tolist() if has_thresholds else []
    if sketches:
        sums = workers.total(RowSketch(), setup)
        if not stored.plan and (holdout := with_changes_noticed(setup.holdout, arguments, sums)).doubt:
            setup = replace(setup, holdout=holdout)
        summary = replace(summary, sketch=kept_sketch(setup.holdout, arguments, sums))
    return Prepared(settings, setup, network, summary, promises, row_counts, threshold_rows, skew)


def resolve(arguments: Arguments, prepared: Prepared, stored: Stored) -> tuple[Plan, str]:
    """Return the plan, with the choices that a checkpoint has stored, and say why it has its engine and precision."""
    network, rules, own_optimizer = prepared.network, arguments.rules, arguments.user_code.optimizer
    asked = replace(prepared.settings, lr=_own_rate(own_optimizer, network)) if own_optimizer else prepared.settings
    sizes = list(prepared.row_counts.values())
    folds = only_folds(arguments, asked)
    settings = choose_training(asked, sizes, network.schema, bool(own_optimizer), rules, prepared.skew, folds)
    # A loss or a link of the user's may give the outputs another meaning.
    judged = prepared.setup.holdout.share > 0 and not (asked.epsilon or arguments.user_code.loss or network.own_link)
    stops = judged and (asked.rounds is None if asked.early_stopping is None else asked.early_stopping)
    settings = replace(replace(settings, early_stopping=stops), **stored.kept)
    engine, why_engine = choose_engine(settings, network, arguments.user_code, len(sizes))
    if arguments.federation and settings.precision == "auto":
        precision, why_precision = "float32", "since the sites' hardware may differ"
    else:
        precision, why_precision = choose_precision(settings, network, engine)
    why_engine, why_precision = ["as before"] * 2 if stored.settings else [why_engine, why_precision]
    running = f"Engine: {engine}, {why_engine}. Precision: {precision}, {why_precision}."
    settings = replace(settings, engine=engine, precision=precision)
    if plan := stored.plan:
        promises = prepared.promises if stored.changed & set(DECISIONS) else plan.promises
        return replace(plan, settings=settings, setup=prepared.setup, promises=promises), running
    local = replace(settings, optimizer=OWN) if own_optimizer else settings
    return Plan(
        settings=settings,
        setup=prepared.setup,
        training=_local_training(local, prepared.summary, fmean(sizes)),
        promises=prepared.promises,
        stretch=rules.stretch,
        projection=projection_for(network, rules.layers) if rules.projection else UNPROJECTED,
    ), running


def _choose_setup(
    arguments: Arguments, settings: Settings, summary: DataSummary, skew: Callable[[], float]
) -> tuple[Settings, Setup]:
    """Choose the model. Return the settings with that choice, and a set-up that holds no rows out yet."""
    schema = summary.schema
    check_scores(arguments.scores, schema.task.outputs)
    if settings.augment:
        check_augment(settings.augment, schema)
    settings, rows = with_encoding(settings, schema), sum(summary.row_counts.values())

    def suitable_norm() -> str:
        if isinstance(arguments.start, Mapping):
            return "batch" if any(name.endswith("running_mean") for name in arguments.start) else "group"
        return "group" if skew() >= SKEWED else "batch"  # BatchNorm would normalise by a worker's own few classes

    settings = choose_model(settings, schema, rows, may_take_cnn1d(arguments, settings), suitable_norm)
    spec = model_spec(settings, schema.encoder, arguments.rules)
    if isinstance(arguments.start, TrainedModel):
        spec = replace(spec, rowwise=arguments.start.record.setup.model.rowwise)
        settings = replace(settings, norm=settings.norm and ("group" if spec.rowwise else "batch"))
    return settings, Setup(schema, spec, Holdout(0.0, settings.seed), bool(settings.epsilon))


def _local_training(s: ResolvedSettings, summary: DataSummary, mean_size: float) -> LocalTraining:
    """Return the plan of a worker's local training. `mean_size` is the workers' mean number of training rows."""
    rate = min(1.0, s.batch_size / mean_size)
    steps = s.local_steps or (max(1, round((s.local_epochs or 0) / rate)) if s.epsilon else None)
    class_weights = None
    if s.class_weight:
        counts = np.array(summary.class_counts)
        class_weights = tuple((counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist())
    same: dict[str, Any] = {part.name: getattr(s, part.name) for part in fields(LocalTraining) if part.name in FIELDS}
    noise = Noise(rate, math.inf, 0) if s.epsilon else None  # a budget puts its own in its place
    same["sync_threshold"] = None  # a run that averages puts it in
    epochs = None if s.epsilon else s.local_epochs
    return LocalTraining(**same, epochs=epochs, steps=steps, class_weights=class_weights, noise=noise, lr_factor=1.0)


def _training_rows(workers: Workers, setup: Setup, summary: DataSummary, network: Network) -> dict[str, int]:
    """Return the training rows of each worker that has enough, as far as they may be known.

    Under masks the total is shared out by the workers' sizes. That serves the defaults, and each weights itself.
    """
    counts, least = summary.row_counts, network.least_rows
    if workers.roster and not setup.private:
        shares = shared_out([workers.total(TrainingRows(), setup)], list(counts.values()))[:, 0]
        counts = dict(zip(counts, shares.clip(min=least).tolist(), strict=True))
    elif not setup.private:
        counts = workers.by_worker(TrainingRows(), setup)
    if not (able := {name: size for name, size in counts.items() if size >= least}):
        lack = "fewer than the two rows that BatchNorm needs" if network.batch_norms else "no row that is not held out"
        raise FeduqError(f"Every worker has {lack}. Use fewer workers, or a lower calibration_share.")
    return able


def _own_rate(factory: OptimizerFactory, network: Network) -> float:
    """Try out the user's optimiser, and return its learning rate."""
    weights = [weight for weight in network.module.parameters() if weight.requires_grad]
    try:
        groups = factory(weights).param_groups
        if not {id(weight) for group in groups for weight in group["params"]} <= set(map(id, weights)):
            raise ValueError("it steps other parameters than those that it is given")
        return float(groups[0]["lr"])
    except Exception as error:
        raise FeduqError(
            f"optimizer must be sgd, adamw, or a function from a list of parameters to an optimiser ({cause(error)})."
        ) from error
