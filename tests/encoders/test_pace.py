"""New logs are held to the order, the rate and the time zone of training's, however those were written."""

import numpy as np
import pandas as pd
import pytest

import feduq
from feduq import FeduqError

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
QUICK = {"method": "global", "rounds": 1, "local_steps": 2, "width": 4, "workers": 2, "window": 8, "horizon": 2}
FORMS = {
    "stamp": lambda t: {"t": t},
    "date": lambda t: {"date": t.floor("D")},
    "date and hour": lambda t: {"Date": t.date, "Hour": t.hour},
    "parts": lambda t: {"year": t.year, "month": t.month, "day": t.day, "hour": t.hour},
    "time": lambda t: {"Time": t.time},
}


def log(form, days=10):
    times, rng = pd.date_range("2024-01-01", periods=24 * days, freq="h"), np.random.default_rng(days)
    return pd.DataFrame(FORMS[form](times)).assign(level=rng.normal(size=len(times)), heat=rng.normal(size=len(times)))


@pytest.fixture(scope="module")
def models():
    return {form: feduq.fit("auto", log(form, 40), target="level", **QUICK) for form in FORMS}


@pytest.mark.parametrize("form", ["date and hour", "parts", "time"])
def test_a_split_time_gives_the_order_and_the_rate(models, form):
    model, new = models[form], log(form)
    np.testing.assert_allclose(model.predict(new[::-1]).mean[::-1], model.predict(new).mean, atol=1e-5)
    with pytest.raises(FeduqError, match=r"moves on by 2 hours at a step \(usually 60 minutes\)"):
        model.predict(new[::2])


def test_a_day_without_its_year_is_refused_though_the_year_was_no_input(models):
    with pytest.raises(FeduqError, match='"day" does not give the time as it did in training'):
        models["parts"].predict(log("parts").drop(columns="year"))


def test_a_spreadsheets_days_are_held_to_the_rate_of_dates(models):
    with pytest.raises(FeduqError, match="moves on by 2 hours"):
        models["stamp"].predict(log("stamp").assign(t=45292 + np.arange(240) / 24)[::2])


@pytest.mark.parametrize("form", ["date", "parts"])
@pytest.mark.usefixtures("torchlib_read_once")
def test_the_export_is_checked_on_times_that_the_model_accepts(models, form, tmp_path):
    models[form].export(tmp_path / "model.onnx")


def test_a_log_with_other_rows_at_each_time_is_refused(models):
    with pytest.raises(FeduqError, match=r"2 rows have the same t \(usually 1\). Remove repeated rows"):
        models["stamp"].predict(log("stamp").iloc[np.arange(480) // 2])
    with pytest.raises(FeduqError, match=r"12 rows have the same date \(usually 2\d\)"):
        models["date"].predict(log("date")[::2])
    assert not any("same" in own for own in models["date"].predict(log("date")[20:-20]).reasons)


def test_only_the_windows_that_hold_a_repeated_row_are_unfamiliar_for_it(models):
    answers = models["stamp"].predict(log("stamp").iloc[[*range(101), *range(100, 240)]])
    named = np.flatnonzero([own == "2 rows have the same t (usually 1)" for own in answers.reasons])
    assert named.tolist() == [*range(101, 108)]
    assert set(answers.status[named]) == {"unfamiliar"}


def test_stamps_with_a_zone_and_without_one_do_not_pass_for_each_other(models):
    def zoned(frame):
        return frame.assign(t=frame["t"].dt.tz_localize("Asia/Seoul"))

    with pytest.raises(FeduqError, match='"t" has a time zone, but in training it had none'):
        models["stamp"].predict(zoned(log("stamp")))
    model = feduq.fit("auto", zoned(log("stamp", 40)), target="level", **QUICK)
    assert len(model.predict(zoned(log("stamp"))).mean) == 240
    with pytest.raises(FeduqError, match='"t" has no time zone'):
        model.predict(log("stamp"))


def test_the_card_says_how_far_ahead_a_forecast_looks_and_which_time_it_expects(models, tmp_path):
    models["date and hour"].save(tmp_path / "model")
    card = (tmp_path / "model" / "README.md").read_text(encoding="utf-8")
    assert "each answer is for the target 2 rows (2 hours) ahead" in card
    assert "other columns. The usual step is 60 minutes" in card
