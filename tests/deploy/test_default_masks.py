"""A job across three or more real sites is masked unless it cannot be, and loses no warning by that."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

import feduq
from feduq.deploy.folders import FederationFolder, SiteFolder
from feduq.statistics.registry import QUERIES

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


def hospital(seed, rows=150):
    rng = np.random.default_rng(seed)
    age, chol = rng.integers(30, 80, rows), rng.normal(240, 45, rows).round()
    frame = pd.DataFrame({"age": age, "chol": chol, "sex": rng.choice(["male", "female"], rows)})
    return frame.assign(smoker=rng.integers(0, 2, rows), ill=np.where(age + rng.normal(0, 12, rows) > 55, "yes", "no"))


def enrol(nearby, change=lambda frame: frame, names="abc", tests="abc"):
    """The change is made at the site b."""
    paths = [nearby.home / f"{name}.csv" for name in names]
    for seed, (name, path) in enumerate(zip(names, paths, strict=True)):
        (change(hospital(seed)) if name == "b" else hospital(seed)).to_csv(path, index=False)
        nearby.add(name, path, path if name in tests else None, target="ill")
        FederationFolder(nearby.home / "fed").enroll(SiteFolder(nearby.home / name).key.public_key(), name)
    return paths


def fit(nearby, **settings):
    with warnings.catch_warnings(record=True, action="always") as said:
        predictor = feduq.fit("auto", federation=nearby.home / "fed", target="ill", **{"rounds": 2} | settings)
    return predictor, " ".join(str(own.message) for own in said)


def asked_in_the_clear(nearby):
    entries = [json.loads(line)["asked"] for line in (nearby.home / "b/audit.jsonl").read_text().splitlines()]
    plain = [own for own in entries if not own["masking"] and (own["train"] or own["measure"])]
    return {own["measure"]["statistic"] if own["measure"] else "train" for own in plain}


def test_a_default_fit_is_masked_and_gives_the_simulations_answers(nearby):
    paths = enrol(nearby)
    short = {"rounds": 4, "early_stopping": True}  # which is the default only where no rounds are named
    (real, said), simulated = fit(nearby, **short), feduq.fit("auto", paths, target="ill", **short)
    assert real.config["method"] == "cross-ensemble"
    assert real.config["secure"] is True
    assert "secure" not in simulated.config
    assert all(QUERIES[name].public for name in asked_in_the_clear(nearby))
    assert not said
    new = hospital(9)
    np.testing.assert_allclose(real.predict(new).probabilities, simulated.predict(new).probabilities, atol=1e-4)


def test_a_simulation_does_not_write_that_it_has_no_masks():
    assert "secure" not in feduq.fit("linear", hospital(0), target="ill", rounds=1, secure=False).config


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"secure": False}, "secure is off"),
        ({"aggregator": "median"}, "median needs each worker's update"),
        ({"method": "local-ensemble"}, "local-ensemble needs each site's own part"),
        ({"min_workers": 2}, "takes no min_workers"),
    ],
)
def test_a_job_without_masks_says_why_and_what_the_coordinator_sees(nearby, settings, why):
    enrol(nearby)
    predictor, said = fit(nearby, **settings)
    assert why in said
    assert "The coordinator sees of each site its case mix" in said
    assert "train" in asked_in_the_clear(nearby)
    assert predictor.config.get("secure") == settings.get("secure")


def test_two_sites_have_no_masks(nearby):
    enrol(nearby, names="ab")
    assert "they need 3 sites" in fit(nearby)[1]


ODD = {
    "mmol/L": (lambda frame: frame.assign(chol=frame.chol / 38.67), 'At b, "chol"', "chol"),
    "a larger unit": (lambda frame: frame.assign(chol=frame.chol * 1000), 'At b, "chol"', "chol"),
    "1 and 2": (lambda frame: frame.assign(smoker=frame.smoker + 1), 'At b, "smoker"', "smoker"),
    "categories": (lambda frame: frame.assign(sex=frame.sex.str[0]), 'At b, "sex"', "sex"),
    "labels": (lambda frame: frame.replace({"ill": {"yes": "sick"}}), "The labels of b differ", "the target"),
}


@pytest.mark.parametrize("kind", ODD)
def test_a_site_that_differs_names_the_column_and_no_figure(nearby, kind):
    change, warning, _ = ODD[kind]
    enrol(nearby, change)
    said = fit(nearby, method="global")[1]
    assert warning in said
    assert "At a" not in said
    assert "At c" not in said
    assert b"averages" not in nearby.sent


@pytest.mark.parametrize("kind", ODD)
def test_a_pinned_site_that_differs_says_so_only_in_its_log(nearby, kind, caplog):
    change, warning, column = ODD[kind]
    enrol(nearby, change)
    nearby.agree_on_roster()
    with caplog.at_level("INFO", "feduq"):
        assert warning not in fit(nearby, method="global")[1]
    assert any("This site differs" in line and column in line for line in caplog.messages)


def test_a_site_is_not_named_for_the_mixed_units_of_the_rest(nearby):
    paths = enrol(nearby, lambda frame: frame.assign(chol=frame.chol / 38.67))
    hospital(2).assign(chol=lambda own: own.chol.mask(own.index < 50, 0)).to_csv(paths[2], index=False)
    said = fit(nearby, method="global")[1]
    assert ('At b, "chol"' in said, "At a" in said) == (True, False)


def test_a_category_that_one_site_has_few_of_does_not_make_unseen_ones_familiar(nearby):
    paths = enrol(nearby)
    for seed, path in enumerate(paths):
        wards = np.resize([*"pqrs"], 150) if seed else [*"rrrrssss", *np.resize([*"pq"], 142)]
        hospital(seed).assign(ward=wards).to_csv(path, index=False)
    assert set(fit(nearby, rounds=8)[0].predict(hospital(9).assign(ward="z")).status) == {"unfamiliar"}


def one_gap(frame):
    return frame.assign(chol=frame.chol.mask(frame.index == 0))


def test_what_a_site_withholds_from_a_sum_is_told_unless_it_is_pinned(nearby, caplog):
    enrol(nearby, one_gap)
    assert "b withheld the covariances of unusual values," in fit(nearby, calibration_share=0)[1]
    nearby.agree_on_roster()
    with caplog.at_level("INFO", "feduq"):
        assert "withheld" not in fit(nearby, calibration_share=0)[1]
    assert "Withheld the covariances of unusual values," in caplog.text


def test_what_a_site_withholds_in_several_folds_is_named_once(nearby):
    enrol(nearby, lambda frame: one_gap(frame).assign(age=frame.age.mask(frame.index.isin([1, 2]))))
    said = fit(nearby, method="cross-ensemble")[1]
    assert 0 < said.count("the covariances of unusual values") <= said.count(" withheld ")


def test_evaluate_is_masked_whatever_the_model_says_and_does_without_a_site_that_has_no_test_rows(nearby):
    paths = enrol(nearby, tests="ab")
    predictor, _ = fit(nearby, secure=False)
    with pytest.warns(feduq.FeduqWarning, match="c withheld its figures|masks have hidden little") as said:
        run = feduq.evaluate(predictor, federation=nearby.home / "fed")
    assert len(said) == 2
    assert (run["rows"], run["workers"]) == (300, {})
    assert run["accuracy"] == pytest.approx(feduq.evaluate(predictor, paths[:2])["accuracy"])


def test_a_job_resumes_with_the_sites_that_it_began_with(nearby):
    enrol(nearby)
    whole, folder = fit(nearby, rounds=3, members=2)[0], nearby.home / "checkpoints"

    def stop(name, request, reply):
        if b'"round": 2' in b"".join(request):
            raise KeyboardInterrupt
        return reply

    nearby.tamper, plain = stop, nearby.tamper
    with pytest.raises(KeyboardInterrupt):
        fit(nearby, rounds=3, members=2, resume=folder)
    nearby.tamper = plain
    enrol(nearby, names="d")
    np.testing.assert_allclose(
        fit(nearby, rounds=3, members=2, resume=folder)[0].sample(hospital(9)), whole.sample(hospital(9))
    )


def test_an_absurd_age_and_an_unseen_category_are_unfamiliar_where_much_is_rare(nearby):
    def with_flags(frame, seed):
        rng = np.random.default_rng(seed)
        return frame.assign(**{f"flag{at}": (rng.random(len(frame)) < 0.02).astype(int) for at in range(6)})

    paths = enrol(nearby)
    for seed, path in enumerate(paths):
        with_flags(pd.read_csv(path), seed).to_csv(path, index=False)
    predictor, new = fit(nearby, rounds=8)[0], with_flags(hospital(9, 2000), 9)
    assert (predictor.predict(new).status == "unfamiliar").mean() <= 0.08
    assert set(predictor.predict(new.assign(age=500)).status) == {"unfamiliar"}
    assert set(predictor.predict(new.assign(sex="other")).status) == {"unfamiliar"}
