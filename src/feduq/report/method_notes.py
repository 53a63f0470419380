"""Notes under the main table on what sets a method's row apart from the others."""

from collections.abc import Mapping, Sequence
from typing import Any


def method_notes(runs: Sequence[Mapping[str, Any]], rounds: int, repeats: int) -> list[str]:
    """Say what each of the user's methods changes, which methods were stopped early, and which lack repeats."""
    notes = []
    for method in dict.fromkeys(run["method"] for run in runs):
        own = [run for run in runs if run["method"] == method]
        changes = dict(own[0].get("definition", {}))
        if base := changes.pop("base", None):
            changed = ", ".join(f"{name} = {value}" for name, value in changes.items())
            notes.append(f"{method} is {base} with {changed or 'no change'}.")
        planned = changes.get("rounds", rounds)
        if early := sorted({len(run["rounds"]) for run in own if 0 < len(run.get("rounds", ())) < planned}):
            notes.append(f"{method} was stopped early, after {' or '.join(map(str, early))} of {planned} rounds.")
        if len(own) < repeats:
            notes.append(f"{method} has only {len(own)} of {repeats} repeats.")
    return notes
