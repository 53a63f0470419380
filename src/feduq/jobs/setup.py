"""Setting up one federation, from its workers' rows to a coordinator that is ready to train."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from feduq.checkpoints.folder import Checkpoints
from feduq.checkpoints.runs import RunCheckpoints
from feduq.config.settings import Settings
from feduq.data.rows import Rows
from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import Setup, Workers
from feduq.inference.trained_model import TrainedModel
from feduq.jobs.fitting import Fitting
from feduq.jobs.worker_connection import builder, simulated
from feduq.models.network import Network
from feduq.models.posterior import Posterior
from feduq.planning.arguments import Arguments
from feduq.planning.plan import Stored, asked_for, prepare, resolve
from feduq.planning.start_from import start_weights
from feduq.statistics.held_out import HeldOutLoss


def set_up(
    arguments: Arguments,
    settings: Settings,
    worker_rows: Mapping[str, Rows] | Workers,
    checkpoints: Checkpoints | None = None,
    build: Callable[[Setup], Network] | None = None,
) -> Fitting:
    """Make the job's plan, or take that of its checkpoint. `worker_rows` may be the real sites instead.

    `build` is the function with which those make their network, so that the job holds only one.
    """
    build = build or builder(arguments.factory, settings, arguments.variant.link if arguments.variant else None)
    rows = worker_rows if isinstance(worker_rows, Mapping) else {}
    if isinstance(workers := worker_rows, Mapping):
        workers = simulated(rows, build, arguments, settings, checkpoints)
    prefix, store = f"{arguments.variant.identity} " if arguments.variant else "", None
    key, asked = f"{prefix}{settings.seed}", asked_for(settings, arguments.rules)
    stored = Stored.read(checkpoints.plans.get(key, {}) if checkpoints else {}, asked, arguments.checkpoints)
    prepared = prepare(arguments, settings, workers, rows, build, stored)
    plan, running = resolve(arguments, prepared, stored)
    if checkpoints:
        checkpoints.plans[key], real = plan.to_json() | {"asked": asked}, bool(arguments.federation)
        store = RunCheckpoints(checkpoints, settings.seed, workers, prepared.network, plan.setup, real)
        store.check_model(prefix)
        store = store.of(arguments.variant.identity) if arguments.variant else store
    coordinator = Coordinator(
        workers,
        plan.setup,
        prepared.network,
        plan.settings,
        plan.training,
        prepared.row_counts,
        start=start_weights(arguments.start, prepared.network),
        store=store,
        simulated=not arguments.federation,
        aggregator=arguments.aggregator,
        judge=partial(_held_out_losses, plan.setup, workers) if plan.settings.early_stopping else None,
        start_crosses=isinstance(arguments.start, TrainedModel) and arguments.start.posterior.cross,
        title=arguments.variant.name if arguments.variant else None,
    )
    return Fitting(arguments, plan, prepared.summary, coordinator, running, prepared.threshold_rows, store)


def _held_out_losses(setup: Setup, workers: Workers, metered: Workers, posterior: Posterior) -> Tensor | None:
    """Return each member's held-out loss, or None if a site was absent, since a sum without it would seem lowest."""
    absent = workers.remarks.get("absent")
    losses = metered.total(HeldOutLoss(posterior), setup).expand(len(posterior))
    return losses if workers.remarks.get("absent") == absent else None
