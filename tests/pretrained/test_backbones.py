"""Text and images through a pretrained backbone: frozen with its cache, and with adapters."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import platformdirs
import pytest
import torch
from PIL import Image
from samples import images
from tiny_backbones import image_backbone, messages, text_backbone
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.pretrained import backbone
from feduq.pretrained.hugging_face import PretrainedModel

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
TRAIN, TEST = messages(400), messages(200, 1)


@pytest.fixture
def fit(bert):
    common = {"backbone": bert, "text": "message", "target": "topic", "workers": 3}
    return lambda data=TRAIN, **more: feduq.fit("auto", data, **common | more)


@pytest.fixture
def computed(monkeypatch):
    """The number of rows in each batch that a backbone has run on."""
    counts, run = [], PretrainedModel.frozen_features
    monkeypatch.setattr(PretrainedModel, "frozen_features", lambda *a: counts.append(len(found := run(*a))) or found)
    return counts


def copied(folder, to, file="config.json", **changes):
    """A copy of a backbone, with these changes to one of its JSON files."""
    shutil.copytree(folder, to)
    (to / file).write_text(json.dumps(json.loads((to / file).read_text()) | changes))
    return to


def checksum(folder):
    return backbone.open_backbone(str(folder), "cpu").checksum


def test_a_texts_features_are_the_normalised_mean_of_its_tokens(fit, bert):
    model, tokenizer = AutoModel.from_pretrained(bert), AutoTokenizer.from_pretrained(bert)
    with torch.no_grad():
        means = [model(**tokenizer(own, return_tensors="pt")).last_hidden_state[0].mean(0) for own in TEST["message"]]
    expected = torch.nn.functional.normalize(torch.stack(means)) * 24**0.5
    np.testing.assert_allclose(fit(method="one-round").features(TEST), expected, atol=1e-4)


def test_every_method_learns_on_the_features(bert):
    settings = {"backbone": bert, "text": "message", "target": "topic", "workers": 4, "rounds": 30, "local_steps": 4}
    runs = feduq.compare("auto", TRAIN, TEST, **settings).runs
    assert len(runs) == 13
    assert min(run["accuracy"] for run in runs) > 0.85


def test_a_second_run_computes_no_features_and_a_damaged_cache_loses_nothing(fit, computed):
    first = fit(method="one-round").predict(TEST).probabilities
    assert sum(computed) == 1 + len({*TRAIN["message"], *TEST["message"]})  # one row tries the backbone out
    computed.clear()
    fit(TRAIN[::-1], method="one-round", workers=7).predict(TRAIN)
    assert computed == [1]
    (file,) = platformdirs.user_cache_path("feduq").iterdir()
    file.write_bytes(b"not a database" * 99)
    with pytest.warns(FeduqWarning, match="cannot be used"):
        np.testing.assert_allclose(fit(method="one-round").predict(TEST).probabilities, first, atol=1e-4)


@pytest.mark.parametrize("damage", [b"short", bytes(4 * 24), b"\xff" * 4 * 24, None])
def test_a_damaged_row_of_the_cache_is_computed_anew(fit, computed, damage):
    predictor = fit(method="one-round", calibration_share=0)
    first = predictor.features(TRAIN)
    (file,) = platformdirs.user_cache_path("feduq").iterdir()
    with closing(sqlite3.connect(file)) as cache, cache:
        cache.execute("UPDATE features SET features = ? WHERE rowid = 3", [damage])
    computed.clear()
    np.testing.assert_allclose(predictor.features(TRAIN), first, atol=1e-4)
    assert computed == [1]


def test_other_columns_join_the_text_and_are_named_as_reasons(fit):
    def with_age(frame):
        age = np.random.default_rng(0).integers(20, 80, len(frame))
        return frame.assign(age=age, ward=np.where(age % 2, "a", "b"), topic=frame["topic"].where(age < 65, "old"))

    predictor = fit(with_age(TRAIN), method="one-round")
    run = feduq.evaluate(predictor, with_age(TEST))
    assert run["accuracy"] > 0.7
    assert set(list(run["importance"])[:2]) == {"message", "age"}
    odd = with_age(TEST)[:2].assign(age=[900, 50], message=["bread soup rice", ""])
    assert [own[:16] for own in predictor.predict(odd).reasons] == ["age is 900, whic", "message is empty"]


def test_a_long_text_is_cut_with_a_warning_and_an_empty_one_is_a_gap(fit):
    predictor = fit(TRAIN.assign(message=TRAIN["message"].mask(TRAIN.index % 9 == 0)), method="one-round")
    with pytest.warns(FeduqWarning, match="1 of the texts are longer than 16 tokens"):
        features = predictor.features(TEST[:3].assign(message=["soup " * 14 + "ball " * 99, "soup " * 14, None]))
    np.testing.assert_allclose(features[0], features[1], atol=1e-5)
    assert features[2].tolist() == [1] + [0] * 24


def test_a_saved_model_finds_its_backbone_elsewhere_and_refuses_another(fit, bert, tmp_path, cli):
    (predictor := fit(method="one-round", backbone=shutil.copytree(bert, tmp_path / "old"))).save(tmp_path / "model")
    (tmp_path / "old").rename(tmp_path / "new")
    backbone._OPENED.clear()  # as in a new process
    with pytest.raises(FeduqError, match="Pass its present place as backbone"):
        feduq.load(tmp_path / "model")
    with pytest.raises(FeduqError, match="is not the backbone that the model was trained on"):
        feduq.load(tmp_path / "model", backbone=text_backbone(tmp_path / "other", seed=1))
    again = feduq.load(tmp_path / "model", backbone=tmp_path / "new")
    assert again.predict(TEST).probabilities.tolist() == predictor.predict(TEST).probabilities.tolist()
    TEST.to_csv(tmp_path / "new.csv", index=False)
    assert cli(f"predict {tmp_path}/model {tmp_path}/new.csv --backbone {bert} --out {tmp_path}/out.csv")[0] == 0


def test_pickled_weights_and_a_models_own_code_are_never_loaded(fit, bert, tmp_path):
    pickled, coded = (Path(shutil.copytree(bert, tmp_path / name)) for name in ("pickled", "coded"))
    torch.save(AutoModel.from_pretrained(bert).state_dict(), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    config = json.loads((coded / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (coded / "config.json").write_text(json.dumps(config))
    (coded / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for folder in (pickled, coded):
        with pytest.raises(FeduqError, match="safetensors and no code of its own"):
            fit(backbone=folder)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_a_config_or_an_index_names_is_not_loaded(bert, tmp_path):
    weights, file = AutoModel.from_pretrained(bert).state_dict(), "adapter_model.bin"
    named, indexed = copied(bert, tmp_path / "named", transformers_weights=file), copied(bert, tmp_path / "indexed")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, file)}
    (indexed / "model.safetensors.index.json").write_text(json.dumps(index))
    for folder in (named, indexed):
        torch.save(weights, folder / file)
        (folder / "model.safetensors").unlink()
        with pytest.raises(FeduqError, match="its weights are a pickle"):
            checksum(folder)
    assert torch.load(named / file).keys() == weights.keys()  # the user's own calls work as before


def test_a_config_cannot_choose_the_code_that_runs(bert, tmp_path):
    assert checksum(copied(bert, tmp_path / "attention", attn_implementation="elsewhere")) == checksum(bert)
    with pytest.raises(FeduqError, match="quantised"):
        checksum(copied(bert, tmp_path / "quantised", quantization_config={"quant_method": "own"}))


def test_a_backbone_without_its_tokenizer_is_refused(bert, tmp_path):
    with pytest.raises(FeduqError, match="it has no tokenizer"):
        checksum(shutil.copytree(bert, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*")))


def test_the_same_weights_under_another_config_or_sizing_are_another_backbone(bert, tmp_path):
    assert checksum(copied(bert, tmp_path / "heads", num_attention_heads=4)) != checksum(bert)
    vit, file = image_backbone(tmp_path / "vit"), "preprocessor_config.json"
    crop = {"do_center_crop": True, "crop_size": {"height": 16, "width": 16}, "size": {"height": 20, "width": 20}}
    assert checksum(copied(vit, tmp_path / "cropped", file, **crop)) != checksum(vit)


def test_going_on_from_a_model_loads_its_backbone_once(fit, bert, tmp_path, monkeypatch):
    fit(method="one-round", backbone=copied(bert, tmp_path / "old")).save(tmp_path / "model")
    new = str((tmp_path / "old").rename(tmp_path / "new"))
    loads, load = [], backbone.load_pretrained
    monkeypatch.setattr(backbone, "load_pretrained", lambda name, *more: loads.append(name) or load(name, *more))
    feduq.fit("auto", TRAIN, start_from=tmp_path / "model", backbone=new, rounds=1, method="global")
    feduq.fit("auto", TRAIN, start_from=feduq.load(tmp_path / "model", backbone=new), rounds=1, method="global")
    assert loads == [new]


@pytest.mark.usefixtures("rough_accounting")
def test_a_private_head_needs_only_the_classes(fit, tmp_path):
    (tmp_path / "schema.toml").write_text('classes = ["food", "music", "sport"]')
    predictor = fit(messages(1500), epsilon=8, schema=tmp_path / "schema.toml", rounds=10)
    assert feduq.evaluate(predictor, TEST)["accuracy"] > 0.7


def test_lora_moves_only_adapters_and_the_head_and_saves_only_those(fit, tmp_path):
    predictor = fit(lora=2, rounds=12, local_steps=4, lr=0.02, optimizer="adamw")
    predictor.save(tmp_path / "model")
    weights = predictor.state_dicts()[0]
    count = 2 * (4 * 48 + 2 * 56) + 3 * 25  # four square layers, two of the feed-forward part, and the head
    assert sum(own.numel() for own in weights.values()) == count
    assert all(own.any() for own in weights.values())
    run = feduq.evaluate(feduq.load(tmp_path / "model"), TEST)
    assert run["bytes_up"] == run["bytes_down"] == 12 * 3 * 4 * count
    assert run["accuracy"] > 0.9
    # The backbone itself is as it was.
    adapted, frozen = (fit(rounds=1, local_steps=1, method="global", **more) for more in ({"lora": 2, "lr": 1e-12}, {}))
    np.testing.assert_allclose(adapted.features(TEST), frozen.features(TEST), atol=1e-4)


def test_adapters_learn_at_a_fifth_of_the_heads_rate(fit):
    step = {"lora": 2, "workers": 1, "rounds": 1, "local_steps": 1, "optimizer": "adamw", "weight_decay": 0}
    start, moved = (fit(lr=lr, lr_schedule="constant", **step).state_dicts()[0] for lr in (1e-12, 0.01))
    # Adam's first step moves each weight that has a gradient by the rate.
    lengths = {
        part: max((moved[k] - start[k]).abs().max() for k in start if part in k) for part in ("adapters", "head")
    }
    assert lengths == pytest.approx({"adapters": 0.002, "head": 0.01}, rel=1e-3)


@pytest.mark.parametrize("lora", [None, 2])
def test_images_of_any_size_get_the_backbones_own_preprocessing(lora, tmp_path):
    folder, (x, y) = image_backbone(tmp_path / "vit"), images(60, side=11, channels=(3,))
    predictor = feduq.fit("auto", (x, y), backbone=folder, workers=2, lora=lora, rounds=1, method="global", lr=1e-12)
    (tmp_path / "files").mkdir()
    for at in range(3):
        Image.fromarray(x[at]).save(tmp_path / f"files/{at}.png")
    with torch.no_grad():
        inputs = AutoImageProcessor.from_pretrained(folder)(list(x[:3]), return_tensors="pt")
        hidden = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize(torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1)) * 48**0.5
    for given in (x[:3], tmp_path / "files"):
        np.testing.assert_allclose(predictor.features(given), expected, atol=1e-3)
    assert len(predictor.predict(images(2, side=30)[0])) == 2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"backbone": None}, "text needs backbone"),
        ({"text": None}, "with text"),
        ({"text": "mesage"}, 'no column "mesage"'),
        ({"text": "topic"}, "same column"),
        ({"lora": 2, "method": "one-round"}, "trains no adapters"),
        ({"lora": 2, "epsilon": 3}, "leave the backbone frozen"),
        ({"augment": "flip"}, "reads each row once"),
    ],
)
def test_what_cannot_work_is_refused(fit, more, message):
    with pytest.raises(FeduqError, match=message):
        fit(**more)
