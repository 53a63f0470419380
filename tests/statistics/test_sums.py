"""Every registered statistic adds up: its sum over any split of the rows is the statistic of all rows."""

from dataclasses import fields, is_dataclass
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import patients
from torch import nn

import feduq
from feduq.calibration.conformal import Histogram
from feduq.calibration.projection import Projection
from feduq.calibration.promises import Promises
from feduq.calibration.scaling import SLOPES
from feduq.calibration.unit_weights import ONE
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.rows import Rows
from feduq.data.tables.windows import windowed
from feduq.deploy.coordinator.reply_validation import check_reply
from feduq.errors import FeduqError
from feduq.evaluation.run_sums import RunSums
from feduq.federation.queries import Statistic, add
from feduq.inference.predictor import unwrap
from feduq.models.posterior import Posterior
from feduq.statistics.counts import decode_labels
from feduq.statistics.held_out import (
    AnswerCounts,
    LatestScores,
    LogLossDerivatives,
    SlopeDerivatives,
    StandardisedErrors,
)
from feduq.statistics.input_findings import InputFindings
from feduq.statistics.moments import (
    InputMoments,
    MomentSums,
    TargetHistogram,
    TargetMoments,
    TargetSpread,
    pooled_moments,
)
from feduq.statistics.private_release import PrivateRelease
from feduq.statistics.profiles import ProfileCounts
from feduq.statistics.registry import QUERIES
from feduq.statistics.second_moments import FoldSums
from feduq.statistics.site_coding import CodingVotes
from feduq.statistics.validation_sums import ValidationSums
from feduq.statistics.window_sums import WindowSums
from feduq.worker.engine import UserCode
from feduq.worker.local_workers import LocalWorkers

ROWS = 100
# Each row is its own group, and so is held out at whichever worker it is.
FRAME = patients(ROWS).assign(person=np.arange(ROWS), city=lambda frame: frame["age"] % 4)
READ = {"group": "person", "categorical": "city", "subgroups": "smoker,age:50"}
# The comparisons of `ValidationSums` are each worker's own, and the rest of it is `EvaluationSums`.
# `TargetSpread` measures the split itself, `ProfileCounts`, `CodingVotes` and `InputFindings` count workers, and
# `PrivateRelease` has noise. `WindowSums` takes the rows of a log, which its own test divides by their series.
BY_WORKER = (ValidationSums, TargetSpread, ProfileCounts, CodingVotes, InputFindings, PrivateRelease, WindowSums)
STATISTICS = [kind for kind in QUERIES.values() if issubclass(kind, Statistic) and kind not in BY_WORKER]
OF_FOLDS = (FoldSums, LatestScores)
OF_QUANTITIES = (TargetMoments, TargetHistogram, StandardisedErrors)
OF_CLASSES = (SlopeDerivatives, LogLossDerivatives, AnswerCounts)


def network(input_shape, outputs):
    return nn.Sequential(nn.Linear(*input_shape, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, outputs))


@cache
def trained(target):
    predictor = feduq.fit(
        network, [FRAME], target=target, **READ, method="swag", samples=2, rounds=2, calibration_share=0.6
    )
    return unwrap(predictor), sources.read(FRAME, "", parse_settings({"target": target, **READ}), labelled=True)


def example(kind, model):
    """The statistic with arguments that suit the model. A new statistic's fields get their values here."""
    encoder, classes, calibration = model.schema.encoder, model.schema.classes, model.calibrated.calibration
    arguments = {
        "encoder": encoder,
        "column": "person",
        "columns": ("city", "smoker"),
        "centre": (3.0,) * (encoder.channels if kind is InputMoments else 1),
        "posterior": Posterior(model.posterior.draws, cross=True) if kind in OF_FOLDS else model.posterior,
        "member": Posterior(model.posterior.members),
        "projection": Projection(4, tuple(encoder.category_spans[-1:])),
        "states": model.posterior.draws,
        "edges": torch.tensor([0.0, 40, 75, 2000, 19_000])
        .double()
        .expand(1 if kind is TargetHistogram else encoder.channels, -1)
        .contiguous(),
        "share": 1.0,
        "seed": 0,
        "folds": 3,
        "cross": True,
        "scaling": calibration.scaling,
        "promises": Promises(0.9, bool(classes), 0.05, calibration.subgroups, sensitivity=0.8 if classes else None),
        "subgroups": calibration.subgroups,
        "task": model.schema.task,
        "slopes": SLOPES,
        "biases": True,
        "max_error": 0.2,
        "calibrated": model.calibrated,
        "error_cutoff": 0.5,
        "digests": None,
        "labels": None,
        "terms": (0, 1),
        "estimates": torch.tensor([0.1, -0.2, 0.3]).double(),
        "clustered": True,
        "masked": False,
        "unsigned": False,
    }
    return kind(**{field.name: arguments[field.name] for field in fields(kind)})


def assert_same(got, expected):
    if isinstance(
        expected, Histogram
    ):  # a row's score is the same in any batch up to rounding, which may cross an edge
        for a, b in zip(got.tallies(), expected.tallies(), strict=True):
            np.testing.assert_allclose(*(own.bins.repeat(own.weights // ONE) for own in (a, b)), atol=1)
    elif is_dataclass(expected):
        # A column is shuffled within each worker, so only the loss of the rows as they are is the same.
        plain = [
            vars(own) | {"losses": {k: v[0] for k, v in own.losses.items()}} if isinstance(own, RunSums) else vars(own)
            for own in (got, expected)
        ]
        assert_same(*plain)
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for name in expected:
            assert_same(got[name], expected[name])
    else:
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize(
    ("kind", "target"),
    [
        (kind, target)
        for kind in STATISTICS
        for target in ("outcome", "weight")
        if kind not in (OF_CLASSES if target == "weight" else OF_QUANTITIES)
    ],
)
@settings(max_examples=8)
@given(owners=st.lists(st.integers(0, 5), min_size=ROWS, max_size=ROWS))
def test_the_sum_over_any_split_equals_the_statistic_of_all_rows(kind, target, owners):
    model, rows = trained(target)
    statistic, setup = example(kind, model), None if kind.row_set == "all" else model.record.setup
    parts = {str(owner): rows.take(np.flatnonzero(np.equal(owners, owner))) for owner in set(owners)}
    split, whole = (LocalWorkers(own, lambda _: model.network, UserCode()) for own in (parts, {"all": rows}))
    expected, zero = whole.total(statistic, setup), statistic.zero(setup and model.network)
    assert_same(split.total(statistic, setup), expected)
    assert_same(add(zero, expected), expected)
    with pytest.raises(AssertionError):  # the rows do show in it
        assert_same(zero, expected)
    for reply in split.by_worker(statistic, setup).values():
        check_reply(reply, zero)  # as a coordinator of real sites would


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_the_window_sums_of_a_split_by_series_equal_those_of_all_rows():
    line = np.arange(330)
    frame = patients(330).assign(outcome=line % 2, person=line // 33, seen=np.datetime64("2024-01-01") + line // 3)
    read = {"target": "outcome", "group": "person", "window": 4}
    model = unwrap(feduq.fit("auto", [frame], **read, method="global", rounds=1, width=4))
    rows = windowed(sources.read(frame, "", parse_settings(read), labelled=True), parse_settings(read), split=False)
    sets = {str(part): rows.take(np.flatnonzero(rows.groups % 3 == part)) for part in range(3)}
    split, whole = (LocalWorkers(own, None, UserCode()) for own in (sets, {"all": rows}))
    statistic = WindowSums(model.schema.encoder.without_bins())  # the factors come from a sample of each worker's
    expected = whole.total(statistic)
    assert_same(split.total(statistic), expected)
    assert_same(add(statistic.zero(None), expected), expected)
    assert expected.counts[0, 0].sum() == 10 * 30
    assert expected.steps.sum(1).tolist() == [10 * 10, 10 * 30, 10 * 9]
    for reply in split.by_worker(statistic).values():
        check_reply(reply, statistic.zero(None))


@given(st.sampled_from([0, 1, 1e4, 1e9, -1e13]), st.integers(1, 29), st.integers(0, 99))
def test_pooled_moments_are_numpys_however_far_the_mean_is_from_zero(offset, cut, seed):
    y = offset + np.random.default_rng(seed).standard_normal(30)
    parts = {
        name: Rows("", np.zeros((len(part), 1)), part) for name, part in zip("ab", np.split(y, [cut]), strict=True)
    }
    count, mean, std = pooled_moments(LocalWorkers(parts, None, UserCode()), TargetMoments())
    assert (count.item(), mean.item(), std.item()) == pytest.approx((30, y.mean(), (y - offset).std()), rel=1e-8)


@pytest.mark.parametrize("text", ["[1]", "null", "NaN", "{"])
def test_a_label_that_no_row_can_have_is_refused(text):
    with pytest.raises(FeduqError, match="neither a text nor"):
        decode_labels({text: 5})


def test_a_reply_with_too_many_labels_or_with_figures_of_no_rows_is_refused():
    check_reply(list(range(10_000)), None)
    with pytest.raises(FeduqError, match="too many labels"):
        check_reply(list(range(10_001)), None)
    model, _ = trained("outcome")
    zero = example(QUERIES["evaluation"], model).zero(model.network)
    with pytest.raises(FeduqError, match="no rows"):
        check_reply(zero, zero)


def test_a_negative_sum_of_squares_is_refused():
    with pytest.raises(ValueError, match="negative"):
        MomentSums(torch.ones(1), torch.ones(1), -torch.ones(1))


def test_a_reply_with_negative_squared_errors_is_refused():
    like = {"quality": {"squared_errors": torch.zeros(())}}
    check_reply({"quality": {"squared_errors": torch.tensor(2.0)}}, like)
    with pytest.raises(FeduqError, match="squared_errors: a sum of squares is negative"):
        check_reply({"quality": {"squared_errors": torch.tensor(-2.0)}}, like)
