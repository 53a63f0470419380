"""The round loop, which every method shares."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from torch import Tensor

from feduq.errors import Diverged, FeduqError, listing, warn
from feduq.federation.dynamic_averaging import DynamicRound
from feduq.federation.early_stopping import best_members, is_checked, keep_best
from feduq.federation.protocol import Assignment, LocalTraining, Setup, TrainRequest, Workers
from feduq.federation.round_average import Averaging, RoundAverage
from feduq.federation.schedules import Schedule
from feduq.federation.server_optimizers import SERVER_SGD
from feduq.federation.traffic import Cost, Metered
from feduq.federation.update_transforms import UpdateNorms, describe_outliers, find_outliers, record_norms
from feduq.models.weight_layout import State
from feduq.progress import bar

# Cross-entropy and standardised regression begin near 1. Weights that give this are lost, though finite.
_HOPELESS_LOSS = 1e6


@dataclass(frozen=True)
class RunSpec:
    """The plan of one training run: who trains what in each round, how, and how the updates are combined."""

    name: str
    schedule: Schedule
    rounds: int
    plan: LocalTraining
    averaging: Averaging
    rate: Callable[[int], float]  # a round's share of the plan's rate
    watch: "Watcher | None" = None
    rate_setting: str = "lr"  # the setting to lower if it diverges
    on_round: "RoundHook | None" = None
    title: str | None = None  # what messages call the run, in place of its name
    judge: Callable[[Workers, State], Tensor | None] | None = None  # the members' held-out losses, for early stopping
    judges_start: bool = False  # the first weights are a model, which no worse round is to replace


@dataclass
class Run:
    """The state of one training run: members, losses and traffic so far."""

    name: str
    members: dict[int, State]
    cost: Cost = field(default_factory=Cost)
    losses: list[float] = field(default_factory=list)
    curve: dict[int, float] = field(default_factory=dict)  # a watcher's figure, by round
    notes: dict[str, Tensor] = field(default_factory=dict)  # what else is gathered over the rounds
    updated: set[int] = field(default_factory=set)  # the members that got an upload
    finished: bool = False
    norms: UpdateNorms = field(default_factory=dict)  # of the workers' updates
    error: FeduqError | None = None  # what it failed with, which the methods that share it fail with too


Watcher = Callable[[Run, int], None]  # called after each round that uploads, with the number of rounds to come
# Called after every round, with a function that gives the members as they are now. True stops the run.
RoundHook = Callable[[Run, Callable[[], dict[int, State]]], bool]


def run_rounds(
    workers: Workers, setup: Setup, spec: RunSpec, run: Run, seed: int, row_counts: Mapping[str, int]
) -> Iterator[Run]:
    """Take `run` through the rounds that it has not had. It is yielded after each, when it can be checkpointed."""
    reported, first = set[str](), len(run.losses)
    if spec.judge and spec.judges_start and spec.rounds and not first:
        losses = spec.judge(metered := Metered(workers), State.stack(list(run.members.values())))
        if losses is not None:
            keep_best(run.members, losses, 0, spec.rounds, run.notes)
        run.cost += metered.cost
    with bar(spec.title or spec.name, spec.rounds - first) as advance:
        for r, assignments in enumerate(islice(spec.schedule, first, spec.rounds), first):
            plan, last = replace(spec.plan, lr_factor=spec.rate(r)), r == spec.rounds - 1
            request = TrainRequest(setup, plan, spec.name, seed, r, last, dict(run.members), tuple(assignments))
            uploaded, dropped = _one_round(workers, request, spec, run, row_counts)
            if dropped - reported:
                warn(
                    f"{spec.title or spec.name}, round {r + 1}: {listing(sorted(dropped - reported))} "
                    "returned NaN or infinity and was left out, as in any later round where it does. "
                    "A lower lr may help."
                )
            reported |= dropped
            advance("" if plan.noise else f"loss {run.losses[-1]:.3f}")
            if spec.watch and (uploaded or request.optional):
                spec.watch(run, spec.rounds - 1 - r)
            # A member that has had no sound upload is still its random start.
            trained = {member: state for member, state in run.members.items() if member in run.updated}
            current = partial(_current_members, request=request, spec=spec, run=run, trained=trained)
            stop = spec.on_round is not None and spec.on_round(run, partial(current, workers))
            metered, judged = Metered(workers), not stop and len(trained) == len(run.members)
            if spec.judge and judged and is_checked(r + 1, spec.rounds):
                losses = spec.judge(metered, State.stack(list(trained.values())))
                if losses is not None and (keep_best(trained, losses, r + 1, spec.rounds, run.notes) or last):
                    run.members, run.finished = best_members(trained, run.notes), True
            if (stop or last) and not run.finished:
                run.members, run.finished = current(metered), True
                run.notes = {name: note for name, note in run.notes.items() if not name.startswith("best ")}
            run.cost += metered.cost
            yield run
            if run.finished:
                return


def _one_round(
    workers: Workers, request: TrainRequest, spec: RunSpec, run: Run, row_counts: Mapping[str, int]
) -> tuple[bool, set[str]]:
    """Train, combine the updates and advance `run`. Return whether any update was sound, and whose were not."""
    metered, average, plan = Metered(workers), RoundAverage(run.members, spec.averaging), request.plan
    dynamic = plan.sync_threshold is not None and DynamicRound(run.notes, spec.averaging, average)
    losses: list[tuple[Assignment, float]] = []
    for reply in dynamic.train(metered, request) if dynamic else metered.train(request):
        average.add(reply)
        losses += zip(reply.assignments, reply.loss.tolist(), strict=True)
    # A private update is mostly noise, divided by the worker's rows.
    norms = ((own.worker, norm) for own, norm in average.screened.norms.items())
    record_norms(run.norms, ((name, norm * (row_counts.get(name, 1) if plan.noise else 1)) for name, norm in norms))
    loss, dropped = spec.averaging.loss(losses), {own.worker for own in average.screened.dropped}
    if loss > _HOPELESS_LOSS or (dropped and not average.aggregators):
        raise _diverged(spec, run, request.round)
    run.members |= average.step(run.notes)
    run.updated |= average.aggregators.keys()
    run.losses.append(loss)
    if plan.moments:
        run.notes["variance"] = average.variance()
    run.cost += metered.cost
    return bool(average.aggregators), dropped


def _current_members(
    workers: Workers, request: TrainRequest, spec: RunSpec, run: Run, trained: dict[int, State]
) -> dict[int, State]:
    """Return the members after that request's round. Weights that the workers have kept to themselves are fetched."""
    if not request.optional and all(own.into is not None for own in request.assignments):
        return trained
    if len(run.losses) != request.round + 1 or run.finished:
        raise FeduqError("In this method the workers keep their weights, so predictor() works only during on_round.")
    fetched = tuple(Assignment(own.worker, own.member, own.member, from_kept=True) for own in request.assignments)
    average = RoundAverage(run.members, spec.averaging)
    for reply in workers.train(replace(request, assignments=fetched, fetch=True)):
        average.add(reply)
    if not average.aggregators:
        raise _diverged(spec, run, request.round)
    return {member: average.member(member) for member in average.aggregators}


def _diverged(spec: RunSpec, run: Run, round_: int) -> Diverged:
    """Make the error for a run that diverged, with advice on the setting to change."""
    plain = spec.averaging.server_optimizer is SERVER_SGD and spec.averaging.server_lr == 1
    setting = spec.rate_setting if plain else f"{spec.rate_setting} or server_lr"
    advice = f"Try a lower learning rate ({setting}), such as a tenth of the present one."
    if outliers := find_outliers(run.norms):
        advice = f"{describe_outliers(outliers)} Try the aggregator median, or a lower learning rate ({setting})."
    return Diverged(
        f"Training diverged in round {round_ + 1} of {spec.title or spec.name}: the loss or the weights are no longer "
        f"usable numbers. {advice}"
    )
