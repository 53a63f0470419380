"""Setting up one federation, from its workers' rows to a coordinator that is ready to train."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from feduq.checkpoints.folder import FORMAT, Checkpoints
from feduq.checkpoints.runs import RunCheckpoints
from feduq.config.settings import FIELDS, OWN, ResolvedSettings, Settings
from feduq.data.holdout import Holdout
from feduq.data.rows import Rows
from feduq.encoders.array import holds_signals
from feduq.errors import FeduqError, cause, warn
from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import LocalTraining, Noise, Setup, Workers
from feduq.inference.trained_model import TrainedModel
from feduq.inference.user_scores import check_scores
from feduq.jobs.fitting import Fitting
from feduq.jobs.resume_check import check_choices
from feduq.jobs.worker_connection import builder, simulated
from feduq.models.network import Network
from feduq.planning.arguments import Arguments
from feduq.planning.default_optimizers import SKEWED, choose_optimizers
from feduq.planning.defaults import choose_model, choose_training, model_spec
from feduq.planning.encoding import find_schema, may_take_cnn1d, with_encoding
from feduq.planning.holdout import choose_holdout, private_holdout, share_for
from feduq.planning.start_from import start_weights
from feduq.preprocessing.promise_inference import infer_promises
from feduq.preprocessing.schema_inference import DataSummary, target_skew
from feduq.statistics.counts import ThresholdRows, TrainingRows
from feduq.statistics.profiles import shared_out
from feduq.worker.augmentation import check_augment
from feduq.worker.engine import OptimizerFactory
from feduq.worker.engine_choice import choose_engine, choose_precision


def set_up(
    arguments: Arguments,
    settings: Settings,
    worker_rows: Mapping[str, Rows] | Workers,
    checkpoints: Checkpoints | None = None,
    build: Callable[[Setup], Network] | None = None,
) -> Fitting:
    """Find the schema, build the network and resolve the settings. `worker_rows` may be the real sites instead.

    `build` is the function with which those make their network, so that the job holds only one.
    """
    build = build or builder(arguments.factory, settings, arguments.variant.link if arguments.variant else None)
    own_optimizer = arguments.user_code.optimizer
    workers = (
        simulated(worker_rows, build, arguments.user_code, settings, checkpoints)
        if isinstance(worker_rows, Mapping)
        else worker_rows
    )
    began = checkpoints.format if checkpoints else FORMAT  # a resumed job keeps the choices of its format
    summary = find_schema(arguments, settings, workers, worker_rows if isinstance(worker_rows, Mapping) else {}, began)
    promises = infer_promises(workers, settings, summary.schema, summary.class_counts, arguments.positive)
    pinned = "pinned" in workers.remarks
    if settings.epsilon:
        holdout = private_holdout(arguments, settings, summary, promises, began, pinned)
    else:
        holdout = choose_holdout(arguments, settings, summary, share_for(promises, workers, settings, summary), pinned)
    skew = cache(lambda: target_skew(workers, summary) if began >= 3 else 0.0)
    settings, setup = _choose_setup(arguments, settings, summary, holdout, began, skew)
    if checkpoints:
        check_choices(checkpoints, settings, _prefix(arguments))
    network = build(setup)
    if network.head is None and not setup.private:
        warn(
            "The model's last linear layer was not found, so distance is taken on its outputs. Name a layer with head."
        )
    if own_optimizer:
        settings = replace(settings, lr=_own_rate(own_optimizer, network))
    if has_thresholds := bool(setup.holdout.share and not setup.private):
        workers.ask_ahead([TrainingRows(), ThresholdRows()], setup)
    row_counts = _able_to_train(network, _training_rows(workers, setup, summary, network))
    if began >= 3 and not own_optimizer:
        settings = choose_optimizers(settings, list(row_counts.values()), summary.schema, skew)
    resolved = choose_training(settings, list(row_counts.values()), summary.schema, bool(own_optimizer), began)
    resolved, running = _how_to_run(arguments, resolved, network, len(row_counts), checkpoints)
    plan = _plan(replace(resolved, optimizer=OWN) if own_optimizer else resolved, summary, fmean(row_counts.values()))
    # A site keeps its state for a few rounds only, and a private round that is lost stays charged.
    every_round = bool(arguments.federation) or setup.private
    store = RunCheckpoints(checkpoints, settings.seed, workers, network, every_round) if checkpoints else None
    if store:
        store.check_model(_prefix(arguments))
    store = store.of(arguments.variant.identity) if store and arguments.variant else store
    coordinator = Coordinator(
        workers,
        setup,
        network,
        resolved,
        plan,
        row_counts,
        start=start_weights(arguments.start, network),
        store=store,
        simulated=not arguments.federation,
        aggregator=arguments.aggregator,
        title=arguments.variant.name if arguments.variant else None,
    )
    threshold_rows = workers.total(ThresholdRows(), setup).tolist() if has_thresholds else []
    return Fitting(arguments, summary, coordinator, running, promises, threshold_rows, store, began)


def _choose_setup(
    arguments: Arguments,
    settings: Settings,
    summary: DataSummary,
    holdout: Holdout,
    began: int,
    skew: Callable[[], float],
) -> tuple[Settings, Setup]:
    """Choose the model. Return the settings with that choice and the held-out share, and the workers' set-up."""
    schema = summary.schema
    check_scores(arguments.scores, schema.task.outputs)
    if settings.class_weight and not schema.classes:
        raise FeduqError("class_weight needs classes, but the target is a quantity.")
    if settings.augment:
        check_augment(settings.augment, schema)
    settings = with_encoding(settings, schema)

    def suitable_norm() -> str:
        if isinstance(arguments.start, Mapping):
            return "batch" if any(name.endswith("running_mean") for name in arguments.start) else "group"
        return "group" if skew() >= SKEWED else "batch"  # BatchNorm would normalise by a worker's own few classes

    if settings.model == "auto" and holds_signals(schema.encoder) and not may_take_cnn1d(arguments, settings, began):
        settings = replace(settings, model="mlp")
    settings = choose_model(settings, schema, sum(summary.row_counts.values()), suitable_norm)
    spec = replace(model_spec(settings), frozen_base=began >= 2, time_parts=2 if schema.encoder.kind == "window" else 1)
    if isinstance(arguments.start, TrainedModel):
        spec = replace(spec, rowwise=arguments.start.record.setup.model.rowwise)
        settings = replace(settings, norm=settings.norm and ("group" if spec.rowwise else "batch"))
    setup = Setup(schema, spec, replace(holdout, top_up=holdout.top_up and began >= 3), bool(settings.epsilon))
    return replace(settings, calibration_share=setup.holdout.share), setup


def _how_to_run(
    arguments: Arguments, settings: ResolvedSettings, network: Network, workers: int, checkpoints: Checkpoints | None
) -> tuple[ResolvedSettings, str]:
    """Choose the engine and the precision, or keep those that a checkpoint began with. Also say why, in words."""
    prefix, chosen = _prefix(arguments), checkpoints.chosen if checkpoints else {}
    if resumed := f"{prefix}engine" in chosen:
        settings = replace(settings, engine=chosen[f"{prefix}engine"], precision=chosen[f"{prefix}precision"])
    engine, why_engine = choose_engine(settings, network, arguments.user_code, workers)
    if arguments.federation and settings.precision == "auto":
        precision, why_precision = "float32", "since the sites' hardware may differ"
    else:
        precision, why_precision = choose_precision(settings, network, engine)
    if resumed:
        why_engine = why_precision = "as before"
    chosen |= {f"{prefix}engine": engine, f"{prefix}precision": precision}
    running = f"Engine: {engine}, {why_engine}. Precision: {precision}, {why_precision}."
    return replace(settings, engine=engine, precision=precision), running


def _prefix(arguments: Arguments) -> str:
    """Return what tells a variant's choices in a checkpoint from those of the job."""
    return f"{arguments.variant.identity} " if arguments.variant else ""


def _plan(s: ResolvedSettings, summary: DataSummary, mean_size: float) -> LocalTraining:
    """Return the plan of a worker's local training. `mean_size` is the workers' mean number of training rows."""
    rate = min(1.0, s.batch_size / mean_size)
    steps = s.local_steps or (max(1, round((s.local_epochs or 0) / rate)) if s.epsilon else None)
    class_weights = None
    if s.class_weight:
        counts = np.array(summary.class_counts)
        class_weights = tuple((counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist())
    same: dict[str, Any] = {part.name: getattr(s, part.name) for part in fields(LocalTraining) if part.name in FIELDS}
    noise = Noise(rate, math.inf, 0) if s.epsilon else None  # a budget puts its own in its place
    own: dict[str, Any] = {
        "epochs": None if s.epsilon else s.local_epochs,
        "steps": steps,
        "class_weights": class_weights,
        "noise": noise,
        "sync_threshold": None,  # a run that averages puts it in
    }
    return LocalTraining(**same | own, lr_factor=1.0)


def _training_rows(workers: Workers, setup: Setup, summary: DataSummary, network: Network) -> dict[str, int]:
    """Return the number of rows that each worker trains on, as far as it may be known.

    Under masks the total is shared out by the workers' sizes. That serves the defaults, and each weights itself.
    """
    if setup.private:
        return summary.row_counts
    if not workers.roster:
        return workers.by_worker(TrainingRows(), setup)
    shares = shared_out([workers.total(TrainingRows(), setup)], list(summary.row_counts.values()))[:, 0]
    return dict(zip(summary.row_counts, shares.clip(min=network.least_rows).tolist(), strict=True))


def _able_to_train(network: Network, row_counts: dict[str, int]) -> dict[str, int]:
    """Return the row counts of the workers that have enough rows to train, and refuse a job that has none."""
    least = network.least_rows
    able = {name: size for name, size in row_counts.items() if size >= least}
    lack = "fewer than the two rows that BatchNorm needs" if network.batch_norms else "no row that is not held out"
    if not able:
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
