"""Backbones that mask at random, lack weights for their tokens, or cannot read a text."""

import shutil

import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession
from tiny_backbones import SIZES, messages, tokenizer
from transformers import BertModel, ViTImageProcessorPil, ViTMAEConfig, ViTMAEModel

import feduq
from feduq.inference.export.graph import ROWS, Graph
from feduq.inference.export.text_inputs import unreadable
from feduq.pretrained.backbone import open_backbone
from feduq.pretrained.hugging_face import padded
from feduq.pretrained.text_reading import TextReading

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
TEXTS = {"bread soup": False, "soup 😀": False, "12 ኧ song": True, "ጥሩ ነው": True, "\u200d\u200d": True}


def fit(folder, rows):
    return feduq.fit("auto", rows, backbone=folder, text="message", target="topic", method="one-round", workers=2)


def test_a_masked_autoencoder_sees_the_whole_image(tmp_path):
    ViTMAEModel(ViTMAEConfig(image_size=16, patch_size=4, **SIZES)).save_pretrained(tmp_path)
    ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    model = open_backbone(str(tmp_path), "cpu").model
    inputs = model.inputs(torch.arange(2 * 3 * 16 * 16).view(2, 3, 16, 16) % 251)
    states = ViTMAEModel.from_pretrained(tmp_path, mask_ratio=0.0)(inputs["pixel_values"]).last_hidden_state
    expected = torch.nn.functional.normalize(torch.cat([states[:, 0], states[:, 1:].mean(1)], 1))
    torch.testing.assert_close(model.frozen_features(inputs), expected)
    assert torch.equal(model.frozen_features(inputs), model.frozen_features(inputs))


def test_any_other_backbone_that_draws_random_numbers_is_refused(bert, monkeypatch):
    monkeypatch.setattr(BertModel, "eval", lambda self: self.train())  # so its dropout stays on
    with pytest.raises(feduq.FeduqError, match="draws random numbers"):
        fit(bert, messages(40))


def test_tokens_without_weights_are_refused_but_a_spare_padding_token_is_not(bert, tmp_path):
    folder, larger = shutil.copytree(bert, tmp_path / "backbone"), tokenizer()
    larger.add_special_tokens({"pad_token": "[FILL]"})
    larger.save_pretrained(folder)
    rows = messages(40)
    np.testing.assert_allclose(fit(folder, rows).features(rows), fit(bert, rows).features(rows), atol=1e-5)
    larger.add_tokens(["tasty"])
    larger.save_pretrained(folder)
    with pytest.raises(feduq.FeduqError, match="lack 1 of its tokenizer's tokens"):
        fit(folder, rows)
    assert open_backbone(str(folder), "cpu").model.tokens(["tasty"], 9)[0] == [[2, 1, 3]]  # as for a saved model


@pytest.mark.parametrize("prefix", ["", "very some ", "unknown words: "])
def test_a_text_is_unreadable_by_its_own_tokens_alone_in_onnx_too(bert, prefix):
    model = open_backbone(bert, "cpu").model.with_reading(TextReading(prefix=prefix))
    assert model.unreadable([*TEXTS], 16).tolist() == [*TEXTS.values()]
    tokens, graph = model.inputs(padded(model.tokens([*TEXTS], 16)[0])), Graph()
    mask = unreadable(model, {name: graph.input(name, np.int64, [ROWS, "tokens"]) for name in tokens})
    graph.output("unreadable", mask, bool, [ROWS])
    (found,) = InferenceSession(graph.to_bytes({})).run(None, {name: own.numpy() for name, own in tokens.items()})
    assert found.tolist() == [*TEXTS.values()]


def test_an_unreadable_text_is_never_ok_even_where_training_had_many(bert):
    east = messages(150, 1).assign(message="ጥሩ ነው", topic="food")
    with pytest.warns(feduq.FeduqWarning, match="east: 150 of the texts are mostly unknown to the backbone's token"):
        predictor = fit(bert, {"west": messages(150), "east": east})
    answers = predictor.predict(east[:1])
    assert (answers.status[0], answers.reasons[0]) == ("unfamiliar", "message is mostly unknown to the tokenizer")
