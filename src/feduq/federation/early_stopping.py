"""Keeping the members of the round whose held-out loss was lowest, and ending a run that only gets worse."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from feduq.models.weight_layout import State

_GAIN = 0.005  # of the loss, by which an earlier round must beat a later one, whose rate was lower
# A member is given up if it is that much worse after twice its best round. In the first half of a run the rate is so
# high that the loss jumps by more.
_LOST = 0.02
_CHECKS = 8  # at even distances, and a few more in the first rounds, where the loss changes fastest


def is_checked(done: int, rounds: int) -> bool:
    """Return whether the held-out loss is taken after that many of the rounds."""
    early = {math.ceil(rounds * 0.7**power / 4) for power in range(1, _CHECKS - 1)}
    return done in early or done in {math.ceil(rounds * step / _CHECKS) for step in range(2, _CHECKS + 1)}


def keep_best(members: dict[int, State], losses: Tensor, done: int, rounds: int, notes: dict[str, Tensor]) -> bool:
    """Note each member that is at its best after `done` rounds, and return whether all have been given up."""
    for (member, state), loss in zip(members.items(), losses.nan_to_num(math.inf).tolist(), strict=True):
        least, best, lost = notes.get(key := f"best {member}", torch.tensor([math.inf, 0, 0])).tolist()
        if lost:
            continue
        if loss <= least * (1 + _GAIN):
            least, best = min(least, loss), done
            notes |= {f"{key} floats": state.floats.clone(), f"{key} integers": state.integers.clone()}
        lost = loss > least * (1 + _LOST) and done >= max(2 * best, rounds / 2)
        notes[key] = torch.tensor([least, best, lost], dtype=torch.float64)
    return all(notes[f"best {member}"][2] for member in members)


def best_members(members: dict[int, State], notes: dict[str, Tensor]) -> dict[int, State]:
    """Return the members as they were at their best, and take those weights out of the notes."""
    return {
        member: replace(state, **{part: notes.pop(f"best {member} {part}") for part in ("floats", "integers")})
        for member, state in members.items()
    }


def best_round(notes: dict[str, Tensor]) -> int | None:
    """Return the round that the first member of a finished run is from, or None if it is simply the last."""
    return int(notes["best 0"][1]) if "best 0" in notes else None


def exploded(losses: list[float]) -> bool:
    """Return whether the training loss of the last rounds has lost most of what the run had gained."""
    if (width := len(losses) // 10) < 1:
        return False
    means = torch.tensor(losses).unfold(0, width, 1).mean(1)
    return bool(means[-1] - means.min() > max(0.2, 0.5 * float(means[0] - means.min())))
