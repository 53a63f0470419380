import json

import numpy as np
import pytest
from samples import blobs, images, net, normed, sites

import feduq
from feduq.inference import model_files
from feduq.methods.registry import METHODS


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("model", "data"), [(normed, blobs(80)), ("cnn", images(80))])
def test_every_method_predicts_the_same_after_saving_and_loading(tmp_path, method, model, data):
    predictor = feduq.fit(model, data, method=method, workers=4, rounds=2, samples=3, swag_steps=3)
    predictor.save(tmp_path / "model")
    loaded = feduq.load(tmp_path / "model", model=None if model == "cnn" else model)
    assert (loaded.sample(data[0]) == predictor.sample(data[0])).all()
    np.testing.assert_equal(vars(loaded.predict(data[0])), vars(predictor.predict(data[0])))
    assert (loaded.method, loaded.classes, loaded.config) == (method, predictor.classes, predictor.config)


@pytest.fixture
def saved(tmp_path):
    feduq.fit(net, sites(20), rounds=1).save(tmp_path / "model")
    return tmp_path / "model"


def edit(path, **values):
    (path / "model.json").write_text(json.dumps(json.loads((path / "model.json").read_text()) | values))


def test_loading_runs_no_code_that_the_model_names(saved, tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(saved, model={"name": f"{tmp_path}/trap.py:make", "hidden": []})
    with pytest.raises(feduq.FeduqError, match="Pass it again"):
        feduq.load(saved)
    assert not (tmp_path / "ran").exists()


def test_another_network_is_refused(saved):
    with pytest.raises(feduq.FeduqError, match="do not fit this model"):
        feduq.load(saved, normed)


def test_a_later_format_is_refused(saved):
    edit(saved, format=model_files.FORMAT + 1)
    with pytest.raises(feduq.FeduqError, match="Upgrade"):
        feduq.load(saved, net)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_a_truncated_file_is_named_as_damaged(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:-20])
    with pytest.raises(feduq.FeduqError, match="damaged"):
        feduq.load(saved, net)


def test_a_failed_save_leaves_the_old_model_whole(saved, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = {file.name: file.read_bytes() for file in saved.iterdir()}
    monkeypatch.setattr(model_files, "write_config", full)
    with pytest.raises(feduq.FeduqError, match="No space"):
        feduq.fit(net, sites(20), rounds=2).save(saved, overwrite=True)
    assert {file.name: file.read_bytes() for file in saved.iterdir()} == before


def test_a_loaded_model_does_not_change_with_its_file(tmp_path):
    x, y = blobs(90)
    feduq.fit("mlp", (x, y), workers=2, rounds=1).save(tmp_path / "model")
    loaded, weights = feduq.load(tmp_path / "model"), tmp_path / "model/weights.safetensors"
    before = loaded.predict(x)
    weights.write_bytes(bytes(weights.stat().st_size))
    np.testing.assert_equal(vars(loaded.predict(x)), vars(before))
