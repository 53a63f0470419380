"""A sentence-transformers folder's own length, pooling and prompt."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_backbones import messages
from transformers import AutoModel, AutoTokenizer

import feduq
from feduq.pretrained import backbone

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
TRAIN, TEST = messages(90), messages(12, 1)
POOLS = {
    "cls_token": lambda states: states[0],
    "mean_tokens": lambda states: states.mean(0),
    "max_tokens": lambda states: states.max(0).values,
    "lasttoken": lambda states: states[-1],
    "weightedmean_tokens": lambda states: sum((at + 1) * own for at, own in enumerate(states)),
}


def describe(folder, pooling, **more):
    """Add the files that ask for 10 tokens, this pooling, and the prompt "very some "."""
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling | more))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 10}')
    prompts = {"prompts": {"query": "a ", "sort": "very some "}, "default_prompt_name": "sort"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))


@pytest.fixture
def folder(bert, tmp_path):
    return Path(shutil.copytree(bert, tmp_path / "backbone"))


def fit(folder, rows=TRAIN, **more):
    quick = {"method": "global", "workers": 2, "rounds": 1}
    return feduq.fit("auto", rows, backbone=folder, text="message", target="topic", **quick, **more)


def one_by_one(folder, pool):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokens = (
        tokenizer(f"very some {own}", truncation=True, max_length=10, return_tensors="pt") for own in TEST.message
    )
    with torch.no_grad():
        pooled = torch.stack([pool(model(**own).last_hidden_state[0]) for own in tokens])
    return torch.nn.functional.normalize(pooled) * 24**0.5


@pytest.mark.parametrize("mode", POOLS)
def test_texts_are_read_as_the_backbones_own_files_say(folder, mode):
    fit(folder)  # fills the cache with features that were read otherwise
    describe(folder, {f"pooling_mode_{own}": own == mode for own in POOLS})
    np.testing.assert_allclose(fit(folder).features(TEST), one_by_one(folder, POOLS[mode]), atol=1e-4)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_prompt_can_stay_out_of_the_pooling(folder, lora):
    describe(folder, {"pooling_mode": "mean"}, include_prompt=False)
    expected = one_by_one(folder, lambda states: states[3:].mean(0))
    np.testing.assert_allclose(fit(folder, lora=lora, lr=1e-12).features(TEST), expected, atol=1e-4)


def test_a_saved_model_reads_as_it_was_trained_whatever_the_files_say_now(folder, bert, tmp_path):
    plain = fit(folder)
    describe(folder, {"pooling_mode": "cls"})
    for predictor, place in ((plain, folder), (fit(folder), bert)):
        predictor.save(tmp_path / "model", overwrite=True)
        before = predictor.features(TRAIN[:9])
        backbone._OPENED.clear()  # as in a new process
        np.testing.assert_allclose(feduq.load(tmp_path / "model", backbone=place).features(TRAIN[:9]), before)
    assert not np.allclose(plain.features(TRAIN[:9]), before, atol=0.01)


def test_a_checkpoint_of_format_3_goes_on_with_the_plain_mean(folder, monkeypatch):
    plain = fit(folder).features(TEST)
    describe(folder, {"pooling_mode": "cls"})
    monkeypatch.setattr("feduq.checkpoints.migrations.FORMAT", 3)
    np.testing.assert_allclose(fit(folder).features(TEST), plain, atol=1e-4)


@pytest.mark.parametrize("mode", ["lasttoken", "max"])
@pytest.mark.usefixtures("torchlib_read_once")
def test_an_onnx_file_pools_alike_and_names_the_prefix(folder, tmp_path, mode):
    onnx = pytest.importorskip("onnx")
    describe(folder, {"pooling_mode": mode})
    rows = TRAIN.assign(message=TRAIN.message.mask(TRAIN.topic == "food", "ጥሩ"))  # near the training rows, but unread
    fit(folder, rows).export(tmp_path / "model.onnx", data=rows[:12])  # which checks its answers against predict
    metadata = {own.key: own.value for own in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert (metadata["prefix"], metadata["max_length"]) == ("very some ", "10")
