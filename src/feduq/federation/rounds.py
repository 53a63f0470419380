"""The round loop, which every method shares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from torch import Tensor

from feduq.errors import Diverged, listing, warn
from feduq.federation.averaging import Average, Averaging
from feduq.federation.dynamic_averaging import DynamicRound
from feduq.federation.outlier_updates import UpdateNorms, record_norms, sentence, standing_out
from feduq.federation.protocol import LocalTraining, Setup, TrainRequest, Workers
from feduq.federation.schedules import Schedule
from feduq.federation.traffic import Cost, Metered
from feduq.models.weight_layout import State
from feduq.progress import bar

# Cross-entropy and standardised regression begin near 1. Weights that give this are lost, though finite.
_HOPELESS_LOSS = 1e6


@dataclass(frozen=True)
class RunSpec:
    """What a run does."""

    name: str
    schedule: Schedule
    rounds: int
    plan: LocalTraining
    rate: Callable[[int], float]  # a round's share of the plan's rate
    watch: "Watcher | None" = None


@dataclass
class Run:
    """What came of it."""

    name: str
    members: dict[int, State]
    cost: Cost = field(default_factory=Cost)
    losses: list[float] = field(default_factory=list)
    curve: dict[int, float] = field(default_factory=dict)  # a watcher's figure, by round
    notes: dict[str, Tensor] = field(default_factory=dict)  # what else is gathered over the rounds
    updated: set[int] = field(default_factory=set)  # the members that got an upload
    finished: bool = False
    norms: UpdateNorms = field(default_factory=dict)  # of the workers' updates


Watcher = Callable[[Run, int], None]  # called after each round that uploads, with the number of rounds to come


def run_rounds(
    workers: Workers, setup: Setup, spec: RunSpec, run: Run, averaging: Averaging, seed: int
) -> Iterator[Run]:
    """Take `run` through the rounds that it has not had. After each it is whole, and is yielded."""
    reported: set[str] = set()
    first = len(run.losses)
    with bar(spec.name, spec.rounds - first) as advance:
        for r, assignments in enumerate(islice(spec.schedule, first, spec.rounds), first):
            metered = Metered(workers)
            plan = replace(spec.plan, lr_factor=spec.rate(r))
            starts = {
                assignment.member: run.members[assignment.member]
                for assignment in assignments
                if not assignment.from_kept
            }
            last = r == spec.rounds - 1
            request = TrainRequest(setup, plan, spec.name, seed, r, last, starts, tuple(assignments))
            average, losses = Average(run.members, averaging), list[tuple[str, float]]()
            dynamic = plan.sync_threshold is not None and DynamicRound(run.members, run.notes, averaging, average)
            for reply in dynamic.train(metered, request) if dynamic else metered.train(request):
                average.add(reply)
                losses += zip([assignment.worker for assignment in reply.assignments], reply.loss.tolist(), strict=True)
            new, loss = average.members(), averaging.loss(losses)
            record_norms(run.norms, average.norms.values())
            if loss > _HOPELESS_LOSS or (average.left_out and not new):
                raise _diverged(run, r)
            if fresh := {name for names in average.left_out.values() for name in names} - reported:
                warn(
                    f"{spec.name}, round {r + 1}: {listing(sorted(fresh))} returned NaN or infinity and "
                    "was left out, as in any later round where it does. A lower lr may help."
                )
                reported |= fresh
            run.members |= new
            run.updated |= new.keys()
            run.losses.append(loss)
            if plan.moments:
                run.notes["variance"] = average.variance(min(new))
            if last:  # a member whose every upload was left out is still its random start
                run.members = {member: state for member, state in run.members.items() if member in run.updated}
            run.cost += metered.cost
            run.finished = last
            advance("" if plan.noise else f"loss {loss:.3f}")
            if spec.watch and (new or dynamic):
                spec.watch(run, spec.rounds - 1 - r)
            yield run


def _diverged(run: Run, round_: int) -> Diverged:
    setting = "swag_lr" if run.name.startswith("swag") else "lr"
    advice = f"Try a lower learning rate ({setting}), such as a tenth of the present one."
    if suspects := standing_out(run.norms):
        advice = f"{sentence(suspects)} Try the aggregator median, or a lower learning rate ({setting})."
    return Diverged(
        f"Training diverged in round {round_ + 1} of {run.name}: the loss or the weights are no longer "
        f"usable numbers. {advice}"
    )
