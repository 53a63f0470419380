import numpy as np
import pytest
from samples import follow_up

import feduq
from feduq.deploy.folders import FederationFolder, SiteFolder

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SETTINGS = {"target": "days", "event": "died", "horizon": 300, "rounds": 2, "members": 2, "hidden": [8]}


def enrol(nearby):
    paths = [nearby.home / f"{name}.csv" for name in "abc"]
    for seed, path in enumerate(paths):
        follow_up(200, seed)[0].to_csv(path, index=False)
        nearby.add(path.stem, path, path, target="days")
        FederationFolder(nearby.home / "fed").enroll(SiteFolder(nearby.home / path.stem).key.public_key(), path.stem)
    return paths


def test_masked_sites_give_the_simulations_model_and_its_figures(nearby):
    paths, new = enrol(nearby), follow_up(50, 9)[0]
    real, simulated = feduq.fit("mlp", federation=nearby.home / "fed", **SETTINGS), feduq.fit("mlp", paths, **SETTINGS)
    assert real.config["secure"]
    np.testing.assert_allclose(real.predict(new).survival, simulated.predict(new).survival, atol=1e-4)
    summed, exact = feduq.evaluate(real, federation=nearby.home / "fed"), feduq.evaluate(real, paths)
    for name in ("c_index", "brier", "auroc", "coverage"):
        assert summed[name] == pytest.approx(exact[name], abs=0.002)


def test_sites_with_a_roster_hold_every_job_to_one_event(nearby):
    enrol(nearby)
    nearby.agree_on_roster()
    assert feduq.fit("mlp", federation=nearby.home / "fed", **SETTINGS).classes == [False, True]
    with pytest.raises(feduq.FeduqError, match="holds every job to the event of its first"):
        feduq.fit("mlp", federation=nearby.home / "fed", **SETTINGS | {"event": "ward", "positive": "east"})


@pytest.mark.parametrize("pin", [False, True])
def test_masked_sites_find_a_column_of_the_follow_up_and_another_coding_of_the_event(nearby, pin):
    for seed, (name, word) in enumerate({"a": "dead", "b": "dead", "c": "lost their life"}.items()):
        frame = follow_up(200, seed)[0]
        frame = frame.assign(died=frame["died"].map({0: "alive", 1: word}), weeks=frame["days"] // 7)
        frame.to_csv(path := nearby.home / f"{name}.csv", index=False)
        nearby.add(name, path, target="days")
        FederationFolder(nearby.home / "fed").enroll(SiteFolder(nearby.home / name).key.public_key(), name)
    nearby.agree_on_roster(pin)
    with pytest.raises(feduq.FeduqError, match='At c, the event "died" has lost their life'):
        feduq.fit("mlp", federation=nearby.home / "fed", **SETTINGS, positive="dead")
    with pytest.raises(feduq.FeduqError, match='"weeks" tells how long'):
        feduq.fit("mlp", federation=nearby.home / "fed", **SETTINGS, positive=["dead", "lost their life"])
