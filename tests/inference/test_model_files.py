import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import blobs, images, net, normed, sites

import feduq
from feduq.inference import model_description, model_files
from feduq.methods.registry import METHODS


@pytest.mark.parametrize(
    ("method", "model", "data"),
    [
        *((method, normed, blobs(80)) for method in METHODS),
        *((method, "cnn", images(80)) for method in ("global-ensemble", "mc-dropout", "swag", "laplace")),
    ],
)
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
    model_description.write_description(path, model_description.read_description(path) | values)


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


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
    edit(saved, format=model_description.FORMAT + 1)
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


def test_a_disk_that_fills_during_the_weights_gives_an_error_and_leaves_the_old_model(saved):
    resource = pytest.importorskip("resource")
    before, larger = content(saved), feduq.fit("mlp", sites(20), rounds=1)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(feduq.FeduqError, match=r"Cannot write .*too large"):
            larger.save(saved, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert content(saved) == before
    assert os.listdir(saved.parent) == ["model"]


def test_any_changed_digit_in_the_description_is_refused(saved):
    text = (saved / "model.json").read_text()
    # The first digit of each number, since the last of a float's may not change its value.
    places = [found.start() for found in re.finditer(r"(?<![\d.])\d", text)]
    assert len(places) > 50
    for at in places:
        (saved / "model.json").write_text(f"{text[:at]}{1 if text[at] == '2' else 2}{text[at + 1 :]}")
        with pytest.raises(feduq.FeduqError, match="damaged"):
            model_files.read_model(saved)


def test_other_line_endings_and_indentation_are_no_damage(saved):
    text = json.dumps(json.loads((saved / "model.json").read_text()), indent=4)
    (saved / "model.json").write_bytes(text.replace("\n", "\r\n").encode())
    assert feduq.load(saved, net).method == "cross-ensemble"


def test_only_the_config_names_paths_and_the_model_opens_without_it(cli, files):
    (files / "own.py").write_text("from samples import net")
    assert cli("fit --train train.npz --model own.py:net --rounds 1 --workers 2 --out first")[0] == 0
    assert cli("fit --train train.npz --model own.py:net --rounds 1 --start-from first --out model")[0] == 0
    naming = [name for name, data in content(files / "model").items() if files.name.encode() in data]
    assert naming == ["config.toml"]
    whole = feduq.load("model", net)
    assert (whole.config["train"], whole.config["model"]) == ([str(files / "train.npz")], f"{files / 'own.py'}:net")
    with pytest.warns(feduq.FeduqWarning, match="both trained and tested on"):
        feduq.evaluate(whole, "train.npz")
    for spoil in (lambda path: path.write_text("not = = TOML"), Path.unlink):
        spoil(files / "model/config.toml")
        bare = feduq.load("model", net)
        assert not bare.config.keys() & {"train", "start_from"}
        np.testing.assert_array_equal(bare.sample("test.npz"), whole.sample("test.npz"))
    bare.save("again")
    assert (files / "again/README.md").read_bytes() == (files / "model/README.md").read_bytes()


def test_a_backbones_folder_is_found_by_the_config_and_never_taken_for_a_name_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("feduq.pretrained.backbone._OPENED", opened := {})
    place = shutil.copytree(Path(__file__).parents[1] / "formats/backbone", tmp_path / "encoder")
    texts = pd.DataFrame({"note": ["bread and soup", "a zebra goal"] * 20, "y": [0, 1] * 20})
    feduq.fit("auto", texts, target="y", text="note", backbone=place, rounds=1, workers=2).save(tmp_path / "model")
    naming = [name for name, data in content(tmp_path / "model").items() if tmp_path.name.encode() in data]
    assert naming == ["config.toml"]
    opened.clear()
    assert feduq.load(tmp_path / "model").config["backbone"] == str(place)
    opened.clear()
    (tmp_path / "model/config.toml").unlink()
    with pytest.raises(feduq.FeduqError, match="Pass its present place as backbone"):
        feduq.load(tmp_path / "model")
    assert len(feduq.load(tmp_path / "model", backbone=place).predict(texts)) == 40
