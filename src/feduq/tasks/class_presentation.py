"""How a classification is shown: as labels, probabilities and sets, and with its figures in per cent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy

from feduq.calibration.confidence_intervals import wilson_interval
from feduq.calibration.statuses import log_odds
from feduq.data.rows import Array, Index
from feduq.errors import listing
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.presentation import Figures, Presentation, column, positive_labels

_LEVEL = 0.05  # of the one-sided test against the baseline


class ClassPresentation(Presentation):
    """The presentation of answers that are classes."""

    headline, headline_title, higher_is_better, ranking = "accuracy", "accuracy", True, "auroc"
    own_plots, error_title = ("reliability",), "wrong"
    scale, sign, mean_format, baseline_answer = 100, "%", ".1%", "commonest class"
    region, regions = "set", ("A set of labels", "Sets of labels")
    promise, unbounded = "Its set of plausible labels holds the true one", "every set holds every label"
    right_and_wrong, told_apart = ("right answers", "wrong answers"), "wrong answers from right ones"

    def columns(self, prediction: Prediction) -> dict[str, Any]:
        labels, predicted = label_array(self.classes), self.predicted_classes(prediction)
        p, sets = present(prediction.probabilities), pa.nulls(len(prediction), pa.list_(labels.type))
        if (held := prediction.sets) is not None:
            sets = pa.ListArray.from_arrays(np.append(0, held.sum(1).cumsum()), labels.take(held.nonzero()[1]))
        return {
            "prediction": labels.take(predicted),
            "confidence": p[np.arange(len(p)), predicted],
            "status": column(prediction, "status", pa.string()),
            "set": sets,
            **prediction.scores,
            **{f"p_{label}": own for label, own in zip(self.classes, p.T, strict=True)},
        }

    def monitored(self, prediction: Prediction) -> dict[str, Array]:
        return {"label": self.predicted_classes(prediction), "number": present(prediction.probabilities)[:, -1]}

    def explained(self, varied: Prediction, answers: Prediction) -> Array:
        """It is the log-odds of the second of two classes, or of the class that the row is given."""
        classes = self._explained_classes(answers).repeat(len(varied) // len(answers))
        return log_odds(present(varied.probabilities), classes).numpy()

    def explained_names(self, answers: Prediction, config: Mapping[str, Any]) -> list[str]:
        joined = " or ".join(positive_labels(config))
        return [f"log-odds of {joined or self.classes[own]}" for own in self._explained_classes(answers).tolist()]

    def _explained_classes(self, answers: Prediction) -> Index:
        return np.ones(len(answers), np.int64) if len(self.classes) == 2 else self.predicted_classes(answers)

    def answer_text(self, prediction: Prediction, row: int) -> str:
        return str(present(prediction.labels)[row])

    def show(self, value: float, digits: int = 0) -> str:
        return f"{value:.{digits}%}"

    def cell(self, value: float) -> str:
        return f"{100 * value:z.2f}"

    def as_error(self, quality: float) -> float:
        return 1 - quality

    def observed_interval(self, observed: float, rows: int) -> list[float]:
        return wilson_interval(observed, rows)

    def show_intercept(self, intercept: float) -> str:
        return f"{intercept:z.2f}"

    def intercept_unit(self, figures: Figures) -> float:
        return 1.0  # in log-odds

    @property
    def mean_name(self) -> str:
        return f'risk of "{self.classes[1]}"' if len(self.classes) == 2 else "confidence"

    outcome_name = mean_name

    @property
    def monitored_name(self) -> str:
        return f'probability of "{self.classes[-1]}"'

    def answer_kind(self, quoted: Callable[[Any], str]) -> str:
        return f"one of {len(self.classes):,} classes: {listing(map(quoted, self.classes), 30)}"

    def define_classes(self, config: Mapping[str, Any], quoted: Callable[[Any], str], rows: int) -> str:
        joined = listing(map(quoted, positive_labels(config)), 30)
        return joined and f"Class 1 stands for {joined}, and class 0 for all other values."

    def describe(self, target: str, counts: Sequence[int] | None) -> str:
        counted = [f"{label} ({count:,})" for label, count in zip(self.classes, counts or (), strict=False)]
        return f"Classes: {listing(counted or self.classes, 12)}."

    def against_baseline(self, run: Figures, config: Mapping[str, Any], rows: str) -> tuple[bool, str]:
        """Accuracy must be higher by McNemar's exact test.

        A decision that is meant to favour a rare class gives accuracy up, so it is judged by its AUROC.
        """
        if "answer" in run["baseline"]:
            return super().against_baseline(run, config, rows)
        on = f"on {run['rows']:,} {rows}"
        label, commonest = max(run["classes"].items(), key=lambda item: item[1]["rows"])
        if favours_a_class(config) and run["auroc"] is not None:
            beats = (run["intervals"]["auroc"] or [run["auroc"]])[0] > 0.5
            verb = "beats" if beats else "does not clearly beat"
            return beats, f"The model {verb} guessing: its AUROC is {run['auroc']:.2f} against 0.50 {on}."
        lost = commonest["rows"] - rows_found(commonest)
        gained = sum(map(rows_found, run["classes"].values())) - rows_found(commonest)
        beats = bool(scipy.stats.binom.sf(gained - 1, gained + lost, 0.5) < _LEVEL)
        verb = "beats" if beats else "does not clearly beat" if gained > lost else "does not beat"
        figures = f"its accuracy is {run['accuracy']:.1%} against {run['baseline']['accuracy']:.1%} {on}"
        return beats, f'The model {verb} always answering the commonest class, "{label}": {figures}.'

    def describe_errors_when_ok(self, run: Figures) -> str:
        errors = [f'"{k}" {own["ok_error"]:.0%}' for k, own in run["classes"].items() if own["ok_error"] is not None]
        by_class = f" (by predicted class: {listing(errors)})" if len(run["classes"]) <= 4 else ""
        return f"and {1 - run['status']['ok']['accuracy']:.1%} of those are wrong{by_class}"


def favours_a_class(config: Mapping[str, Any]) -> bool:
    """Return whether the decision gives accuracy up to find more of a class."""
    return bool(config.get("class_weight") or config.get("sensitivity"))


def rows_found(own: Figures) -> int:
    """Return the number of a class's rows that were found."""
    return round((own["recall"] or 0) * own["rows"])


def label_array(classes: Sequence[Any]) -> pa.Array:
    """Return the classes in their own type. Whole numbers past 64 bits become text."""
    labels = np.array(classes)
    return pa.array(labels) if labels.dtype.kind in "biuf" else text_array(classes)


def text_array(values: Iterable[Any]) -> pa.Array:
    """Return the values as text. A name from the file system may hold bytes that are no UTF-8, which are escaped."""
    return pa.array([str(value).encode(errors="backslashreplace").decode() for value in values], pa.string())
