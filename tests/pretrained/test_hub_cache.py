"""A backbone from the hub's cache. The hub itself is a mock that finds no network."""

import shutil
import socket
from pathlib import Path

import pytest
from tiny_backbones import messages, text_backbone

import feduq
from feduq import FeduqError
from feduq.pretrained import backbone

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
NAME, FIRST, SECOND = "some/encoder", "1" * 40, "2" * 40


@pytest.fixture
def calls(monkeypatch):
    """Every attempt to reach the network or to have weights converted."""
    made = []

    def refuse(*arguments, **_):
        made.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", refuse)
    return made


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into the cache, as the newest commit."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (home := tmp_path / "hub/models--some--encoder").joinpath("refs").mkdir(parents=True)

    def put(folder, commit):
        (home / "refs/main").write_text(commit)
        return Path(shutil.copytree(folder, home / "snapshots" / commit))

    return put


def test_a_site_never_calls_the_hub(bert, publish, calls):
    files = publish(bert, FIRST)
    assert backbone.open_backbone(NAME, "cpu", download=False).revision == FIRST
    (files / "model.safetensors").rename(files / "pytorch_model.bin")
    for name in (NAME, "never/fetched"):
        with pytest.raises(FeduqError, match="in the Hugging Face cache"):
            backbone.open_backbone(name, "cpu", download=False)
    assert calls == []


@pytest.mark.parametrize("since", ["nothing", "other weights", "only a later commit"])
def test_a_saved_model_finds_its_cached_backbone_without_the_hub(bert, publish, calls, tmp_path, monkeypatch, since):
    files, rows = publish(bert, FIRST), messages(60)
    with monkeypatch.context() as training:
        training.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        predictor = feduq.fit("auto", rows, backbone=NAME, text="message", target="topic", method="one-round")
    predictor.save(tmp_path / "model")
    if since == "other weights":
        publish(text_backbone(tmp_path / "other", seed=1), SECOND)
    if since == "only a later commit":
        publish(bert, SECOND)
        shutil.rmtree(files)
    backbone._OPENED.clear()  # as in a new process
    assert feduq.load(tmp_path / "model").features(rows).tolist() == predictor.features(rows).tolist()
    assert calls == []
