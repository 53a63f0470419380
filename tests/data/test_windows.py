"""Signals for `cnn1d`, and windows over a table in time order."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import coordinator

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.tables.windows import series_of, windowed

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SETTINGS = {"target": "state", "window": 16, "rounds": 12, "local_steps": 4, "width": 8}


def log(rows, seed=0, device="a"):
    """A machine that hums slowly or quickly, in stretches of 200 rows. One row alone tells nothing."""
    rng, quick = np.random.default_rng(seed), np.arange(rows) // 200 % 2 == 1
    hum = np.sin(np.cumsum(np.where(quick, 2.0, 0.4))) + 0.1 * rng.normal(size=rows)
    times = pd.date_range("2024-01-01", periods=rows, freq="s")
    frame = pd.DataFrame({"time": times, "hum": hum, "volts": rng.normal(230, 3, rows), "device": device})
    return frame.assign(state=np.where(quick, "quick", "slow"))


@given(st.lists(st.integers(0, 2), min_size=30, max_size=90), st.integers(2, 5), st.integers(1, 6), st.booleans())
def test_windows_are_those_of_a_slow_loop_and_blocks_share_no_row(devices, window, stride, split):
    frame = pd.DataFrame({"device": devices, "x": 1.0, "y": 0})
    settings = parse_settings({"target": "y", "worker_column": "device", "window": window, "stride": stride})
    rows = windowed(sources.read(frame, "", settings, labelled=True), settings, split)
    got = series_of(rows.x.cells, ["device"]).windows(rows.x.rows, window).tolist()
    series = [list(own) for own in frame.groupby("device").groups.values()]
    expected = [own[at : at + window] for own in series for at in range(0, len(own) - window + 1, stride)]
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


def test_two_spellings_of_a_group_are_one_series():
    assert cut(log(32).assign(device=["7"] * 20 + ["7.0"] * 12), group="device").x.rows.tolist() == [15, 23, 31]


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
    with pytest.warns(FeduqWarning, match='"time" goes back in time'):
        further.predict(log(40)[::-1])


def test_a_group_that_is_shorter_than_a_window_gets_a_warning():
    with pytest.warns(FeduqWarning, match="9 rows are left out"):
        assert set(cut(pd.concat([log(40), log(9, 1, "b")]), group="device").groups) == {"a"}


def test_a_log_is_learnt_and_every_row_gets_a_line(tmp_path, cli):
    for name, frame in {"a": log(4000), "b": log(4000, 1), "new": log(600, 2)}.items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    predictor = feduq.fit("auto", [tmp_path / "a.csv", tmp_path / "b.csv"], **SETTINGS)
    assert (predictor.config["model"], predictor.config["engine"]) == ("cnn1d", "batched")
    run = feduq.evaluate(predictor, tmp_path / "new.csv")
    assert (run["rows"], run["accuracy"] > 0.9) == (74, True)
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


def test_rows_out_of_time_order_get_a_warning_and_too_few_an_error():
    with pytest.warns(FeduqWarning, match='"time" goes back in time'):
        coordinator("auto", [log(400).sample(frac=1, random_state=0)], **SETTINGS)
    with pytest.raises(FeduqError, match="no series of 16 rows"):
        coordinator("auto", [log(9)], **SETTINGS)


def test_auto_takes_cnn1d_for_signals_and_scales_each_channel():
    x = np.random.default_rng(0).normal(size=(40, 3, 200)) * [[1], [10], [1000]] + [[0], [5], [-7]]
    made = coordinator("auto", (x, np.arange(40) % 2), workers=2)
    assert (made.settings.model, made.settings.engine) == ("cnn1d", "batched")
    np.testing.assert_allclose(made.setup.schema.encoder.std, x.std((0, 2)))
    assert coordinator("auto", (x[..., :5], np.arange(40) % 2), workers=2).settings.model == "mlp"
