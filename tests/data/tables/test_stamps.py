"""A log's time is found and read however it is written, or spread over columns."""

import numpy as np
import pandas as pd
import pytest

from feduq import FeduqError
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.tables.recordings import own_series
from feduq.data.tables.windows import windowed

ROWS = 150
T = pd.date_range("2023-12-29 05:00", periods=ROWS, freq="h")
MINUTES = pd.date_range("2023-12-31 23:00", periods=ROWS, freq="min")
DAYS = pd.date_range("2023-12-01", periods=ROWS)
SECONDS = (T - pd.Timestamp(0)) // pd.Timedelta("1s")
HOUR = 1 / 24
DATED = {
    "date and hour": ({"Date": T.strftime("%d/%m/%Y"), "Hour": T.hour}, HOUR),
    "hours to 24": ({"dteday": T.date, "hr": T.hour + 1}, HOUR),
    "date and time": ({"Date": T.date, "Time": T.time}, HOUR),
    "with a prefix": ({"read_date": T.date, "read_time": T.time, "cycle time": T.time[::-1]}, HOUR),
    "four parts": ({"year": T.year, "month": T.month, "dom": T.day, "hour": T.hour}, HOUR),
    "minutes": ({"date": MINUTES.date, "hour": MINUTES.hour, "minute": MINUTES.minute}, HOUR / 60),
    "three parts": ({"Year": DAYS.year, "Month": DAYS.month, "Day": DAYS.day}, 1),
    "compact date": ({"date": DAYS.strftime("%Y%m%d")}, 1),
    "compact stamp": ({"timestamp": T.strftime("%Y%m%d%H%M%S")}, HOUR),
    "compact date and time": ({"date": T.strftime("%Y%m%d"), "time": T.time}, HOUR),
    "a zone's name": ({"timestamp": T.strftime("%Y-%m-%d %H:%M:%S CET")}, HOUR),
    "unix time": ({"ts": SECONDS}, 3600),
}
IN_TURN = {
    "time alone": ({"Time": MINUTES.time}, HOUR / 60),
    "hour alone": ({"month": T.month, "hour": T.hour}, HOUR),
    "unnamed unix time": ({"k": 1000 * SECONDS}, 3600_000),
    "days that count on": ({"day": range(ROWS)}, 1),
    "last service": ({"cycle": range(ROWS), "last_service": DAYS[np.arange(ROWS) // 40 * 40]}, 1),
}


def read(columns, order=slice(None), **more):
    frame = pd.DataFrame(columns).assign(y=np.arange(ROWS) + 0.5).iloc[order]
    settings = parse_settings({"target": "y", "window": 4} | more)
    return frame, sources.read(frame, "log", settings, labelled=True), settings


def assert_in_order(columns, step, order, **more):
    frame, rows, _ = read(columns, order, **more)
    series = own_series(rows.x.cells)
    assert frame.index[series.order].tolist() == [*range(ROWS)]
    np.testing.assert_allclose(series.steps[series.order[1:]], step, rtol=1e-6)


@pytest.mark.parametrize("name", DATED)
def test_shuffled_rows_are_put_in_order_with_even_steps(name):
    assert_in_order(*DATED[name], np.random.default_rng(0).permutation(ROWS))


@pytest.mark.parametrize("name", IN_TURN)
@pytest.mark.parametrize("way", [1, -1])
def test_a_time_without_a_date_is_followed_either_way_and_past_midnight(name, way):
    assert_in_order(*IN_TURN[name], slice(None, None, way))


@pytest.mark.parametrize("time", ["Date", "Time"])
def test_either_part_may_be_named_as_the_time(time):
    assert_in_order(*DATED["date and time"], np.random.default_rng(0).permutation(ROWS), time=time)


def test_an_hour_that_does_not_run_through_the_file_orders_nothing():
    _, rows, _ = read({"hour": np.random.default_rng(0).integers(0, 24, ROWS)})
    assert own_series(rows.x.cells).time is None


def test_a_time_that_cannot_be_read_is_refused_unless_it_is_ignored():
    columns = {"timestamp": T.strftime("%Hh%M, day %j")}
    with pytest.raises(FeduqError, match='"timestamp" seems to be the time, but cannot be read'):
        windowed(*read(columns)[1:], split=True)
    assert len(windowed(*read(columns, ignore="timestamp")[1:], split=True))
