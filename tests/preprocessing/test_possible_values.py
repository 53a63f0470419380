"""Each column by itself: which values are possible, and that any other makes its row unfamiliar."""

import re
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import feduq
from feduq import FeduqWarning
from feduq.calibration.detector import as_if_new
from feduq.calibration.private_calibration import STRANGENESS_BINS, PrivateSums, _alarm_threshold, noise_of
from feduq.encoders.feature import Feature, is_among
from feduq.inference.export.columns import input_columns
from feduq.inference.export.graph import Graph
from feduq.inference.export.inputs import add_inputs, input_values
from feduq.preprocessing.distributions import pooled_distributions
from feduq.preprocessing.possible_values import Caution, widened, with_possible_values
from feduq.statistics.moments import TargetHistogram

QUICK = {"target": "y", "workers": 2, "rounds": 2, "method": "global"}


def distributions(x):
    x = np.asarray(x, float).reshape(len(x), -1)
    return pooled_distributions(lambda edges: TargetHistogram(edges).count([x]), x.mean(0), x.std(0), 5, tails=True)


def bounded(x, name="x", units=0, clock=False):
    """The features for the columns of x [N, columns]."""
    found = distributions(x)
    return with_possible_values([Feature(name, "number", clock=clock)] * len(found), found, Caution(0.05, 5, units))


def outside(features, x):
    return np.any([~is_among(column, own.possible) for own, column in zip(features, x.T, strict=True)], 0)


@pytest.mark.parametrize(
    ("name", "draw", "possible", "impossible"),
    [
        ("age", lambda rng: rng.integers(18, 91, 2000), [16, 101], [3, 0, 150]),
        ("age", lambda rng: (17 + rng.gamma(2.5, 9, 30_000)).round().clip(max=90), [16, 101], [3, 150]),
        ("age (yr)", lambda rng: rng.integers(18, 91, 2000), [16, 101], [3, 150]),
        ("day", lambda rng: rng.integers(1, 32, 2000), [1, 31], [32, 0]),
        ("chol", lambda rng: rng.normal(220, 40, 1000).round() * (rng.random(1000) < 0.8), [0, 90, 420], [5.7]),
        ("visits", lambda rng: rng.poisson(0.15, 400), [2, 3, 4], [-1]),
        ("cost", lambda rng: rng.lognormal(0, 1, 1000), [1e-3, 60], [-1, 1e5]),
        ("pain", lambda rng: rng.integers(1, 5, 400), [1, 4], [0, 2.2, 5]),
        ("scan", lambda rng: rng.choice([3, 6, 7], 400), [3, 6, 7], [2, 4, 5, 8]),
        ("age", lambda rng: np.r_[rng.normal(55, 10, 900).round(), [999] * 50], [90, 999], [200]),
        ("age", lambda rng: np.r_[rng.normal(55, 10, 4000).round(), 500 + 10 * np.arange(6)], [90], [200, 500]),
        ("built", lambda rng: rng.integers(2013, 2017, 400), [2017, 2030], [17, 1900, 20170]),
        ("month", lambda rng: rng.integers(1, 5, 400), [5, 12], [13]),
        ("day", lambda rng: rng.integers(1, 400, 400), [2000], [-1, 9999]),
        ("age", lambda rng: 99 - 0.8 * rng.gamma(5, 7, 1200).clip(max=101), [15, 104], [3]),
        ("humidity", lambda rng: rng.normal(60, 20, 1200).round().clip(10, 98), [100], [120]),
        ("grade", lambda rng: np.repeat(np.arange(1, 17), [2, 6, 12, *[100] * 11, 21, 15]), [1, 16], [0, 20]),
        ("ill", lambda rng: rng.random(1200) < 0.03, [0, 1], [0.5, 1.4]),
        ("wait_time", lambda rng: rng.gamma(2, 10, 1200), [150], [999]),
        ("prothrombin time", lambda rng: rng.normal(12, 1, 1200), [16], [99]),
        ("days", lambda rng: rng.poisson(3, 1200), [12], [30]),
        ("age", lambda rng: np.r_[rng.normal(55, 10, 294), [999] * 6], [999], [200, 900, 1000]),
    ],
)
def test_a_column_admits_what_may_come_next_and_not_what_is_impossible(name, draw, possible, impossible):
    (feature,) = bounded(draw(np.random.default_rng(0)), name)
    assert is_among(np.array(possible), feature.possible).all()
    assert not is_among(np.array(impossible), feature.possible).any()


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, size: rng.pareto(1, size),
        lambda rng, size: rng.lognormal(5, 1, size) * (rng.random(size) < 0.2),
        lambda rng, size: rng.normal(3, 1, size),
        lambda rng, size: rng.poisson(2, size),
    ],
)
def test_few_new_rows_of_a_wide_small_table_lie_outside_some_column(draw):
    rng = np.random.default_rng(0)
    features = bounded(draw(rng, (400, 60)))
    assert outside(features, draw(rng, (4000, 60))).mean() < 0.0125
    assert outside(features, np.full((1, 60), -1e3))


def test_a_long_tail_of_few_rows_is_not_taken_for_an_abrupt_end():
    rng = np.random.default_rng(0)
    assert outside(bounded(rng.pareto(1.5, (100, 20))), rng.pareto(1.5, (4000, 20))).mean() < 0.0125


def test_an_hour_ends_at_24_and_a_speed_at_0_also_where_few_units_widen_the_bounds():
    rng = np.random.default_rng(0)
    assert bounded(rng.integers(0, 24, 1200), "Hour", units=50)[0].possible == ((0, 24),)
    speeds = np.r_[(2 * rng.weibull(2, 1190)).round(1), [0] * 10]
    assert bounded(np.tile(speeds, (30, 1)).T, units=50)[0].possible[0][0] == 0


def test_a_clock_may_show_any_time_of_day_but_no_absurd_duration():
    (feature,) = bounded(np.random.default_rng(0).uniform(9, 17, 600) * 3600, clock=True)
    assert is_among(np.array([0, 23.9, 99]) * 3600, feature.possible).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("added", "possible", "impossible"),
    [
        ([999] * 6, [999], [-1, 3, 150, 900, 1000]),
        ([999] * 4, [], [3, 150, 999]),
        ([-1] * 8, [-1], [-20, 3, 150]),
        (np.linspace(0.2, 17, 100), [0.5, 9], [-1, 150]),
        (np.linspace(110, 140, 60), [139], [-1, 3, 999]),
    ],
)
def test_other_rows_widen_just_the_side_that_they_need_and_a_code_opens_nothing_else(added, possible, impossible):
    (found,) = distributions(np.r_[np.random.default_rng(0).normal(60, 14, 294), added])
    new = widened(Feature("age", "number", possible=((10, 118),)), found, Caution(0.05, 5), 16)
    assert is_among(np.array([10, 118, *possible]), new.possible).all()
    assert not is_among(np.array(impossible), new.possible).any()


def test_a_code_that_few_of_the_other_rows_have_is_no_new_value():
    old, (found,) = Feature("ill", "number", possible=((0, 0), (1, 1))), distributions(np.arange(300) < 8)
    assert widened(old, found, Caution(0.05, 5), 16) == old


def test_the_borderline_rows_are_those_that_would_lie_outside_had_they_been_left_out():
    x = np.repeat([1.0, 2, 3, 4], [20, 20, 20, 1])
    left_out = [outside(bounded(np.delete(x, at)), x[at, None, None])[0] for at in (0, 20, 40, 60)]
    (feature,) = bounded(x)
    assert left_out == [False, False, False, True]
    assert not outside([feature], x[:, None]).any()
    assert feature.borderline == pytest.approx(1 / 61)


def test_no_bound_follows_the_outermost_row():
    x = np.random.default_rng(0).normal(50, 10, 1000)
    first, second = (bounded(np.r_[x, top])[0].possible for top in (91.5, 95.5))
    assert first == second


def test_the_values_of_a_few_people_are_no_codes_however_many_rows_each_has():
    ages = np.repeat([41, 47, 52, 55, 60, 63, 68, 74], 100)
    assert not is_among(np.array([58]), bounded(ages)[0].possible)
    assert is_among(np.array([25, 58, 90]), bounded(ages, units=8)[0].possible).all()


def test_noisy_columns_give_up_their_bounds_and_the_others_keep_theirs():
    rng = np.random.default_rng(0)
    x = rng.normal(55, 10, (200, 4))
    for column in range(1, 4):
        x[4 * column : 4 * column + 3, column] = [1e4, 1e5, 1e6]
    features = bounded(x)
    assert outside(features, x).sum() <= 2
    assert not is_among(np.array([200]), features[0].possible)


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    noise = {f"n{at}": rng.normal(size=rows).round(2) for at in range(12)}
    frame = pd.DataFrame({"chol": rng.normal(220, 40, rows).round(), "pain": rng.integers(1, 5, rows)} | noise)
    frame["ward"] = rng.choice(["east", "west"], rows)
    return frame.assign(y=np.where(frame["chol"] + rng.normal(0, 30, rows) > 220, "yes", "no"))


NEW = patients(400, 9)


@cache
def fitted(**settings):
    frame = patients(1000, 0)
    frame.loc[:1, "ward"] = "roof"
    return feduq.fit("linear", frame, **QUICK, **settings)


def share(model, frame):
    with warnings.catch_warnings(action="ignore", category=FeduqWarning):
        return (model.predict(frame).status == "unfamiliar").mean()


@pytest.mark.parametrize("numbers", ["bins", "standard"])
def test_one_impossible_cell_makes_a_single_row_unfamiliar_and_is_its_reason(numbers):
    model = fitted(numbers=numbers)
    outside, unseen = ", which lies outside what is possible (usually", ", which training saw rarely or never"
    for name, value, words in (("pain", 5, f"{outside} 1 to 4)"), ("chol", 5.7, outside), ("ward", "x", unseen)):
        answer = model.predict(NEW[:1].assign(**{name: value}))
        assert answer.status == "unfamiliar"
        assert answer.reasons[0].startswith(f"{name} is {value}{words}")
    assert not model._model.schema.novel(model._model.read(NEW).x).any()


def test_a_column_with_many_impossible_values_gets_a_warning_since_its_others_are_in_doubt_too():
    with pytest.warns(FeduqWarning, match='"pain" lies outside what is possible in 25% of the rows'):
        fitted(numbers="bins").predict(NEW.assign(pain=np.arange(400) % 4))


def test_a_saved_model_keeps_its_bounds_and_its_card_shows_them(tmp_path):
    fitted(numbers="bins").save(tmp_path / "model")
    assert share(feduq.load(tmp_path / "model"), NEW.assign(pain=5)) == 1
    assert "| pain | number | 1 to 4 | 1; 2; 3; 4 | no |" in (tmp_path / "model" / "README.md").read_text()


def test_the_onnx_graph_marks_the_impossible_cells():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, graph = fitted(numbers="bins")._model, Graph()
    frame = NEW[:5].assign(pain=[2, 5, 2, 2, 2], chol=[200, 200, 5.7, 200, np.nan], ward=[*["east"] * 3, "x", "east"])
    graph.output("novel", graph.stack(add_inputs(graph, model, input_columns(model), None).novel, 1), bool, None)
    with pytest.warns(FeduqWarning, match="empty"):
        inputs = input_values(model, input_columns(model), model.read(frame))
    (novel,) = onnxruntime.InferenceSession(graph.to_bytes({})).run(None, inputs)
    assert np.argwhere(novel).tolist() == [[1, 2], [2, 2], [3, 1], [4, 0]]


@pytest.mark.parametrize("trains", [False, True])
def test_other_rows_make_their_usual_values_possible_and_no_others(trains):
    model, site = fitted(numbers="bins"), patients(400, 1).assign(pain=np.arange(400) % 6 + 1)
    with pytest.warns(FeduqWarning) as said:
        new = feduq.fit("auto", site, start_from=model, **QUICK) if trains else feduq.calibrate(model, site)
    assert any('values of "pain" that the model took for impossible' in str(own.message) for own in said)
    assert share(new, NEW.assign(pain=5)) < 0.2
    assert share(new, NEW.assign(pain=7)) == share(new, NEW.assign(chol=5.7)) == 1


@pytest.mark.parametrize("trains", [False, True])
def test_a_new_category_or_gap_that_is_common_in_other_rows_is_admitted_in_its_column_alone(trains):
    def sexed(frame):
        return frame.assign(sex=np.resize(["male", "female"], len(frame)))

    model, site, new = feduq.fit("linear", sexed(patients(400, 0)), **QUICK), sexed(patients(400, 1)), sexed(NEW)
    site.loc[:119, "ward"], site.loc[100:219, "n0"] = "trauma", np.nan
    with pytest.warns(FeduqWarning) as said:
        model = feduq.fit("auto", site, start_from=model, **QUICK) if trains else feduq.calibrate(model, site)
    assert all(words in " ".join(str(own.message) for own in said) for words in ('ies of "ward" th', 'gaps in "n0",'))
    assert max(share(model, new.assign(ward="trauma")), share(model, new.assign(n0=np.nan))) < 0.25
    assert share(model, new.assign(sex="M")) == share(model, new.assign(n1=np.nan)) == 1


def test_the_time_may_move_on_for_years_but_not_to_a_date_that_stands_for_a_gap(tmp_path):
    frame = patients(400, 0).assign(seen=pd.date_range("2020-01-01", periods=400))
    model = feduq.fit("linear", frame, time="seen", **QUICK)
    assert share(model, NEW.assign(seen="2031-03-05")) < 0.2
    for day in ("1900-01-01", "1970-01-01", "9999-12-31"):
        assert model.predict(NEW[:1].assign(seen=day)).reasons[0].startswith(f"seen is {day}, which lies outside")
    model.save(tmp_path / "model")
    assert re.search(r"weekday \| 19\d\d-\d\d-\d\d to 20", (tmp_path / "model" / "README.md").read_text())


def test_calibrate_rules_out_no_value_that_training_had():
    train, site = patients(30, 0), patients(400, 1)
    model = feduq.fit("linear", train, **QUICK)
    assert [bool(own.possible) for own in model._model.schema.features if own.name in ("n0", "pain")] == [False, True]
    new = feduq.calibrate(model, site.assign(n0=site["n0"].abs()))._model
    assert not new.schema.novel(new.read(train).x).any()


def test_under_epsilon_the_declared_schema_says_what_is_possible(tmp_path):
    noise = "".join(f"n{at} = [-4, 4]\n" for at in range(12))
    columns = f'chol = [100, 400]\npain = [1, 4]\nward = ["east", "west"]\n{noise}'
    (schema := tmp_path / "schema.toml").write_text(f'classes = ["no", "yes"]\n[columns]\n{columns}')
    model = feduq.fit("linear", patients(4000, 0), epsilon=50, schema=schema, calibration_share=0.25, **QUICK)
    for change in ({"chol": 5.7}, {"pain": 5}, {"ward": "roof"}, {"chol": np.nan}):
        assert share(model, NEW.assign(**change)) == 1
    assert model.predict(NEW[:1].assign(ward="roof")).reasons[0].startswith("ward is roof, which the schema does not")
    assert share(model, NEW) < 0.1


@pytest.mark.parametrize(
    ("counts", "flags", "left"),
    [([10, 10], (True, True, True), 0.03), ([10, 300], (False, True, True), 0.04), ([300, 0], (False,) * 3, 0.05)],
)
def test_under_epsilon_unseen_cells_take_their_share_of_the_false_alarms_or_raise_none(counts, flags, left):
    scores = torch.linspace(-2, 2, 1000, dtype=torch.float64)
    sums = PrivateSums(scores, STRANGENESS_BINS.encode(scores), scores, novel=torch.tensor(counts).double())
    familiar, found = _alarm_threshold(sums, {"strangeness": 0, "novel": 0}, 0.05)
    assert found == flags
    assert float((scores > familiar).double().mean()) == pytest.approx(left, abs=0.003)


@pytest.mark.parametrize("with_novel", [False, True])
def test_the_parts_of_the_private_release_together_spend_just_its_budget(with_novel):
    parts = ["scores", "strangeness", "gaps", *["novel"] * with_novel]
    assert sum(noise_of(part, 2.0, 1, with_novel) ** -2 for part in parts) == pytest.approx(2.0**-2)


def test_a_held_out_value_is_scaled_at_least_as_far_out_as_the_other_rows_alone_would_put_it():
    x = torch.from_numpy(np.r_[np.random.default_rng(0).normal(size=399), 10])
    left_out = float((x[-1] - x[:-1].mean()) / x[:-1].std(correction=0))
    scaled = as_if_new((x - x.mean()) / x.std(correction=0), 400)
    assert left_out <= scaled[-1] < 1.2 * left_out
