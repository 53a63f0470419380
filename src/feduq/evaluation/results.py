"""Everything that a comparison found, as the report needs it."""

from dataclasses import dataclass, field
from typing import Any

from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.local_evaluation import MethodResult
from feduq.federation.rounds import Run
from feduq.schema.schema import Schema
from feduq.tasks.task import Task


@dataclass(frozen=True)
class Results:
    """The results of a job. `runs` and `failures` cover all repeats, and the rest is of the first alone."""

    config: dict[str, Any]
    runs: list[dict[str, Any]]
    schema: Schema
    sets: EvaluationSets
    by_method: dict[str, MethodResult]  # with the predictions that the report draws from
    row_counts: dict[str, int]  # training rows, by worker
    class_counts: dict[str, list[int]] = field(default_factory=dict)  # by worker
    dropped: dict[str, str] = field(default_factory=dict)  # a table's columns, with the reason
    training: list[Run] = field(default_factory=list)  # the runs whose test quality was followed
    warnings: list[str] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)  # of all repeats, as in results.json
    left_out: list[dict[str, Any]] = field(default_factory=list)  # of `validate`, as in results.json

    @property
    def subject(self) -> dict[str, Any] | None:
        """The run that a report's first screen is about: the first of a federated method, if there is one.

        Runs that a checkpoint of an earlier release holds lack the figures for it.
        """
        return min(
            (run for run in self.runs if "baseline" in run), key=lambda run: run["method"] == "pooled", default=None
        )

    @property
    def subject_config(self) -> dict[str, Any]:
        """The settings of that run, with what a user's method has changed."""
        return self.config | (self.subject or {}).get("definition", {})

    @property
    def task(self) -> Task:
        return self.schema.task

    @property
    def unfamiliar(self) -> list[str]:
        """The names of the unfamiliar sets, that of the attacked test rows included."""
        return list(dict.fromkeys(name for run in self.runs for name in run["ood"]))
