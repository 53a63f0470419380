"""Bins from summed histograms, parts of dates, wild cells, long tails, and the measure of skew."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import coordinator, risks
from torch import nn

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.data.rows import Rows
from feduq.encoders.piecewise_linear import PiecewiseLinear
from feduq.preprocessing.distributions import pooled_distributions
from feduq.preprocessing.schema_inference import DataSummary, target_skew
from feduq.schema.schema import Schema
from feduq.statistics.moments import TargetHistogram
from feduq.tasks.classification import Classification
from feduq.tasks.regression import Regression
from feduq.worker.engine import UserCode
from feduq.worker.local_workers import LocalWorkers

QUICK = {"target": "y", "workers": 2, "rounds": 25, "local_steps": 8}
SPLIT = QUICK | {"method": "global"}  # where only the encoding is tested, which all members would share


def table(rows=2400, seed=0):
    """`y` is `level` plus noise, and `high` says whether that is above 0, which is right nine times in ten."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"level": rng.normal(size=rows), "other": rng.normal(size=rows)})
    return frame.assign(y=frame["level"] + 0.33 * rng.normal(size=rows))


def classes(frame):
    return frame.assign(y=frame["y"] > 0)


def features(frame, **more):
    return {own.name: own for own in coordinator("auto", frame, **QUICK | more).setup.schema.features}


def distribution(values, parts=3):
    def count(edges):
        return sum(TargetHistogram(edges).count([part[:, None]]) for part in np.array_split(values, parts))

    return pooled_distributions(count, values.mean(keepdims=True), values.std(keepdims=True), 5)[0]


SHAPES = {
    "normal": lambda z: z,
    "narrow": lambda z: 0.997 + 0.003 * z,
    "time stamps": lambda z: 1.7e9 + 3600 * z,
    "long tail": lambda z: np.exp(4 * z),
    "tiny and negative": lambda z: -1e-7 * np.exp(z),
    "one wild": lambda z: np.r_[1e12, 50 + z[1:]],
}


@settings(max_examples=30)
@given(st.sampled_from(list(SHAPES)), st.integers(0, 999))
def test_quantiles_from_summed_histograms_have_numpys_ranks(shape, seed):
    values = SHAPES[shape](np.random.default_rng(seed).standard_normal(4000))
    found = distribution(values)
    for share in (0.05, 0.25, 0.5, 0.9):
        assert np.mean(values < found.quantile(share)) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("shape", list(SHAPES))
def test_only_a_value_behind_a_wide_gap_is_wild(shape):
    found = distribution(SHAPES[shape](np.random.default_rng(0).standard_normal(4000)))
    assert found.rows - found.without_wild.rows == (shape == "one wild")


def test_no_edge_is_a_rows_value_and_each_bin_stands_for_several_rows():
    frame = table()
    edges = features(frame)["level"].edges
    assert len(edges) > 4
    assert not set(edges) & set(frame["level"])
    assert np.histogram(frame["level"], [-np.inf, *edges, np.inf])[0].min() >= 5


def test_the_edges_do_not_depend_on_who_holds_the_rows():
    frame = table().sort_values("level")
    assert features([frame[:100], frame[100:]], workers=None)["level"].edges == features(frame)["level"].edges


@given(st.lists(st.floats(-9, 9, width=32), min_size=1, max_size=9))
def test_each_bin_is_numpys_interpolation_and_is_zero_at_the_mean(values):
    edges, x = [-2.0, -0.5, 1.0, 3.0], np.array(values, "f")
    ramps = [np.interp(x, edges[b : b + 2], [0, 0.4]) - np.interp(0, edges[b : b + 2], [0, 0.4]) for b in range(3)]
    got = PiecewiseLinear({0: (edges, 0.4)}, [4.0])(torch.from_numpy(x[:, None]))
    np.testing.assert_allclose(got, np.column_stack([x.clip(-4, 4), *ramps]), atol=1e-6)


@pytest.mark.parametrize("rows", [600, 2400])
def test_one_mistyped_cell_is_named_and_costs_no_accuracy(rows):
    train = classes(table(rows))
    train.loc[7, "level"] = 99_999_999
    with pytest.warns(FeduqWarning, match='"level".*99999999.* lies far from all other values'):
        predictor = feduq.fit("auto", train, **SPLIT)
    assert feduq.evaluate(predictor, classes(table(seed=1)))["accuracy"] > 0.87


def test_a_column_over_orders_of_magnitude_is_learnt():
    train, test = (classes(own).assign(level=np.exp(4 * own["level"])) for own in (table(), table(seed=1)))
    assert feduq.evaluate(feduq.fit("auto", train, **SPLIT), test)["accuracy"] > 0.87


def test_bins_saturate_but_an_absurd_value_is_still_unfamiliar(tmp_path):
    frame = risks(2400)
    feduq.fit("auto", frame, members=2, **QUICK | {"target": "outcome"}).save(tmp_path / "model")
    p = feduq.load(tmp_path / "model").predict(frame[:50].assign(age=500))
    assert set(p.status) == {"unfamiliar"}
    assert all(reason.startswith("age is 500") for reason in p.reasons)


def test_a_date_gives_its_weekday_month_and_hour():
    times = pd.Timestamp("2019-01-01") + pd.to_timedelta(np.random.default_rng(0).integers(0, 30_000, 2400), "h")
    frame = pd.DataFrame({"seen": times, "y": times.day_of_week >= 5})
    made = coordinator("auto", frame, **QUICK)
    parts = {own.part: own.mean for own in made.setup.schema.features[0].parts}
    expected = {"weekday": times.day_of_week, "month": times.month - 1, "hour": times.hour}
    assert parts == pytest.approx({name: np.mean(values) for name, values in expected.items()})
    assert feduq.evaluate(feduq.fit("auto", frame[:2000], **SPLIT), frame[2000:])["accuracy"] > 0.99


@pytest.mark.parametrize(("numbers", "inputs"), [(None, 2), ("standard", 2), ("bins", 14)])
def test_a_users_module_gets_bins_only_if_it_asks(numbers, inputs):
    def make(input_shape, outputs):
        return nn.Linear(*input_shape, outputs)

    predictor = feduq.fit(make, table(), numbers=numbers, **SPLIT | {"rounds": 1})
    assert predictor.state_dicts()[0]["weight"].shape[1] == inputs
    assert predictor.config["numbers"] == (numbers or "standard")


def test_a_model_that_is_trained_further_keeps_its_numbers():
    start = feduq.fit("auto", table(), numbers="standard", **SPLIT | {"rounds": 1})
    assert feduq.fit("auto", table(), start_from=start, rounds=1).config["numbers"] == "standard"
    with pytest.raises(FeduqError, match="numbers is bins, but the schema or the model to start from has standard"):
        feduq.fit("auto", table(), start_from=start, rounds=1, numbers="bins")


def test_a_mistyped_target_is_named_and_does_not_ruin_the_regression():
    train = table()
    train.loc[5, "y"] = 1e9
    with pytest.warns(FeduqWarning, match='"y".* lies far from all other values'):
        run = feduq.evaluate(feduq.fit("auto", train, members=2, **QUICK), table(seed=1))
    assert run["rmse"] < 0.37
    assert run["interval_width"] < 1.4


def test_a_long_tailed_target_is_learnt_and_gets_no_negative_bound():
    train, test = (own.assign(y=np.exp(2 * own["y"])) for own in (table(), table(seed=1)))
    p = feduq.fit("auto", train, members=2, **QUICK).predict(test)
    assert np.median(np.abs(np.log(p.mean / test["y"]))) < 0.6  # the noise alone gives 0.45
    assert p.lower.min() >= 0
    assert np.mean((p.lower <= test["y"]) & (test["y"] <= p.upper)) > 0.87


@pytest.mark.parametrize("zeros", [0.05, 0.2, 0.6])
def test_costs_with_zeros_get_their_true_mean(zeros):
    def costs(seed):
        frame, rng = table(4000, seed), np.random.default_rng(seed + 9)
        return frame.assign(y=(rng.random(4000) > zeros) * np.exp(6 + frame["level"] + 0.7 * rng.normal(size=4000)))

    predictor, test = feduq.fit("auto", costs(0), **SPLIT), costs(1)
    truth = (1 - zeros) * np.exp(6 + test["level"] + 0.7**2 / 2)
    assert predictor.config["target_scale"] == "log"
    assert np.median(predictor.predict(test).mean / truth) == pytest.approx(1, abs=0.15)


def test_the_gamma_deviance_is_least_at_the_mean():
    task, y = Regression(target_mean=2.0, log_ceiling=99.0), np.array([0.0, 0, 1, 3, 11])
    outputs = torch.tensor([np.log(y.mean() / 2), 0.0], requires_grad=True)
    task.loss(outputs.expand(5, 2), task.encode(y)).sum().backward()
    assert float(outputs.grad[0]) == pytest.approx(0, abs=1e-3)
    assert task.link(outputs.detach()).tolist() == pytest.approx([3, 3])


@pytest.mark.parametrize("model", ["linear", lambda input_shape: nn.Linear(*input_shape, 2)])
def test_a_linear_model_fits_a_straight_line_through_long_tails(model):
    train, test = (
        own.assign(level=np.exp(own["level"])).eval("y = 5 + 3 * level + 0.1 * other")
        for own in (table(), table(seed=1))
    )
    assert feduq.evaluate(feduq.fit(model, train, **SPLIT), test)["rmse"] < 0.05 * test["y"].std()


@pytest.mark.parametrize(
    ("odd", "wild"), [([250, 999, 5000], 3), ([-999] * 400, 400), (np.linspace(4000, 6000, 150), 0)]
)
def test_errors_of_several_sizes_and_a_common_code_are_wild_but_a_real_minority_is_not(odd, wild):
    found = replace(
        distribution(np.r_[np.random.default_rng(0).integers(18, 90, 2500), odd].astype(float)), has_codes=True
    )
    assert found.rows - found.without_wild.rows == wild


@pytest.mark.parametrize("model", ["mlp", "kernel", "linear"])
@pytest.mark.parametrize("numbers", [None, "standard"])
def test_a_state_dict_brings_its_own_encoding_back(model, numbers):
    first = feduq.fit(model, table(), numbers=numbers, **QUICK | {"rounds": 2, "method": "global"})
    again = feduq.fit(model, table(), start_from=first.state_dicts()[0], **QUICK | {"rounds": 0})
    np.testing.assert_allclose(again.predict(table(9, 1)).mean, first.predict(table(9, 1)).mean, atol=1e-5)


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_a_state_dict_is_taken_to_predict_on_the_linear_scale():
    skewed, quick = table(4000).assign(y=lambda own: np.exp(6 + 2 * own["level"])), SPLIT | {"rounds": 1}
    first = feduq.fit("mlp", skewed, target_scale="linear", **quick)
    with pytest.warns(FeduqWarning, match="taken to predict on the linear scale"):
        again = feduq.fit("mlp", skewed, start_from=first.state_dicts()[0], **quick)
    assert again.config["target_scale"] == "linear"


def test_the_floor_of_zero_goes_when_training_goes_on_with_negative_targets():
    start = feduq.fit("auto", table().eval("y = y + 5"), members=2, **QUICK)
    assert (
        feduq.evaluate(feduq.fit("auto", table(), start_from=start, members=2, **QUICK), table(seed=1))["coverage"]
        > 0.87
    )


def test_the_floor_of_zero_goes_when_a_site_calibrates_on_negative_targets():
    predictor = feduq.fit("auto", table().assign(y=lambda own: own["y"].abs()), members=2, **QUICK)
    site, test = (table(600, seed).assign(y=lambda own: own["y"].abs() - 2) for seed in (1, 2))
    assert predictor.predict(test).lower.min() == 0
    assert feduq.evaluate(feduq.calibrate(predictor, site), test)["coverage"] > 0.85


def test_the_standard_deviation_of_an_overfitted_regression_is_stretched_to_its_errors():
    def noise(seed):
        return (
            pd.DataFrame(np.random.default_rng(seed).normal(size=(900, 21))).add_prefix("c").rename(columns={"c0": "y"})
        )

    with warnings.catch_warnings(action="ignore"):
        p = feduq.fit("auto", noise(0), **QUICK, optimizer="adamw", lr=0.01, dropout=0).predict(test := noise(1))
    assert 0.7 < np.std((p.mean - test["y"]) / p.std) < 1.5


def skew_of(labels, task, class_counts=()):
    rows = {str(at): Rows("", np.zeros((len(own), 1)), np.asarray(own)) for at, own in enumerate(labels)}
    summary = DataSummary(Schema(None, task), {}, class_counts=list(class_counts))
    return target_skew(LocalWorkers(rows, None, UserCode()), summary)


def test_skew_is_the_share_of_the_variance_between_the_workers():
    ten = Classification(classes=tuple(range(10)))
    two_each = [np.repeat([k, (k + 1) % 10], 500) for k in range(10)]
    assert skew_of(two_each, ten, [1000] * 10) == pytest.approx(1 - 0.5 / 0.9, abs=1e-3)
    rng = np.random.default_rng(0)
    assert skew_of(rng.integers(0, 10, (1000, 4)), ten, [400] * 10) < 0.02  # small workers differ by chance alone
    assert skew_of(rng.standard_t(2, (5, 2000)) / 4, Regression()) < 0.01
    halves = [0.6 * sign + 0.8 * rng.standard_normal(20_000) for sign in (-1, 1)]
    assert skew_of(halves, Regression()) == pytest.approx(0.36, abs=0.01)
