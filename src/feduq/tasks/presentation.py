"""How a task is shown: its columns in a table of answers, its plots, its numbers and its sentences.

The defaults suit a task whose answers have a `mean` and an interval, and whose headline figure is an error.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from feduq.data.labels import Label, positions
from feduq.data.rows import Array, Index
from feduq.tasks.prediction import Prediction, present

Figures = Mapping[str, Any]  # a run of results.json, or a part of one


class Presentation:
    """What the log, the table of answers, the card, the report and `monitor` ask of a task."""

    name: str
    classes: tuple[Label, ...]

    headline: ClassVar[str]  # the key of the figure that stands for a model's quality
    headline_title: ClassVar[str]  # its name within a sentence
    higher_is_better: ClassVar[bool] = False
    ranking: ClassVar[str | None] = None  # the key of a figure that compares sites more fairly than the headline
    own_plots: ClassVar[tuple[str, ...]] = ()  # which of the report's `LISTED_PLOTS` it has
    unfit_plots: ClassVar[tuple[str, ...]] = ()  # which of the others it lacks
    # Further figures for the tables and the card, by their keys: a short title, a long one, and whether more is better.
    own_figures: ClassVar[Mapping[str, tuple[str, str, bool]]] = {}
    limits: ClassVar[tuple[str, ...]] = ()  # for the card's list of what is not promised

    scale: ClassVar[int] = 1  # by which the headline and mean predictions are multiplied on an axis
    sign: ClassVar[str] = ""  # of the unit that this gives
    mean_format: ClassVar[str] = ".4g"  # of the mean that `mean_name` names
    baseline_answer: ClassVar[str] = "mean"  # what a model without inputs answers
    observed_name: ClassVar[str] = "observed"  # of the mean outcome, beside the mean prediction
    region: ClassVar[str] = "interval"  # what holds the truth with the promised coverage
    regions: ClassVar[tuple[str, str]] = "An interval", "Intervals"  # the same, to open a sentence
    promise: ClassVar[str] = "Its interval holds the true value"
    unbounded: ClassVar[str] = "every interval is infinite"  # what an infinite threshold leads to
    right_and_wrong: ClassVar[tuple[str, str]] = "other answers", "largest errors"
    told_apart: ClassVar[str] = "the largest tenth of the errors from the rest"

    def columns(self, prediction: Prediction) -> dict[str, Any]:
        """Return the columns of a table of answers, by heading. What the model lacks is null."""
        spread = {name: column(prediction, name, pa.float64()) for name in ("std", "lower", "upper")}
        first = {"prediction": present(prediction.mean), "status": column(prediction, "status", pa.string())}
        return first | prediction.scores | spread

    def monitored(self, prediction: Prediction) -> dict[str, Array]:
        """Return what `monitor` follows of each answer, [N] each: a `number`, and there may be a `label`."""
        return {"number": present(prediction.mean)}

    def predicted_classes(self, prediction: Prediction) -> Index:
        """Return each answer's index in `classes`, [N]. It need not be the likeliest class."""
        return positions(present(prediction.labels), self.classes)

    def explained(self, varied: Prediction, answers: Prediction) -> Array:
        """Return the number that an explanation adds up to, for equally many variants of each of the rows in turn."""
        return present(varied.mean)

    def explained_names(self, answers: Prediction, config: Mapping[str, Any]) -> list[str]:
        """Return what that number is for each row."""
        return ["prediction"] * len(answers)

    def answer_text(self, prediction: Prediction, row: int) -> str:
        """Return one answer in a few characters."""
        return f"{present(prediction.mean)[row]:.4g}"

    def show(self, value: float, digits: int = 0) -> str:
        """Return the headline figure or a mean prediction for a sentence. `digits` are those of a percentage."""
        return amount(value)

    def cell(self, value: float) -> str:
        """Return the headline figure for a table whose heading has the `sign`."""
        return amount(value)

    def as_error(self, quality: float) -> float:
        """Return the headline figure in a form of which less is better."""
        return quality

    @property
    def error_title(self) -> str:
        """The name of what `as_error` gives."""
        return self.headline_title

    def observed_interval(self, observed: float, rows: int) -> list[float]:
        """Return the 95% interval of a mean outcome, or nothing if the mean and the rows do not tell it."""
        return []

    def show_intercept(self, intercept: float) -> str:
        """Return a calibration intercept for a table."""
        return amount(intercept)

    def intercept_unit(self, figures: Figures) -> float:
        """Return the size against which a calibration intercept is large or small."""
        return float(figures["baseline"]["rmse"])

    @property
    def mean_name(self) -> str:
        """What the mean prediction in the figures of `calibration` is a mean of."""
        return "prediction"

    @property
    def outcome_name(self) -> str:
        """The same, after the word "predicted"."""
        return "value"

    @property
    def monitored_name(self) -> str:
        """What the `number` of `monitored` is."""
        return "prediction"

    def answer_kind(self, quoted: Callable[[Any], str]) -> str:
        """Say what an answer is, with any label `quoted`."""
        return "a number"

    def define_classes(self, config: Mapping[str, Any], quoted: Callable[[Any], str], rows: int) -> str:
        """Say what the classes stand for, unless they are the user's own labels. `rows` is the job's number of rows."""
        return ""

    def describe(self, target: str, counts: Sequence[int] | None) -> str:
        """Return a sentence on the target. `counts` holds each class's rows, and is None for a declared target."""
        return f"{self.name.capitalize()} of {target}."

    def describe_quality(self, quality: float) -> str:
        """Return the headline figure with its name."""
        return f"{self.headline_title} {self.show(quality, 2)}"

    def baseline_of(self, run: Figures) -> str:
        """Return what the run's baseline answers."""
        return str(run["baseline"].get("answer", self.baseline_answer))

    def against_baseline(self, run: Figures, config: Mapping[str, Any], rows: str) -> tuple[bool, str]:
        """Return whether the model beats its baseline, and a sentence that says so."""
        own, baseline = run[self.headline], run["baseline"][self.headline]
        beats = own > baseline if self.higher_is_better else own < baseline
        figures = f"its {self.headline_title} is {own:.4g} against {baseline:.4g} on {run['rows']:,} {rows}"
        verb = "beats" if beats else "does not beat"
        return beats, f"The model {verb} always answering the {self.baseline_of(run)}: {figures}."

    def describe_errors_when_ok(self, run: Figures) -> str:
        """Return a clause on how good the ok answers are."""
        return f"whose {self.headline_title} is {run['status']['ok'][self.headline]:.4g}"


def positive_labels(config: Mapping[str, Any]) -> list[str]:
    """Return the values that a model's `positive` names."""
    positive = config.get("positive") or ()
    return [positive] if isinstance(positive, str) else [*map(str, positive)]


def amount(value: float) -> str:
    """Format a value in the target's unit, whatever its size."""
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def column(prediction: Prediction, field: str, kind: pa.DataType) -> pa.Array:
    """Return a field of the answers as a column, which is null if they lack it."""
    values = getattr(prediction, field)
    return pa.nulls(len(prediction), kind) if values is None else pa.array(values, kind)
