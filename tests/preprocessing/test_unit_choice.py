"""Groups that only their values show, dates that move on with the time, and months under a trend."""

import warnings

import numpy as np
import pandas as pd
import pytest

import feduq
from feduq.config.settings import parse_settings
from feduq.errors import FeduqWarning
from feduq.inference.predictor import unwrap
from feduq.planning.datasets import read_datasets

ROWS = 400
PERSON = np.arange(ROWS) // 8


def visits(**columns):
    """Eight visits of each of 50 people, who have a sex, a weight and a level of their own."""
    rng = np.random.default_rng(0)
    sex, weight, level = (own[PERSON] for own in (rng.choice(["f", "m"], 50), *rng.normal(size=(2, 50))))
    x = rng.normal(size=ROWS)
    return pd.DataFrame({"sex": sex, "kg": 80 + 9 * weight, "x": x, "y": x + 2 * level} | columns)


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def chosen(frame):
    """Return the settings that the table leads to, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FeduqWarning)
        found = read_datasets(frame, None, None, parse_settings({"target": "y"}), []).chosen
    return found, " ".join(str(own.message) for own in caught)


def dated(days, first="2021-01-01"):
    return pd.Timestamp(first) + pd.to_timedelta(days, "D")


def fit(data, **settings):
    quick = {"target": "y", "rounds": 1, "engine": "loop", "method": "global"}
    return feduq.fit("linear", data, **quick | settings)


def inputs(data, **settings):
    return unwrap(fit(data, **settings)).schema.encoder.channel_names


@pytest.mark.parametrize("numbers", [PERSON + 1, 5001 + 7 * PERSON, 40_000_000 + 7919 * PERSON**2, None])
@pytest.mark.parametrize(("order", "lacks"), [(shuffled, []), (shuffled, ["kg"]), (pd.DataFrame, ["kg", "sex"])])
def test_a_number_of_people_is_the_group_under_any_name(numbers, order, lacks):
    numbers = [f"Z-{own}" for own in PERSON] if numbers is None else numbers
    assert chosen(order(visits(Proband=numbers).drop(columns=lacks)))[0] == {"group": "Proband"}


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_quantity_with_columns_that_follow_from_it_is_no_group(is_sorted):
    rng = np.random.default_rng(0)
    alter = rng.integers(0, 90, ROWS)
    frame = pd.DataFrame({"Alter": alter, "Jahrgang": 2020 - alter, "band": [f"band {own // 10}" for own in alter]})
    frame["y"] = alter / 10 + rng.normal(size=ROWS)
    assert chosen(frame.sort_values("Alter") if is_sorted else frame) == ({}, "")


def test_a_category_with_a_name_and_an_effect_is_no_group():
    rng = np.random.default_rng(0)
    job = rng.integers(1, 16, ROWS)
    y = rng.normal(size=16)[job] + rng.normal(size=ROWS)
    assert chosen(pd.DataFrame({"job": job, "title": np.array([*"qwertzuiopasdfgh"])[job], "y": y})) == ({}, "")


@pytest.mark.parametrize(("name", "values"), [("PLZ", 10_000 + 1777 * PERSON), ("zip", PERSON)])
def test_a_postcode_is_at_most_named(name, values):
    found, message = chosen(shuffled(visits(**{name: values}).drop(columns="kg").assign(rent=PERSON * 37 % 11)))
    assert not found
    assert f'"{name}"' in message


def test_rows_that_repeat_people_without_a_number_give_a_warning():
    found, message = chosen(visits(dob=dated(PERSON * 7919 % 20_000, "1940-01-01")))
    assert not found
    assert 'Rows with the same "dob" are alike' in message


def stays(first=0, span=700, rows=ROWS):
    rng = np.random.default_rng(first)
    day, x = first + rng.integers(span, size=rows), rng.normal(size=rows)
    out = dated(day + rng.integers(1, 30, rows))
    born = dated(rng.integers(20_000, size=rows), "1940-01-01")
    return pd.DataFrame(
        {"Aufnahme": dated(day), "Entlassung": out, "dob": born, "x": x, "y": x + rng.normal(size=rows)}
    )


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize(("span", "settings"), [(400, {}), (20, {}), (400, {"time": "Entlassung"})])
def test_a_date_that_moves_with_the_time_is_read_as_the_time_is_and_a_birth_stays(span, settings):
    model = fit(stays(span=span), **settings)
    names = unwrap(model).schema.encoder.channel_names
    assert model.config["time"] == settings.get("time", "Aufnahme")
    assert [own for own in names if "'s" not in own] == ["dob", "x"]
    assert "Entlassung's weekday" in names


def test_dates_with_the_month_first_move_together():
    frame = stays(span=360)
    for name in ("Aufnahme", "Entlassung"):
        frame[name] = frame[name].dt.strftime("%m/%d/%Y")
    assert chosen(frame) == ({"time": "Aufnahme"}, "")


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_a_moving_date_may_have_gaps_and_stays_an_input_if_rows_are_held_out():
    frame = stays(span=400).rename(columns={"Entlassung": "due"})
    frame["due"] = frame["due"].where(np.arange(ROWS) % 3 > 0)
    assert "due" not in inputs(frame)
    assert "due" in inputs(frame, holdout_by="row")


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize(
    ("span", "slope", "season", "read"), [(800, 1, 0, False), (1500, 1, 0, True), (800, 1, 2, True), (800, 0, 0, True)]
)
def test_the_month_is_no_input_where_a_trend_outweighs_the_season(span, slope, season, read):
    frame = stays(span=span)[["Aufnahme", "x", "y"]]
    years = (frame["Aufnahme"] - dated(0)).dt.days / 365
    frame["y"] += slope * years + season * np.sin(2 * np.pi * years)
    assert ("Aufnahme's month" in inputs(frame)) == read


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_a_reason_names_the_unusual_part_of_a_date_in_words():
    rng = np.random.default_rng(0)
    seen = dated(rng.integers(100, size=ROWS)) + pd.to_timedelta(rng.integers(9, 12, ROWS), "h")
    model = fit(visits(seen=seen)[["seen", "x", "y"]])
    (reason,) = model.predict(pd.DataFrame({"seen": [pd.Timestamp("2021-05-01 23:00")], "x": [0.0]})).reasons
    assert reason == "seen's hour is 23:00 (usually 9:00 to 11:00)"
