"""Survival: a hazard that is constant within each of about ten intervals, and the risk of an event by the horizon.

Cox's partial likelihood compares rows across sites. This likelihood is a sum over rows, so every method and masks apply
to it unchanged. For sets, statuses and calibration, "event by the horizon" is a classification with weighted rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.calibration.confidence_intervals import auroc_interval
from feduq.calibration.scaling import Scaling, double, logs
from feduq.calibration.statuses import STATUSES, Calibrated
from feduq.data.labels import Label
from feduq.data.rows import Array, Rows
from feduq.errors import FeduqError
from feduq.tasks import event_values, later_inputs
from feduq.tasks.censoring import FEWEST_ROWS, LEAST_FOLLOWED, OUTCOME, censoring_weights, still_followed
from feduq.tasks.classification import Classification, confidence_gaps, recalibrated
from feduq.tasks.concordance import PAIR_SUMS, c_index, pair_sums
from feduq.tasks.life_table import LifeTable
from feduq.tasks.plain_likelihoods import ProportionalHazards
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.survival_presentation import SurvivalPresentation
from feduq.tasks.task import InputColumn, Targets, Task, ratio

_BY_THEN = Classification(classes=(False, True))
_OWN_SHARE = 0.5  # of an interval's own output. It learns more slowly, so that few rows give proportional hazards.
_MOST_EXPECTED = 3.0  # events in an interval, past which a row pulls no harder
_FARTHEST = 30.0  # of a log hazard from its start
_CURVE_POINTS, _RISK_EDGES = 21, np.linspace(-10, 10, 1001)  # of the censoring curve, and of the log-odds


@dataclass(frozen=True)
class Survival(SurvivalPresentation, Task):
    """The task of predicting the time to an event, from rows of which some were censored.

    The first output moves all log hazards, and each other one that of an interval. A sample is the survival curve at
    the `cuts`. A target is a time, whether it ended in an event, and a weight.
    """

    name: Literal["survival"] = "survival"
    classes: tuple[Label, ...] = (False, True)
    horizon: float = 1.0
    cuts: tuple[float, ...] = (0.0, 1.0)  # the ends of the intervals
    log_rates: tuple[float, ...] = (0.0,)  # of each interval, over all rows
    followed: tuple[float, ...] = (1.0, 1.0)  # the chance of being uncensored, at even steps from 0 to the horizon
    censored_values: tuple[str, ...] = ()  # of a table's event under `positive`, by name or by digest
    counts: tuple[int, int] = (0, 0)  # of the events and of all rows, from which the intervals were chosen

    input_findings, labels_are_times = len(later_inputs.FINDINGS), True
    output_meaning, labels_are = "a log hazard ratio, and one more for each interval of time", "other"
    statuses, decisions, scaling_fit, keeps_scores = STATUSES, ("max_error", "sensitivity"), "logistic", True
    own_metrics, revealing_sums = ("by_class", "risk_calibration", "confusion", "by_threshold"), PAIR_SUMS

    def __post_init__(self) -> None:
        """Raise ValueError for intervals that no job makes, so that a site rejects a request with them."""
        rising = self.cuts[:1] == (0,) and (np.diff(self.cuts) > 0).all() and self.horizon in self.cuts[1:]
        if not (rising and len(self.log_rates) + 1 == len(self.cuts) <= 20 and self.followed):
            raise ValueError("the intervals of the hazard do not fit together")

    @classmethod
    def from_targets(cls, targets: Targets) -> Self:
        values = event_values.censored_values(targets)
        table, least = LifeTable.of(targets), targets.settings.min_rows
        cuts = table.cuts(horizon := table.horizon(targets.settings.horizon, least), least)
        # Rounded, so that neither tells of single rows.
        rates, followed = table.log_rates(cuts).round(1), table.followed(np.linspace(0, horizon, _CURVE_POINTS))
        step = min(0.05, max(0.01, least / table.at_risk[0]))
        followed = ((followed / step).round().clip(min=1) * step).clip(max=1).round(3)
        fields = {"cuts": cuts, "log_rates": rates, "followed": followed}
        fields["counts"] = np.array([table.events.sum(), table.at_risk[0]], int)
        lists: dict[str, Any] = {name: tuple(own.tolist()) for name, own in fields.items()}
        return cls(horizon=horizon, censored_values=values, **lists)

    def check_coding(self, rows: Rows, strict: bool) -> None:
        event_values.check_values(rows, self.censored_values, strict)

    def judge_inputs(self, y: Array, columns: Sequence[InputColumn], apart: Array) -> Array:
        return later_inputs.findings(np.abs(y), y > 0, self.horizon, columns, apart)

    def unfit_inputs(self, names: Sequence[str], found: Array) -> dict[str, str]:
        return later_inputs.unfit_inputs(names, found)

    @property
    def outputs(self) -> int:
        return len(self.cuts)

    @property
    def settings(self) -> dict[str, Any]:
        return {"horizon": int(self.horizon) if self.horizon % 1 == 0 else self.horizon}

    @property
    def plain_likelihood(self) -> ProportionalHazards:
        return ProportionalHazards(self.cuts, self.log_rates)

    def cohort(self, y: Array) -> Array:
        if y.dtype == OUTCOME:
            return y
        result = np.empty(len(y), OUTCOME)
        result["time"], result["event"] = times, events = np.abs(y), y > 0
        at = np.append(times.clip(max=self.horizon), self.horizon)
        if len(y) >= FEWEST_ROWS:
            followed = still_followed(times, events, at)
        else:
            followed = np.interp(at, np.linspace(0, self.horizon, len(self.followed)), self.followed)
        result["weight"] = censoring_weights(events | (times >= self.horizon), followed[:-1], followed[-1])
        return result

    def truth(self, y: Array) -> Array:
        return self.cohort(y)

    def encode(self, y: Array) -> Tensor:
        """Times are in horizons. Rounding must not move one across the horizon."""
        truth = self.truth(y)
        times = (truth["time"] / self.horizon).astype(np.float32)
        times = np.where(truth["time"] > self.horizon, times.clip(min=1 + 1e-6), times)
        return torch.from_numpy(np.column_stack([times, truth["event"], truth["weight"]])).float()

    def corrupt(self, targets: Tensor) -> Tensor:
        return torch.column_stack([1 / targets[:, 0].clamp(min=1e-3), targets[:, 1:]])

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the Poisson deviance of each row's events in the intervals: its likelihood, but for a constant.

        A row that outlasts the last interval is censored there.
        """
        cuts, times, events = outputs.new_tensor(self._in_horizons), targets[:, :1], targets[:, 1:2]
        reached = times > cuts[:-1]
        spent = (times.minimum(cuts[1:]) - cuts[:-1]).maximum(1e-2 * cuts.diff())
        expected = self._log_hazards(outputs) + spent.log()  # the logarithm of the events
        capped = expected.clamp(max=math.log(_MOST_EXPECTED))
        happened = events * (times <= cuts[1:])
        return (reached * (capped.exp() * (1 + expected - capped) - happened * (expected + 1))).sum(1)

    def link(self, outputs: Tensor) -> Tensor:
        hazards = self._log_hazards(outputs.double().clamp(-_FARTHEST, _FARTHEST)).exp()
        widths = double(np.diff(self._in_horizons).tolist()).to(outputs.device)
        return F.pad(-(hazards * widths).cumsum(-1), (1, 0)).exp()

    def fisher_information(self, outputs: Tensor) -> Tensor:
        """It is each interval's expected events, had no row been censored."""
        slopes = F.pad(_OWN_SHARE * torch.eye(self.outputs - 1), (1, 0), value=1.0).to(outputs)
        return slopes.T @ (-self.link(outputs).diff().sum(0)[:, None].to(outputs) * slopes)

    def attack_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        away = 1 - 2 * self.class_of(targets).to(outputs)
        return F.pad(away[:, None], (0, self.outputs - 1)).expand_as(outputs)

    def class_probabilities(self, samples: Tensor) -> Tensor:
        return self._by_then(samples).mean(0)

    @property
    def conformal_groups(self) -> int:
        return 2

    def class_of(self, targets: Tensor) -> Tensor:
        return ((targets[:, 0] <= 1) & (targets[:, 1] > 0)).long().cpu()

    def weights_of(self, targets: Tensor) -> Tensor:
        """They are scaled to at most about 1, so that their sum does not pass for more rows than are known."""
        return targets[:, 2].cpu().double() * max(LEAST_FOLLOWED, self.followed[-1])

    def spread(self, samples: Tensor) -> Tensor:
        return _BY_THEN.spread(self._by_then(samples))

    def conformal_scores(self, samples: Tensor, targets: Tensor, scaling: Scaling) -> Tensor:
        return _BY_THEN.conformal_scores(self._by_then(samples), self.class_of(targets), scaling)

    def answer(self, samples: Tensor, calibrated: Calibrated, thresholds: Tensor | None) -> dict[str, Tensor]:
        """Calibration moves the whole curve, by the hazard ratio that gives the calibrated risk."""
        answer, curve = _BY_THEN.answer(self._by_then(samples), calibrated, thresholds), logs(samples.mean(0))
        at, least = self.cuts.index(self.horizon), double(-1e-300)
        factor = logs(answer["probabilities"][:, :1]).minimum(least) / curve[:, at : at + 1].minimum(least)
        return answer | {"risk": answer["probabilities"][:, 1].clone(), "survival": (curve * factor).exp()}

    @property
    def axes(self) -> dict[str, Any]:
        return {"times": np.array(self.cuts)}

    def recalibrate(self, samples: Tensor, targets: Tensor, start: Scaling, weight: float) -> Scaling:
        return recalibrated(self, samples, targets, start, weight)

    def outcome(self, truth: Array) -> Array:
        return np.asarray(truth["event"] & (truth["time"] <= self.horizon), np.int64)

    def truth_weights(self, truth: Array) -> Array:
        return truth["weight"].copy()

    def check_judged(self, truth: Array, origin: str) -> None:
        if not truth["weight"].any():
            raise FeduqError(
                f"The horizon of {self.horizon:g} lies beyond the follow-up of {origin}: no row there was followed so "
                "long without an event. Are the times in the unit of training?"
            )

    def errors(self, prediction: Prediction, truth: Array) -> Array:
        return _BY_THEN.errors(prediction, self.outcome(truth))

    def doubt(self, prediction: Prediction) -> Array:
        return _BY_THEN.doubt(prediction)

    def entropy_position(self, entropy: Tensor) -> Tensor:
        return _BY_THEN.entropy_position(entropy)

    def quality(self, squared_errors: float, rows: float) -> float:
        return _BY_THEN.quality(squared_errors, rows)

    def metric_sums(self, prediction: Prediction, truth: Array) -> dict[str, Any]:
        p, true, weights = present(prediction.probabilities), self.outcome(truth), self.truth_weights(truth)
        log_p, places = logs(torch.from_numpy(p)).numpy(), (np.arange(len(p)), true)
        bins = np.searchsorted(_RISK_EDGES, log_p[:, 1] - log_p[:, 0]) * 2 + true
        sums = {"brier": weights @ (p[:, 1] - true) ** 2, "nll": -weights @ log_p[places]}
        sums |= {"gaps": confidence_gaps(p, true, weights), "squares": np.bincount(true, weights**2, 2).astype(float)}
        sums["risks"] = np.bincount(bins, weights, 2 * len(_RISK_EDGES) + 2).astype(float).reshape(-1, 2).T.copy()
        if (sets := prediction.sets) is not None:
            sums |= {"coverage": weights @ sets[places], "set_size": sets.sum()}
        return sums | pair_sums(truth["time"] / self.horizon, truth["event"], p[:, 1])

    def metrics(self, sums: Mapping[str, Any], rows: int) -> dict[str, Any]:
        """The Brier score is that of the risk alone, as is usual in survival."""
        weights, (others, events) = float(sums["weights"]), sums["risks"]
        result: dict[str, Any] = {own: ratio(sums[own], weights) for own in ("brier", "nll", "coverage") if own in sums}
        result |= {"set_size": ratio(sums["set_size"], rows)} if "set_size" in sums else {}
        result |= {"c_index": c_index(*map(sums.get, PAIR_SUMS))} if PAIR_SUMS[0] in sums else {}  # type: ignore[arg-type]
        auroc = ratio(events @ (others.cumsum() - others / 2), events.sum() * others.sum())
        ends = auroc and auroc_interval(auroc, _variance(auroc, *(sums["risks"].sum(1) ** 2 / sums["squares"])))
        result |= {
            "ece": ratio(np.abs(sums["gaps"]).sum(), weights),
            "auroc": auroc,
            "intervals": {"auroc": ends or None},
        }
        return result | {"baseline": {"brier": ratio(events.sum() * others.sum(), weights**2)}}

    def _by_then(self, samples: Tensor) -> Tensor:
        """Return each sample's probabilities of no event and of one by the horizon, [S, N, 2]."""
        survival = samples[..., self.cuts.index(self.horizon)]
        return torch.stack([survival, 1 - survival], -1)

    def _log_hazards(self, outputs: Tensor) -> Tensor:
        """Return each interval's logarithm of the events in a horizon's time, [..., intervals]."""
        rates = outputs.new_tensor([own + math.log(self.horizon) for own in self.log_rates])
        return rates + outputs[..., :1] + _OWN_SHARE * outputs[..., 1:]

    @cached_property
    def _in_horizons(self) -> list[float]:
        return [own / self.horizon for own in self.cuts]


def _variance(auroc: float, others: float, events: float) -> float:
    """Return the variance of an AUROC over that many rows of each class (Hanley and McNeil 1982)."""
    terms = (events - 1) * (auroc / (2 - auroc) - auroc**2) + (others - 1) * (2 * auroc**2 / (1 + auroc) - auroc**2)
    return (auroc * (1 - auroc) + terms) / (events * others)
