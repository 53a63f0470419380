"""Real sites find a reversed outcome and shifted codes by themselves, and may lack a column."""

import json
import warnings

import numpy as np
import pytest
from samples import clinic

import feduq
from feduq.deploy.folders import FederationFolder, SiteFolder

SETTINGS = {"target": "ill", "ignore": "score", "method": "global", "rounds": 2}


def enrol(nearby, change):
    """The change is made at the site b."""
    paths = [nearby.home / f"{name}.csv" for name in "abc"]
    for seed, path in enumerate(paths):
        (change(clinic(150, seed)) if path.stem == "b" else clinic(150, seed)).to_csv(path, index=False)
        nearby.add(path.stem, path, path, target="ill")
        FederationFolder(nearby.home / "fed").enroll(SiteFolder(nearby.home / path.stem).key.public_key(), path.stem)
    return paths


def miscoded(frame):
    return frame.assign(ill=1 - frame.ill, pain=frame.pain - 1)


def fit(nearby, **settings):
    with warnings.catch_warnings(record=True, action="always") as said:
        predictor = feduq.fit("linear", federation=nearby.home / "fed", **SETTINGS | settings)
    return predictor, [str(own.message) for own in said if "train again" in str(own.message)]


@pytest.mark.parametrize("secure", [True, False])
def test_a_miscoded_site_names_its_columns_and_nothing_else(nearby, secure):
    enrol(nearby, miscoded)
    predictor, (outcome, codes) = fit(nearby, secure=secure)
    assert outcome.startswith('At b, "ill" rises')
    assert codes.startswith('At b, the codes of "pain"')
    assert b"is coded" not in nearby.sent
    asked = [json.loads(line)["asked"] for line in (nearby.home / "b/audit.jsonl").read_text().splitlines()]
    (votes,) = (own for own in asked if own["measure"] and own["measure"]["statistic"] == "coding_votes")
    assert bool(votes["masking"]) == secure
    predictor.save(nearby.home / "model")
    assert "may be reversed at b" in (nearby.home / "model/model.json").read_text()


def test_a_pinned_site_tells_only_its_log(nearby, caplog):
    enrol(nearby, miscoded)
    nearby.agree_on_roster()
    with caplog.at_level("INFO", "feduq"):
        assert fit(nearby)[1] == []
    assert "differs from the others in pain: it is coded 0 to 3, but elsewhere 1 to 4" in caplog.text
    assert caplog.text.count("as if its coding were reversed") == 1


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize("categorical", [(), "pain"])
def test_a_column_that_a_masked_site_lacks_gives_the_simulations_model(nearby, categorical):
    paths, new = enrol(nearby, lambda frame: frame.drop(columns="pain")), clinic(50, 9)
    real, simulated = (
        fit(nearby, categorical=categorical)[0],
        feduq.fit("linear", paths, **SETTINGS, categorical=categorical),
    )
    np.testing.assert_allclose(real.predict(new).probabilities, simulated.predict(new).probabilities, atol=1e-4)
    assert not np.allclose(real.predict(new.assign(pain=1)).probabilities, real.predict(new).probabilities)
    assert feduq.evaluate(real, federation=nearby.home / "fed")["rows"] == 450
    without, has = (feduq.load(next((nearby.home / name / "models").iterdir())) for name in "ba")
    np.testing.assert_allclose(
        without.predict(new.drop(columns="pain")).probabilities, real.predict(new.assign(pain=None)).probabilities
    )
    with pytest.raises(feduq.FeduqError, match='no column "pain"'):
        has.predict(new.drop(columns="pain"))
