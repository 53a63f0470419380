"""Validation, the promises and their reports across real sites, and the thresholds of small ones."""

import numpy as np
import pytest
from samples import OUTCOME, assert_same_figures, risks

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.holdout import SCALING, THRESHOLDS, TRAINING, Holdout
from feduq.federation.protocol import Setup
from feduq.worker.site_worker import SiteWorker

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SETTINGS = OUTCOME | {"rounds": 2, "local_steps": 5, "engine": "loop"}
PROMISES = {"subgroups": "sex,age:50", "max_error": 0.2, "sensitivity": 0.8, "class_weight": "balanced"}


def enrol(nearby, sizes, change=lambda frame: frame, **policy):
    paths = [nearby.home / f"site{number:02}.csv" for number in range(len(sizes))]
    for seed, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        change(risks(size, seed, shift=-seed % 3)).to_csv(path, index=False)
        nearby.add(path.stem, path, path, **policy)
    return paths


def test_validation_and_its_promises_are_the_simulations(nearby):
    paths, settings = enrol(nearby, (500, 400, 300), min_rows=1), SETTINGS | PROMISES | {"members": 2}
    real, simulated = (
        feduq.validate("linear", federation="fed", **settings),
        feduq.validate("linear", paths, **settings),
    )
    assert_same_figures(real.left_out, simulated.left_out, abs=1e-4)
    assert real.left_out[0]["alone"]["rows"] == 500
    assert not list(nearby.home.glob("*/kept/*"))


def test_real_sites_get_the_same_first_pages(nearby, cli):
    paths = enrol(nearby, (300, 300))
    feduq.fit("linear", federation="fed", **SETTINGS | PROMISES | {"local_steps": 20}).save("model")
    assert cli("evaluate model --federation fed --out real")[0] == 0
    assert cli(f"evaluate model --test {paths[0]} --test {paths[1]} --out here")[0] == 0
    real, here = (
        (nearby.home / name / "report.html").read_text().partition("<details")[0] for name in ("real", "here")
    )
    assert real.count("<img") == here.count("<img") == 6
    assert real.count('class="finding ') == here.count('class="finding ') >= 6


def test_a_site_finds_its_held_out_rows_again_in_the_coordinators_copy(nearby):
    paths = enrol(nearby, (500, 400))
    real, simulated = feduq.fit("linear", federation="fed", **SETTINGS), feduq.fit("linear", paths, **SETTINGS)
    at_site = feduq.calibrate(real, paths[1])
    expected = feduq.calibrate(simulated, paths[1]).predict(paths[0]).probabilities
    np.testing.assert_allclose(at_site.predict(paths[0]).probabilities, expected, atol=1e-4)


def test_a_closed_column_names_no_subgroup_and_a_small_subgroup_has_no_figures(nearby):
    enrol(
        nearby, (300, 300), lambda frame: frame.assign(age=np.where(frame.index < 3, 99, frame["age"])), ignore="noise"
    )
    with pytest.raises(FeduqError, match='"noise" is closed by the site'):
        feduq.fit("linear", federation="fed", subgroups="noise:0", **SETTINGS)
    run = feduq.evaluate(feduq.fit("linear", federation="fed", subgroups="age:95", **SETTINGS), federation="fed")
    assert list(run["subgroups"]["age"]) == ["below 95"]
    assert "the figures of subgroups of age, over fewer than 5 rows" in run["withheld"]["site00"]


@pytest.mark.parametrize("share", [0.05, 0.25])
def test_a_small_sites_rows_set_the_thresholds_as_often_as_any_but_never_fewer_than_min_rows(share):
    model = feduq.fit("linear", risks(99), **SETTINGS)._model
    rows, counts = sources.read(risks(40), "", parse_settings(SETTINGS), labelled=True), []
    worker = SiteWorker("small", rows, lambda _: model.network, 5, {})
    for seed in range(600):
        setup = Setup(model.schema, model.record.setup.model, Holdout(share, seed, top_up=True))
        encoded = worker._prepare(setup).encoded
        parts = [encoded.places("small", use) for use in (TRAINING, SCALING, THRESHOLDS)]
        assert sorted(np.concatenate(parts)) == list(range(40))
        counts.append(len(parts[2]))
    assert not {1, 2, 3, 4} & set(counts)
    assert np.mean(counts) == pytest.approx(40 * share * 2 / 3, abs=0.25)


def test_a_model_says_why_it_has_no_guarantee_where_sites_withhold_or_are_absent(nearby, cli):
    paths = enrol(nearby, (600, 30, 30, 30), lambda frame: frame.assign(person=frame.index + 1000 * frame["age"]))
    split = SETTINGS | {"method": "global"}  # which leaves the small sites too few held-out rows
    with pytest.warns(FeduqWarning, match="no coverage guarantee: sites withheld"):
        feduq.fit("linear", federation="fed", group="person", **split).save("model")
    assert "no coverage guarantee" in cli(f"evaluate model --test {paths[0]} --out report")[2]
    assert "no_guarantee" not in feduq.evaluate(
        feduq.fit("linear", federation="fed", **split | {"ignore": "dose,site,person"}), paths[0]
    )
    with pytest.warns(FeduqWarning, match="no coverage guarantee for rows like those of site01"):
        feduq.fit("linear", federation="fed", min_workers=2, on_round=lambda info: nearby.off.add("site01"), **SETTINGS)


def test_the_scores_of_a_subgroup_with_few_rows_stay_at_the_site(nearby):
    enrol(nearby, (300, 300), lambda frame: frame.assign(age=np.where(frame.index < 4, 99, frame["age"])))
    with pytest.warns(FeduqWarning, match="no coverage guarantee"):
        predictor = feduq.fit(
            "linear", federation="fed", subgroups="age:95", coverage=0.3, calibration_share=0.9, **SETTINGS
        )
    assert predictor.predict(risks(50).assign(age=99)).sets.all()


def test_validation_goes_on_without_a_site_that_drops_out(nearby):
    enrol(nearby, (300, 200, 100))

    def drop_out(name, request, reply):
        if b'"validation"' in request[0]:
            nearby.off.add("site02")
        return reply

    nearby.tamper = drop_out
    with pytest.warns(FeduqWarning, match="no figures for site02"):
        validation = feduq.validate("linear", federation="fed", min_workers=2, method="global", **SETTINGS)
    assert [own["worker"] for own in validation.left_out] == ["site00", "site01"]


def test_sites_agree_on_the_simulations_bins_log_scale_and_optimiser(nearby):
    paths = enrol(nearby, (1400, 1400), lambda frame: frame.assign(dose=np.exp(frame["dose"] / 5)), min_rows=1)
    settings = {
        "target": "dose",
        "ignore": ["outcome", "site"],
        "rounds": 3,
        "engine": "loop",
        "calibration_share": 0.1,
        "min_rows": 1,
    }
    real, simulated = feduq.fit("auto", federation="fed", **settings), feduq.fit("auto", paths, **settings)
    assert [real.config[name] for name in ("numbers", "target_scale", "optimizer")] == [
        "bins",
        "log",
        simulated.config["optimizer"],
    ]
    np.testing.assert_allclose(real.predict(paths[0]).upper, simulated.predict(paths[0]).upper, rtol=1e-3)
