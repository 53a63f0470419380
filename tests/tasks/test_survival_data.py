"""The tables that survival must not take as they are: columns of the follow-up, other codings, and late entries."""

import warnings

import numpy as np
import pandas as pd
import pytest
from samples import follow_up

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.data.follow_up import may_mean_censored

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
OUTCOME = {"target": "days", "event": "died"}
QUICK = OUTCOME | {"horizon": 300, "method": "global", "rounds": 1, "local_steps": 1}
ROWS, RNG = follow_up(400, 0)[0], np.random.default_rng(1)
DIED, DAYS, CHANCE = ROWS["died"] == 1, ROWS["days"], RNG.random(400)
ENTRY = pd.Timestamp("2015-01-01") + pd.to_timedelta(RNG.integers(0, 1500, 400), "D")
END = ENTRY + pd.to_timedelta(DAYS.round(), "D")


def coded(frame, censored, event):
    return frame.assign(died=frame["died"].map({0: censored, 1: event}))


@pytest.mark.parametrize(
    "columns",
    [
        {"leak": (DAYS / 30.4).round()},
        {"enrolled": ENTRY, "leak": END},
        {"first_age": 40 + 40 * CHANCE, "leak": 40 + 40 * CHANCE + DAYS / 365},
        {"last_contact": END},
        {"leak": END.where(DIED)},
        {"leak": pd.Series(RNG.choice(["cancer", "heart"], 400)).where(DIED & (CHANCE < 0.8))},
        {"leak": DIED * RNG.integers(1, 4, 400)},
        {"died_in_hospital": 1 * (DIED & (CHANCE < 0.3))},
    ],
)
def test_a_column_that_is_known_only_after_follow_up_is_refused(columns):
    with pytest.raises(FeduqError, match=f'Pass --ignore "{[*columns][-1]}".$'):
        feduq.fit("linear", ROWS.assign(**columns), **QUICK)


def test_columns_that_only_predict_well_pass():
    score = RNG.normal(size=400)
    time, end = 300 * np.exp(score + RNG.normal(size=400) / 50), RNG.uniform(0, 900, 400)
    frame = pd.DataFrame({"score": score, "grade": np.where(score < -1, "high", "low"), "born": ENTRY})
    feduq.fit("linear", frame.assign(days=np.minimum(time, end), died=time <= end), **QUICK)


@pytest.mark.parametrize("job", ["fit", "describe"])
@pytest.mark.parametrize(
    ("usual", "other", "positive", "message"),
    [
        (("Alive", "Dead"), ("Alive", "Deceased"), "Dead", 'At c, the event "died" has deceased'),
        ((0, 1), (1, 2), "2", 'At a, the event "died" has 0'),
        ((0, 1), (1, 2), "1", 'At c, the event "died" has 2'),
    ],
)
def test_a_site_with_another_coding_of_the_event_is_refused(job, usual, other, positive, message):
    sites = {"a": coded(ROWS, *usual), "b": coded(ROWS, *usual), "c": coded(ROWS, *other)}
    with pytest.raises(FeduqError, match=message):
        getattr(feduq, job)(*["linear"] * (job == "fit"), sites, **OUTCOME, positive=positive)


@pytest.mark.parametrize("word", ["Deceased", "Daed"])
def test_another_spelling_of_the_event_does_not_count_as_censored(word):
    frame = coded(ROWS, "Alive", "Dead")
    frame.loc[3, "died"] = word
    with pytest.raises(FeduqError, match=f'"{word}" in the event "died" is like a value of positive'):
        feduq.fit("linear", frame, **QUICK, positive="Dead")


def test_later_rows_are_held_to_the_coding_of_training(tmp_path):
    sites = [coded(ROWS, "Alive", "Dead"), coded(ROWS[:30], "Alive", "Alive"), coded(ROWS[:99], "0", "1")]
    feduq.fit("linear", sites, **QUICK, positive=["Dead", "1"]).save(tmp_path / "model")
    model, new = feduq.load(tmp_path / "model"), follow_up(200, 1)[0]
    feduq.evaluate(model, coded(new, "ALIVE", "dead"))
    for job, coding in ((feduq.evaluate, (2, 1)), (feduq.calibrate, ("Alive", "Gone"))):
        with pytest.raises(FeduqError, match=r"has (2|Gone), unlike in training"):
            job(model, coded(new, *coding))


def test_arrays_without_any_positive_value_are_refused():
    x, y = ROWS[["age"]].to_numpy(), ROWS[["days", "died"]].to_numpy()
    with pytest.raises(FeduqError, match="the event has 0, 1, none of which is positive"):
        feduq.fit("linear", [(x, y + np.array([0, 1])), (x, y)], task="survival", positive="2")


def test_an_event_that_is_named_like_censoring_needs_its_value():
    assert all(map(may_mean_censored, ["CNSR", "cens", "is_censored", "Alive", "survived", "event_free", "no_event"]))
    assert not any(map(may_mean_censored, ["status", "DEATH_EVENT", "death_censored_graft_failure", "sensor"]))
    frame = ROWS.assign(CNSR=1 - ROWS["died"]).drop(columns="died")
    with pytest.raises(FeduqError, match="--positive 0"):
        feduq.fit("linear", frame, **QUICK | {"event": "CNSR"})
    turned, plain = (
        feduq.fit("linear", frame, **QUICK | {"event": "CNSR", "positive": "0"}),
        feduq.fit("linear", ROWS, **QUICK),
    )
    np.testing.assert_allclose(turned.predict(ROWS).risk, plain.predict(ROWS).risk)


def test_staggered_entry_neither_holds_out_the_latest_rows_nor_makes_their_year_an_input():
    rng = np.random.default_rng(0)
    age, entry = rng.normal(size=3000), rng.integers(0, 1500, 3000)
    time, dates = rng.exponential(900 / np.exp(age)), pd.Timestamp("2018-01-01") + pd.to_timedelta(entry, "D")
    frame = pd.DataFrame({"age": age, "diagnosed": dates, "year": dates.year})
    frame = frame.assign(days=np.minimum(time, 1510 - entry), died=time <= 1510 - entry)
    model = feduq.fit("linear", frame, **QUICK | {"horizon": 730, "rounds": 5})
    risk = model.predict(frame.drop(columns="year")).risk
    assert risk.mean() == pytest.approx(np.mean(time <= 730), abs=0.05)
    with pytest.raises(FeduqError, match="latest rows have been followed least"):
        feduq.fit("linear", frame, **QUICK, holdout_by="time")


@pytest.mark.parametrize("secure", [False, True])
def test_a_site_whose_time_has_another_unit_is_named(secure):
    sites = {"a": ROWS, "b": follow_up(400, 1, longest=150)[0], "c": ROWS.assign(days=DAYS / 30.4), "d": ROWS}
    with warnings.catch_warnings(record=True, action="always", category=FeduqWarning) as said:
        feduq.fit("linear", sites, **QUICK, secure=secure)
    assert [str(own.message)[:12] for own in said if "another unit" in str(own.message)] == ['At c, "days"']
    with pytest.warns(FeduqWarning, match='At c, "days" .* another unit'):
        feduq.describe(sites, **OUTCOME, secure=secure)


def test_coefficients_and_explanations_name_their_outcome(cli, tmp_path):
    frame = coded(ROWS, "survived", "died").drop(columns="days")
    plain = feduq.fit("linear", frame, target="died", method="global", rounds=1)
    assert 'log odds ratio of "survived"' in str(plain.coefficients())
    named = feduq.fit("linear", frame, target="died", method="global", rounds=1, positive="died")
    assert 'log odds ratio of "died"' in str(named.coefficients())
    named.save(tmp_path / "model")
    frame[:2].to_csv(tmp_path / "new.csv", index=False)
    assert cli("predict model new.csv --explain --out answers.csv")[0] == 0
    assert pd.read_csv(tmp_path / "answers.csv")["explanation"][0].startswith("log-odds of died: ")
