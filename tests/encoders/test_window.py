"""What a model of windows reads, and which windows it finds unfamiliar."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import feduq
from feduq import FeduqError
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.encoders.slow_factors import Channels, slow_factors
from feduq.inference.predictor import unwrap
from feduq.schema.encoded_rows import EncodedRows
from feduq.statistics.window_sums import WindowSums

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
QUICK = {"method": "global", "rounds": 2, "local_steps": 4, "width": 4, "workers": 2, "window": 10}


def log(rows, seed=0, unit="a"):
    """`level` drifts, and `heat` has a few gaps."""
    rng = np.random.default_rng(seed)
    heat = np.where(rng.random(rows) < 0.03, np.nan, rng.normal(60, 3, rows))
    level = np.sin(np.arange(rows) / 9) + rng.normal(0, 0.05, rows)
    times = pd.date_range("2024-01-01", periods=rows, freq="min")
    return pd.DataFrame({"time": times, "unit": unit, "level": level, "heat": heat, "volts": rng.normal(230, 3, rows)})


@pytest.fixture(scope="module")
def model():
    fleet = pd.concat(log(150, seed, f"u{seed}") for seed in range(20))
    return feduq.fit("auto", fleet, target="level", horizon=3, group="unit", **QUICK)


def changed(rows, **values):
    frame = log(40, 99).assign(heat=np.random.default_rng(1).normal(60, 1, 40))
    for name, value in values.items():
        frame.loc[rows, name] = value
    return frame


FAULTS = [
    (changed(slice(None), heat=np.nan), "heat is empty in 10 of the window's 10 rows"),
    (changed([36], volts=np.nan), "volts is empty in 1 of the window's 10 rows"),
    (changed(slice(20, None), volts=230.0), "volts is stuck in 10 of the window's 10 rows"),
    (changed([35], volts=9999.0), "4 rows earlier, volts is 9999, which lies outside what is possible"),
]


@pytest.mark.parametrize(("frame", "reason"), FAULTS)
def test_a_dead_stuck_or_absurd_sensor_is_named(model, frame, reason):
    answers = model.predict(frame)
    assert answers.status[-1] == "unfamiliar"
    assert answers.reasons[-1].startswith(reason)


def test_gaps_like_those_of_training_raise_no_alarm(model):
    frame = log(600, 98)
    with_gap = frame["heat"].isna().rolling(10).sum() == 1
    assert np.mean(model.predict(frame).status[with_gap] == "ok") > 0.6
    assert not any("empty" in own for own in model.predict(frame).reasons[with_gap])


@pytest.mark.usefixtures("torchlib_read_once")
def test_the_exported_file_flags_the_same_windows_and_takes_none(model, tmp_path):
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    frames = [changed([]), *(frame for frame, _ in FAULTS)]
    windows = {own.name: np.array([frame[own.name][-10:] for frame in frames]) for own in session.get_inputs()}
    assert session.run(["status"], windows)[0].tolist() == ["ok", *["unfamiliar"] * 4]
    assert session.run(["prediction"], {name: own[:0] for name, own in windows.items()})[0].shape == (0,)


def test_no_answer_depends_on_a_later_row(model):
    frame = log(200, 97)
    other = pd.concat(
        [frame[:120], log(200, 96)[120:].assign(heat=np.nan, time=lambda own: own["time"] + pd.Timedelta("9D"))]
    )
    first, *others = (model.predict(own) for own in (frame[:120], frame, other))
    for answers in others:
        np.testing.assert_allclose(answers.upper[:120], first.upper, atol=1e-5)
        assert answers.reasons[:120].tolist() == first.reasons.tolist()


def test_rows_are_answered_in_the_files_order(model):
    frame = pd.concat([log(30, 1, "x"), log(30, 2, "y")], ignore_index=True)
    shuffled = frame.sample(frac=1, random_state=0)
    np.testing.assert_allclose(model.predict(shuffled).mean, model.predict(frame).mean[shuffled.index], atol=1e-5)


def test_a_pause_begins_a_recording_and_a_lost_row_does_not(model):
    frame = changed([])
    frame.loc[25:, "time"] += pd.Timedelta("1h")
    reasons = model.predict(frame.drop(index=12)).reasons
    assert reasons[24:33].tolist() == [f"only {n} of a window's 10 rows since a pause in time" for n in range(1, 10)]
    assert not any("time" in own for own in (*reasons[:24], *reasons[33:]))


def test_another_rate_is_refused_throughout_and_unfamiliar_in_a_stretch(model):
    frame = log(200, 95)
    with pytest.raises(FeduqError, match=r"time moves on by 2 minutes at a step \(usually 60 s\)"):
        model.predict(frame[::2])
    assert model.predict(pd.concat([frame[:160], frame[160::2]])).reasons[-1].startswith("time moves on by 2 minutes")


def test_new_rows_need_the_column_that_told_the_recordings_apart(model):
    with pytest.raises(FeduqError, match='no column "unit", which told the recordings apart'):
        model.predict(log(40).drop(columns="unit"))


def test_evaluate_counts_the_rows_of_predict_and_compares_with_the_last_known_value(model):
    frame = log(300, 94)
    frame.loc[[50, 51, 200], "level"] = np.nan
    truth, answers, run = frame["level"].shift(-3), model.predict(frame), feduq.evaluate(model, frame)
    judged = truth.notna() & (frame.index >= 9)
    assert run["rows"] == judged.sum()
    assert run["coverage"] == pytest.approx(((answers.lower <= truth) & (truth <= answers.upper))[judged].mean())
    naive = np.sqrt(((frame["level"].ffill() - truth)[judged] ** 2).mean())
    assert run["baseline"] == {"rmse": pytest.approx(naive), "answer": "last known value"}


def test_the_baseline_of_a_forecast_of_classes_is_the_last_label():
    frame = log(500).assign(
        state=lambda own: np.select([own["level"] > 0.5, own["level"] > 0], ["high", "some"], "low")
    )
    model = feduq.fit("auto", frame, target="state", horizon=2, positive=["high", "some"], **QUICK)
    up = frame["state"] != "low"
    assert feduq.evaluate(model, frame)["baseline"]["accuracy"] == pytest.approx((up == up.shift(-2))[9:-2].mean())
    assert model.predict(frame[:20].assign(state=None)).status[-1] == "unfamiliar"


def test_calibrate_admits_a_sensor_that_a_site_lacks_and_keeps_the_other_checks(model):
    site = pd.concat(log(80, seed, f"s{seed}") for seed in range(50, 62)).assign(heat=np.nan)
    adapted = feduq.calibrate(model, site)
    assert np.mean(adapted.predict(log(200, 93).assign(heat=np.nan)).status == "ok") > 0.6
    assert "volts is empty" in adapted.predict(log(40).assign(volts=np.nan)).reasons[-1]


def test_training_keeps_each_line_once_and_feeds_the_windows_of_prediction(model):
    trained = unwrap(model)
    rows = trained.read(pd.concat([log(50, 1, "x"), log(50, 2, "y")]).sample(frac=1, random_state=0))
    rows = type(rows)(rows.origin, rows.x, np.zeros(100))
    parts = {"one": rows.take(np.arange(30)), "two": rows.take(np.arange(30, 100))}
    encoded = EncodedRows(parts, trained.schema, trained.record.setup.holdout, torch.device("cpu"))
    assert encoded.batch(np.arange(100))[0].equal(trained.schema.encoder.feed(trained.schema.store(rows.x)))
    assert len(trained.schema.encoder.windows(rows.x)[0]) == 100


def test_a_slow_factor_cancels_a_load_that_swamps_the_wear():
    rng = np.random.default_rng(0)
    wear, load = np.sin(np.arange(5000) / 80), rng.normal(0, 100, 5000)
    x = np.column_stack([load + wear, 2 * load - wear, rng.normal(size=5000)]) + rng.normal(0, 0.05, (5000, 3))
    (weights,) = slow_factors(np.cov(x.T), np.cov(np.diff(x, axis=0).T))
    assert abs(np.corrcoef(x @ weights, wear)[0, 1]) > 0.99


def test_a_gap_takes_the_mean_of_its_window_and_so_does_a_factor():
    x = torch.tensor([[[1.0, 0, 3], [0, 1, 0], [4, 50, 6]]])  # a number, its gaps, and another
    channels = Channels(3, [(0, 1, 9.0), (2, None, 9.0)], [[1, -1, 0.5]])(x)
    assert channels[0].tolist() == [[1, 2, 3], [4, 9, 6], [-2.5, -2.5, -2.5], [0, 1, 0]]


def test_a_cycle_orders_the_rows_and_stays_an_input_but_a_clock_does_not():
    engines = pd.concat(
        log(40, n, n).drop(columns="time").assign(cycle=range(40), life=range(40, 0, -1)) for n in range(12)
    )
    for offset, is_input in ((0, True), (10**6, False)):
        frame = engines.assign(cycle=engines["cycle"] + offset)
        made = feduq.fit("auto", frame, target="life", task="regression", group="unit", **QUICK)
        assert (made.config["time"], "cycle" in unwrap(made).schema.encoder.columns) == ("cycle", is_input)


def test_a_site_leaves_out_the_one_row_that_breaks_a_relation_between_columns(model):
    trained, frame = unwrap(model), log(400).assign(heat=lambda own: own["volts"] - 170)
    encoder, products = trained.schema.encoder, []
    for broken in (0, 4):
        frame.loc[201, "heat"] += broken
        covered, windows = encoder.windows(trained.read(frame).x)
        products.append(WindowSums(encoder)._products(covered, windows, 5)[0])
    assert products[1][-1, -1] == products[0][-1, -1] - 1
    assert torch.linalg.eigvalsh(products[1])[0] < 1e-8


def test_without_a_pace_rows_follow_the_named_time_and_only_a_dead_sensor_is_flagged(model):
    encoder = replace(
        unwrap(model).schema.encoder, pace=None, usual={}, factors=()
    )  # as with epsilon, and in older models
    frame = changed([36], volts=np.nan).drop(columns="time").assign(k=np.arange(40)[::-1], heat=np.nan)
    x = sources.read(frame, "", parse_settings({"window": 10, "time": "k"}), labelled=False).x
    assert encoder.windows(x[:1])[0].rows.tolist() == [*range(9, -1, -1)]
    volts, heat = (next(own for own in encoder.features if own.name == name) for name in ("volts", "heat"))
    assert replace(encoder, features=(heat,)).unreadable(x[30:31]).all()
    assert not replace(encoder, features=(volts,)).unreadable(x[30:31]).any()


def test_a_forecast_that_ignores_its_own_past_takes_a_log_that_begins_with_gaps(model):
    trained, frame = unwrap(model), changed(slice(0, 2), level=np.nan)
    others = tuple(own for own in trained.schema.features if own.name != "level")
    schema = replace(trained.schema, encoder=replace(trained.schema.encoder, features=others, factors=()))
    np.testing.assert_array_equal(schema.last_known(trained.read(frame).x), frame["level"])


def test_a_window_whose_sensors_all_stand_still_is_never_ok_unless_they_rest_at_0(tmp_path):
    def pump(seed, held=None):
        frame = log(100, seed, f"u{seed}").drop(columns=["time", "heat"]).assign(cycle=range(100), y=np.arange(100.0))
        frame["volts"] -= 230
        if held is not None:
            frame.loc[60:, ["level", "volts"]] = frame.loc[59, ["level", "volts"]].to_numpy(float) * held
        return frame

    fleet = pd.concat(pump(seed, (1, 0, None, None, None)[seed % 5]) for seed in range(20))
    model = feduq.fit("auto", fleet, target="y", group="unit", **QUICK)
    frozen, idle = pump(50, 1), pump(50, 0)
    assert set(model.predict(frozen).reasons[68:]) == {"every sensor is empty or stuck: level, volts"}
    assert not any("stuck" in own for own in (*model.predict(frozen).reasons[:68], *model.predict(idle).reasons))
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    windows = {
        own.name: np.array([frozen[own.name][70:80], idle[own.name][70:80]], float) for own in session.get_inputs()
    }
    assert session.run(["status"], windows)[0].tolist() == ["unfamiliar", model.predict(idle).status[79]]


def test_a_sensor_that_was_stuck_for_a_few_training_windows_is_not_admitted_so():
    frame = log(3000)
    frame.loc[1000:1024, "volts"] = 230.0
    model = feduq.fit("auto", frame, target="level", **QUICK)
    assert model.predict(changed(slice(20, None), volts=230.0)).reasons[-1].startswith("volts is stuck in 10")
