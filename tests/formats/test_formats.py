"""What earlier releases stored still opens, and answers as it did then."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from formats.make_samples import MODELS, SINCE_FORMAT_3, SINCE_FORMAT_4, answers, compared, resumable, table
from formats.open_defaults import JOBS, with_open_defaults
from formats.own_model import X, frozen_ensemble, partly_frozen
from samples import renyi_epsilon

import feduq
from feduq.checkpoints.migrations import rules_for
from feduq.config.config_file import read_config
from feduq.config.settings import parse_settings
from feduq.deploy import keys
from feduq.deploy.folders import FederationFolder, SiteFolder
from feduq.deploy.site.epsilon_ceiling import Ceiling
from feduq.planning.plan import asked_for
from feduq.privacy.renyi_filter import RenyiFilter
from feduq.report.repeat_statistics import flatten
from feduq.worker.local_workers import LocalWorkers

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("number", "name"), [*product([1, 3, 4], MODELS), *product([3, 4], SINCE_FORMAT_3), *product([4], SINCE_FORMAT_4)]
)
def test_a_saved_model_answers_as_it_did(number, name):
    folder = HERE / f"model-{number}"
    model, data, settings = (MODELS | SINCE_FORMAT_3 | SINCE_FORMAT_4)[name]
    predictor = feduq.load(folder / name, model if callable(model) else None, backbone=settings.get("backbone"))
    now = answers(predictor, data)
    for field, then in json.loads((folder / f"{name}.json").read_text()).items():
        if field == "reasons" and any("usually another" in own for own in then):  # today such categories are listed
            now[field] = [re.sub(r"usually [^)]+ more", "usually another", own) for own in now[field]]
        assert now[field] == (
            pytest.approx(np.array(then), rel=1e-3, abs=1e-5) if np.array(then).dtype == float else then
        )
    assert parse_settings(read_config(folder / name / "config.toml")).method == predictor.method


ENDS = {  # the weights that each released sample ended with when it was resumed by the release of format 3
    1: [[-0.578224, -0.181685, 0.504501], [0.048336, -0.265027, 0.014878]],
    3: [[-0.562991, -0.189727, 0.519069], [0.033094, -0.256993, 0.000320]],
}


@pytest.mark.parametrize("number", [1, 3, 4])
def test_a_checkpoint_goes_on_from_its_round(number, tmp_path, monkeypatch):
    rounds, train = [], LocalWorkers.train
    monkeypatch.setattr(
        LocalWorkers, "train", lambda self, request: rounds.append(request.round) or train(self, request)
    )
    resumed = resumable(shutil.copytree(HERE / f"checkpoint-{number}", tmp_path / "c"), number)
    assert rounds == [2, 3]
    expected = ENDS.get(number) or resumable(None, number).state_dicts()[0]["1.weight"]
    np.testing.assert_allclose(resumed.state_dicts()[0]["1.weight"], expected, atol=1e-5)


@pytest.mark.parametrize("number", [1, 3, 4])
def test_a_checkpoint_keeps_a_judged_method_and_its_budget(number, tmp_path, monkeypatch):
    monkeypatch.delattr(LocalWorkers, "train")
    folder = shutil.copytree(HERE / f"checkpoint-{number}-compare", tmp_path / "c")
    (then,), (now,) = json.loads((folder / "runs.json").read_text()), compared(folder).runs
    assert now["nll"] == then["nll"]
    assert now["epsilon_total"] == pytest.approx(then["epsilon_total"], rel=0.01)


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize(("number", "job"), list(product([1, 3, 4], JOBS)))
def test_a_checkpoint_keeps_the_defaults_that_it_began_with(number, job, tmp_path):
    folder = HERE / f"checkpoint-{number}-defaults"
    rounding = 3e-3 if number > 1 and job == "skewed" else 1e-4  # muon magnifies the processor's last digits
    now = with_open_defaults(job, shutil.copytree(folder / job, tmp_path / "c"))
    np.testing.assert_allclose(now, json.loads((folder / f"{job}.json").read_text()), rtol=1e-3, atol=rounding)


@pytest.mark.parametrize("named", [{}, {"stride": 4}, {"stride": 3}], ids=str)
def test_a_checkpoint_of_format_3_keeps_its_stride_and_its_settings(named, tmp_path):
    given = {"window": 8} | named
    (tmp_path / "checkpoint.json").write_text(json.dumps({"format": 3, "settings": given}))
    rules = rules_for(tmp_path)
    settings = parse_settings(given | rules.overrides(given))
    assert (settings.stride, asked_for(settings, rules)) == (named.get("stride", 4), given)


def test_results_keep_every_key_of_format_1(tmp_path):
    then = json.loads((HERE / "results-1.json").read_text())
    feduq.compare(then["config"].pop("model"), table(300), ood=table(9), **then["config"]).save(tmp_path / "out")
    now = json.loads((tmp_path / "out" / "results.json").read_text())
    assert now["format"] == 1
    assert flatten(then["runs"][0]).keys() <= flatten(now["runs"][0]).keys()


@pytest.mark.parametrize("number", [1])
def test_the_folders_of_a_federation_open_and_a_site_still_knows_what_it_has_spent(number, tmp_path, caplog):
    home = shutil.copytree(HERE / f"folders-{number}", tmp_path / "folders")
    (home / "site/private.key").write_bytes(keys.site_keys()["private.key"])  # the samples hold no secret
    federation, site = FederationFolder(home / "fed"), SiteFolder(home / "site")
    assert (site.invitation, site.invitation.address) == (federation.invitation, "hub.example:8443")
    assert federation.enrolled() == {"north": keys.read_public(home / "site/key.pub")}
    with caplog.at_level("INFO", "feduq"):
        Ceiling(site.path, parse_settings({"epsilon": 8}))
    spent = float(re.search(r"ε = ([\d.]+)", caplog.text)[1])
    steps = [{"rate": 0.1, "multiplier": 1.0, "steps": 5}]
    assert spent == pytest.approx(renyi_epsilon(steps, RenyiFilter(8, 1e-5).order), rel=0.01)


@pytest.mark.parametrize("number", [1, 3, 4])
def test_a_saved_ensemble_keeps_each_members_frozen_weights(number):
    predictor = feduq.load(HERE / f"model-{number}/frozen", partly_frozen)
    then = json.loads((HERE / f"model-{number}/frozen.json").read_text())
    np.testing.assert_allclose(predictor.sample(X[:6]), then, atol=1e-5)


@pytest.mark.parametrize("number", [1, 3, 4])
def test_a_checkpoint_with_frozen_weights_ends_as_its_release_would_have(number, tmp_path):
    resumed = frozen_ensemble(resume=shutil.copytree(HERE / f"checkpoint-{number}-frozen", tmp_path / "c"))
    then = json.loads((HERE / f"model-{number}/frozen.json").read_text())
    np.testing.assert_allclose(resumed.sample(X[:6]), then, atol=1e-5)


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_a_model_of_format_1_can_be_calibrated_at_a_site_and_saved_again(tmp_path):
    old = feduq.load(HERE / "model-1/table-swag")
    assert feduq.calibrate(old, table(300))._model.record.remarks["recalibrated_on"] < 100  # its held-out rows
    feduq.calibrate(old, table(500)[300:]).save(tmp_path / "model")
    assert feduq.evaluate(feduq.load(tmp_path / "model"), table(900)[500:])["coverage"] > 0.87
