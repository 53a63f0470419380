"""How survival is shown: as a risk by the horizon with its set, and a curve."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from feduq.data.tables.column_names import is_digest
from feduq.errors import listing
from feduq.tasks.class_presentation import ClassPresentation
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.presentation import Figures, positive_labels


class SurvivalPresentation(ClassPresentation):
    """The presentation of answers whose classes are "no event" and "event by the horizon"."""

    horizon: float
    censored_values: tuple[str, ...]
    counts: tuple[int, int]

    own_plots = ()  # type: ignore[assignment]
    unfit_plots = "roc_curves", "histograms", "retention"  # they need to know of every answer whether it is right
    own_figures: ClassVar[Mapping[str, tuple[str, str, bool]]] = {
        "c_index": ("C-index", "C-index, the share of pairs in which the earlier event had the higher risk", True),
        "brier": ("Brier", "Brier score of the risk by the horizon", False),
    }
    observed_name = "Kaplan–Meier"
    promise = 'Its set for "event by the horizon" holds the truth'
    limits = (
        "Anything if censoring depends on the inputs or on the outcome, as when the sickest are lost to follow-up. "
        "Calibration and all figures assume that within a site it does not. Otherwise the risks and the coverage can "
        "be off by several points, and no figure here shows it.",
        "Anything at other times than the horizon. The rest of a survival curve is not calibrated.",
        "The share of rows that will have the event, if another event such as a death can prevent it. That counts as "
        "censoring, so the risk is too high.",
    )

    def columns(self, prediction: Prediction) -> dict[str, Any]:
        columns, times = super().columns(prediction), present(prediction.times).tolist()
        curve = {f"survival_{time:.12g}": own for time, own in zip(times, present(prediction.survival).T, strict=True)}
        shown = {name: own for name, own in columns.items() if name not in ("confidence", "p_False", "p_True")}
        return {"prediction": shown["prediction"], "risk": present(prediction.risk)} | shown | curve

    @property
    def mean_name(self) -> str:
        return f"risk by {self.horizon:g}"

    outcome_name = monitored_name = mean_name

    def explained_names(self, answers: Prediction, config: Mapping[str, Any]) -> list[str]:
        return [f"log-odds of an event by {self.horizon:g}"] * len(answers)

    def answer_kind(self, quoted: Callable[[Any], str]) -> str:
        return f"the time to an event: a survival curve, and the risk of an event by a horizon of {self.horizon:g}"

    def define_classes(self, config: Mapping[str, Any], quoted: Callable[[Any], str], rows: int) -> str:
        values = " or ".join(map(quoted, positive_labels(config))) or "1, yes or true"
        # A model that is trained further keeps the counts of its first rows.
        counted = f", as in {self.counts[0]:,} of {rows:,} rows" * (self.counts[1] == rows)
        others = listing(quoted(own) for own in self.censored_values if not is_digest(own))
        return (
            f"A row had the event where {quoted(config.get('event', 'event'))} is {values}{counted}. All others are "
            f"censored{others and f', such as {others}'}. The answer {quoted(True)} means an event by "
            f"{self.horizon:g}, and {quoted(False)} none by then."
        )

    def describe(self, target: str, counts: Sequence[int] | None) -> str:
        return f"Survival: the risk of an event by a {target} of {self.horizon:g}."

    def against_baseline(self, run: Figures, config: Mapping[str, Any], rows: str) -> tuple[bool, str]:
        own, baseline = run["brier"], run["baseline"]["brier"]
        text = (
            f"The model {'beats' if own < baseline else 'does not beat'} giving every row the Kaplan–Meier risk: its "
            f"Brier score at the horizon is {own:.3f} against {baseline:.3f} on {run['rows']:,} {rows}."
        )
        return own < baseline, text + (f" Its C-index is {run['c_index']:.3f}." if run.get("c_index") else "")
