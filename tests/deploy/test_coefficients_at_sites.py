"""Real sites give the pooled coefficients, or say that they could not."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from plain_fits import cohort, expected_coefficients

import feduq
from feduq.deploy.folders import FederationFolder, SiteFolder
from feduq.inference.predictor import unwrap
from feduq.statistics.coefficient_sums import NewtonSums, TermCounts, _common

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


def fitted(nearby, frame, pin=False, **settings):
    """The families are dealt to three sites."""
    own = {name: value for name, value in settings.items() if name != "secure"}
    columns = [name for name in ("age", "flag", *own.values()) if name in frame]
    for number, name in enumerate("abc"):
        frame.loc[frame.family % 3 == number, columns].to_csv(path := nearby.home / f"{name}.csv", index=False)
        nearby.add(name, path, **own)
        FederationFolder(nearby.home / "fed").enroll(SiteFolder(nearby.home / name).key.public_key(), name)
    if pin:
        nearby.agree_on_roster()
    return feduq.fit("linear", federation=nearby.home / "fed", method="global", rounds=1, **settings)


@pytest.mark.parametrize(
    ("pin", "settings"),
    [(False, {"target": "days", "event": "died"}), (True, {"target": "ill", "group": "family"})],
)
def test_masked_sites_give_the_coefficients_of_the_pooled_rows(nearby, pin, settings):
    frame = cohort().assign(flag=lambda own: 1 * (own.family % 3 == 0))  # which is constant at each site
    predictor = fitted(nearby, frame, pin, secure=True, **settings)
    cuts = getattr(unwrap(predictor).schema.task, "cuts", None)
    expected = expected_coefficients(frame, frame[["age", "flag"]], settings["target"], cuts, "group" in settings)
    pd.testing.assert_frame_equal(predictor.coefficients(), expected, check_names=False, rtol=1e-5, atol=1e-6)


def test_a_category_that_is_constant_at_each_site_has_its_terms(nearby):
    frame = cohort().assign(flag=lambda own: np.where(own.family % 3 == 0, "north", "south"))
    table = fitted(nearby, frame, target="ill").coefficients()
    x = pd.DataFrame({"age": frame.age, "flag = north": 1 * (frame.flag == "north")})
    pd.testing.assert_frame_equal(table, expected_coefficients(frame, x, "ill"), check_names=False, rtol=1e-5)


def test_no_small_count_of_a_term_follows_from_the_large_one(nearby, monkeypatch):
    told, compute = [], TermCounts.compute
    monkeypatch.setattr(TermCounts, "compute", lambda *own: told.append(compute(*own)) or told[-1])
    frame = cohort()
    few = frame.index.isin(frame.index[frame.family % 3 == 0][:3])
    fitted(nearby, frame.assign(flag=1 * np.where(frame.family % 3 == 0, few, frame.ward == "a")), target="ill")
    first = next(own for own in told if not own.above[1])
    assert (first.unusual[1], first.below[1]) == (0, (frame.family % 3 == 0).sum())


def test_without_masks_a_site_sums_no_row_that_an_interval_of_time_singles_out(nearby):
    predictor = fitted(nearby, cohort(), target="days", event="died", secure=False)
    assert unwrap(predictor).record.coefficients.rows == 445


def test_a_site_refuses_to_send_unmasked_what_it_sums_only_for_masks(nearby, monkeypatch):
    monkeypatch.setattr("feduq.jobs.coefficients.NewtonSums", partial(NewtonSums, masked=True))
    with pytest.raises(feduq.FeduqError, match="did not send its sums"):
        fitted(nearby, cohort(), target="days", event="died", secure=False).coefficients()
    assert b"only under masks" in nearby.sent


def test_a_site_leaves_out_the_row_that_alone_moves_a_term_there_and_the_result_says_so(nearby):
    frame = cohort()
    first = frame.index[frame.family % 3 == 0][:5]  # the last has the flag, and the others leave with it
    frame["flag"] = 1 * np.where(frame.family % 3 == 0, frame.index == first[-1], frame.ward == "a")
    predictor = fitted(nearby, frame, target="cost", secure=False)
    with pytest.warns(feduq.FeduqWarning, match="not those of the pooled rows. They rest on 445 of 450"):
        table = predictor.coefficients()
    rest = frame.drop(first)
    np.testing.assert_allclose(table, expected_coefficients(rest, rest[["age", "flag"]], "cost"), rtol=1e-6, atol=1e-9)


def test_a_site_sums_no_row_that_its_sums_would_single_out():
    rng, rows = np.random.default_rng(0), np.arange(200)
    x = np.column_stack([rows % 2, rng.normal(size=(200, 2))])
    assert len(_common(x, None, rows, 5)) == 200
    last = rows == 199
    for column in (x[:, 1] + x[:, 2] + last, rng.normal(size=200) + 1e3 * last, np.where(last, 1.0, np.nan)):
        assert _common(np.column_stack([x, column]), None, rows, 5).tolist() == rows[4:-1].tolist()
    assert _common(x, 1 * last, rows, 5).tolist() == rows[4:-1].tolist()  # a group of one beside one other group
    assert not len(_common(np.column_stack([last, x]), None, rows, 5))  # one event
    assert not len(_common(rng.normal(size=(10, 12)), None, rows[:10], 5))  # fewer rows than terms
