"""Signals for `cnn1d`, and windows over a table in time order."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from samples import coordinator

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.tables.recordings import own_series
from feduq.data.tables.windows import windowed

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SETTINGS = {"target": "state", "window": 16, "rounds": 12, "local_steps": 4, "width": 8}


def log(rows, seed=0, device="a"):
    """A machine that hums slowly or quickly, in stretches of 200 rows. One row alone tells nothing."""
    rng, quick = np.random.default_rng(seed), np.arange(rows) // 200 % 2 == 1
    hum = np.sin(np.cumsum(np.where(quick, 2.0, 0.4))) + 0.1 * rng.normal(size=rows)
    times = pd.date_range("2024-01-01", periods=rows, freq="s")
    frame = pd.DataFrame({"time": times, "hum": hum, "volts": rng.normal(230, 3, rows), "device": device})
    return frame.assign(state=np.where(quick, "quick", "slow"))


def rows_of_windows(rows, window):
    windows = own_series(rows.x.cells).windows(rows.x.rows, window)
    return windows.rows[windows.places(window)].tolist()


@given(st.lists(st.integers(0, 2), min_size=30, max_size=90), st.integers(2, 5), st.integers(1, 6), st.booleans())
def test_windows_are_those_of_a_slow_loop_and_blocks_share_no_row(devices, window, stride, split):
    frame = pd.DataFrame({"device": devices, "x": 1.0, "y": 0})
    settings = parse_settings({"target": "y", "worker_column": "device", "window": window, "stride": stride})
    rows = windowed(sources.read(frame, "", settings, labelled=True), settings, split)
    got = rows_of_windows(rows, window)
    series = [list(own) for own in frame.groupby("device").groups.values()]
    expected = [
        own[at : at + window] for own in series for at in range(0, len(own) - window + 1, stride if split else 1)
    ]
    if rows.groups is None:
        assert sorted(got) == sorted(expected)
        assert not split or stride >= window
    else:
        assert all(own in expected for own in got)
        assert len(got) >= 0.7 * len(expected)
        assert pd.Series(np.repeat(rows.groups, window)).groupby(np.ravel(got)).nunique().max() == 1


def cut(frame, **more):
    settings = parse_settings({"target": "state", "window": 16} | more)
    return windowed(sources.read(frame, "", settings, labelled=True), settings, split=True)


def test_rows_without_a_target_never_make_windows_overlap_that_have_no_blocks():
    frame = log(80)
    rows = cut(frame.assign(state=frame["state"].where(frame.index >= 30)), stride=16)
    assert (rows.x.rows.tolist(), rows.groups) == ([30, 47, 63, 79], None)  # row 31's would overlap the first


def test_rows_without_a_target_never_put_a_forecasts_label_into_the_next_window():
    frame = log(80)
    rows = cut(frame.assign(state=frame["state"].where(frame.index >= 22)), stride=20, horizon=4)
    assert rows.groups is None
    assert np.diff(rows.x.rows).min() >= 20


def test_two_spellings_of_a_group_are_one_series():
    assert cut(log(32).assign(device=["7"] * 20 + ["7.0"] * 12), group="device").x.rows.tolist() == [*range(15, 32)]


def test_a_workers_own_file_has_the_blocks_that_it_had_in_a_shared_one():
    own = log(500, 1, "b")
    shared = cut(pd.concat([log(300), own]), worker_column="device")
    assert shared.groups[shared.owners == "b"].tolist() == cut(own).groups.tolist()


def test_a_saved_models_schema_needs_its_window_and_takes_the_new_groups(tmp_path):
    brief = SETTINGS | {"rounds": 1, "workers": 2, "calibration_share": 0}
    (predictor := feduq.fit("auto", log(400), **brief)).save(tmp_path / "model")
    with pytest.raises(FeduqError, match="Set window to 16"):
        feduq.fit("auto", log(400), schema=tmp_path / "model", **brief | {"window": None})
    devices = pd.concat([log(40, seed, f"d{seed}") for seed in range(4)])
    further = feduq.fit("auto", devices, start_from=predictor, group="device", **brief)
    np.testing.assert_allclose(further.sample(devices)[0, 40:80], further.sample(devices[40:80])[0], atol=1e-6)


def test_a_group_that_is_shorter_than_a_window_gets_a_warning():
    with pytest.warns(FeduqWarning, match="9 rows are left out"):
        assert set(cut(pd.concat([log(40), log(9, 1, "b")]), group="device").groups) == {"a"}


def test_a_log_is_learnt_and_every_row_gets_a_line(tmp_path, cli):
    for name, frame in {"a": log(4000), "b": log(4000, 1), "new": log(600, 2)}.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    predictor = feduq.fit("auto", [tmp_path / "a.csv", tmp_path / "b.csv"], **SETTINGS)
    assert (predictor.config["model"], predictor.config["engine"]) == ("cnn1d", "batched")
    run = feduq.evaluate(predictor, tmp_path / "new.csv")
    assert (run["rows"], run["accuracy"] > 0.9) == (585, True)
    predictor.save(tmp_path / "model")
    assert cli(f"predict {tmp_path}/model {tmp_path}/new.csv --out {tmp_path}/out.csv")[0] == 0
    answers = pd.read_csv(tmp_path / "out.csv")
    assert len(answers) == 600
    assert answers["reason"][:15].tolist() == [f"only {rows} of a window's 16 rows so far" for rows in range(1, 16)]
    assert (answers["prediction"] == log(600)["state"])[15:].mean() > 0.9


def test_no_window_reaches_into_another_group_in_prediction():
    devices = pd.concat([log(600, seed, f"d{seed}") for seed in range(8)])
    predictor = feduq.fit("auto", devices, group="device", workers=2, **SETTINGS | {"rounds": 1})
    first, second = log(40, 8, "x"), log(40, 9, "y")
    mixed = pd.concat([first, second]).sort_values("time", kind="stable")
    np.testing.assert_allclose(predictor.sample(mixed)[0, 1::2], predictor.sample(second)[0], atol=1e-6)


def test_too_few_rows_get_an_error():
    with pytest.raises(FeduqError, match="no recording of 16 rows"):
        cut(log(9))


@pytest.mark.parametrize(("rows", "window"), [(4800, 6), (4800, 24), (240_000, 24)])
def test_training_windows_end_at_every_hour_about_equally_often(rows, window):
    ends = cut(pd.DataFrame({"x": np.zeros(rows), "state": 0}), window=window).x.rows
    hours = np.bincount(ends % 24, minlength=24)
    assert hours.min() > 0.8 * hours.mean()
    assert len(ends) < 40_000


def test_blocks_of_any_length_share_no_row_with_each_other_or_with_a_later_label():
    rows = cut(log(3000), horizon=5)
    used = np.column_stack([rows_of_windows(rows, 16), rows.x.rows + 5])
    assert pd.Series(np.repeat(rows.groups, 17)).groupby(used.ravel()).nunique().max() == 1
    assert len(rows) > 2000


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1] * 15 + [3, 60])), min_size=60), st.randoms())
def test_shuffled_rows_give_the_windows_and_labels_of_a_slow_loop(lines, random):
    frame = pd.DataFrame(lines, columns=["device", "step"]).assign(y=lambda own: own.index + 0.5)
    frame["at"] = frame.groupby("device")["step"].cumsum()
    steps = frame.groupby("device")["at"].diff().dropna()
    pause, expected = 4.5 * np.quantile(steps, 2 / 3, method="lower"), []
    for _, own in frame.groupby("device"):
        for _, recording in own.groupby((own["at"].diff() > pause).cumsum()):
            y = recording["y"].tolist()
            expected += [(y[at : at + 3], y[at + 4]) for at in range(len(y) - 4)]
    assume(expected)
    frame = frame.iloc[random.sample(range(len(frame)), len(frame))]
    settings = parse_settings({"target": "y", "group": "device", "time": "at", "window": 3, "horizon": 2})
    rows = windowed(sources.read(frame, "", settings, labelled=True), settings, split=False)
    got = zip(frame["y"].to_numpy()[rows_of_windows(rows, 3)].tolist(), rows.y.tolist(), strict=True)
    assert sorted(got) == sorted(expected)


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (lambda own: own.set_index("time"), {}),
        (lambda own: own.set_index("time").rename_axis(None), {}),
        (lambda own: own.drop(columns="time"), {"time": "index"}),
        (lambda own: own.drop(columns="time").assign(cycle=own.index), {}),
        (lambda own: own.assign(made="2020-05-05", day=own["time"].dt.floor("10s")), {}),
    ],
)
def test_the_time_is_found_in_a_log_that_runs_backwards(change, settings):
    rows = cut(change(log(40))[::-1], group="device", **settings)
    assert rows_of_windows(rows, 16)[0] == [*range(39, 23, -1)]


def test_a_quantity_that_is_named_like_a_time_orders_nothing():
    frame = log(40).drop(columns="time").rename(columns={"volts": "response time"})
    assert rows_of_windows(cut(frame, group="device"), 16)[0] == [*range(16)]


def hourly(days=30):
    """Its rows share their date."""
    hours = np.arange(24 * days)
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours // 24, "D")
    return pd.DataFrame({"date": dates, "hour": hours % 24, "heat": np.sin(hours / 50), "device": "a", "state": 0})


def test_rows_that_share_a_time_keep_the_files_order():
    frame = hourly().sort_values(["date", "hour"], ascending=[False, True]).drop(columns="hour")
    assert frame.index[rows_of_windows(cut(frame, group="device"), 16)[20]].tolist() == [*range(20, 36)]


@pytest.mark.parametrize(
    "frame", [hourly().drop(columns="hour")[::-1], pd.concat([log(99).assign(heat=1), log(99, 1).assign(heat=2)])]
)
def test_rows_that_share_a_time_are_refused_if_they_run_backwards_or_are_of_several_machines(frame):
    with pytest.raises(FeduqError, match="run backwards, or to come from several recordings"):
        cut(frame)


def test_auto_takes_cnn1d_for_signals_and_scales_each_channel():
    x = np.random.default_rng(0).normal(size=(40, 3, 200)) * [[1], [10], [1000]] + [[0], [5], [-7]]
    made = coordinator("auto", (x, np.arange(40) % 2), workers=2)
    assert (made.settings.model, made.settings.engine) == ("cnn1d", "batched")
    np.testing.assert_allclose(made.setup.schema.encoder.std, x.std((0, 2)))
    assert coordinator("auto", (x[..., :5], np.arange(40) % 2), workers=2).settings.model == "mlp"
