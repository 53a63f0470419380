"""A user's module that takes a dict or a tuple, or gives an object with logits, or a single logit."""

import numpy as np
import pytest
import torch
from samples import PLAIN_SGD, assert_same_weights, blobs, fixed
from tiny_backbones import bert_config, messages, tokenizer
from torch import nn
from torch.utils.data import TensorDataset
from transformers import BertForSequenceClassification

import feduq
from feduq import FeduqError

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
X, Y = blobs(60)
A, B = X[:, :3], X[:, 3].round().astype(int) + 2**40  # the second is past what float32 holds
COMMON = {"workers": 2, "rounds": 3}


class Joined(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, a, b):
        return super().forward(torch.column_stack([a, b - 2**40]))


class Whole(Joined):
    def forward(self, x):
        return super().forward(**x) if isinstance(x, dict) else super().forward(*x)


class Items(torch.utils.data.Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 60

    def __getitem__(self, at):
        return self.item(torch.tensor(A[at]), torch.tensor(B[at]), Y[at])


FORMS = {
    "dict": ({"b": B, "a": A}, Y),
    "tuple": ((A, B), Y),
    "dict with labels": {"a": A, "b": B, "labels": Y},
    "items of a dict and y": Items(lambda a, b, y: ({"a": a, "b": b}, y)),
    "items of a tuple and y": Items(lambda a, b, y: ((a, b), y)),
    "items of a dict": Items(lambda a, b, y: {"a": a, "b": b, "label": y}),
}


@pytest.mark.parametrize("model", [Joined, Whole])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_as_one_tensor_would(form, model, tmp_path):
    settings = COMMON | {"calibration_share": 0}  # each form draws other lots
    plain = feduq.fit(fixed(lambda: nn.Linear(4, 3)), (np.column_stack([A, B - 2**40]), Y), **settings)
    feduq.fit(fixed(model), FORMS[form], **settings).save(tmp_path / "model")
    predictor = feduq.load(tmp_path / "model", model)
    assert_same_weights(predictor.state_dicts()[0], plain.state_dicts()[0])
    assert len(predictor.predict((A, B) if "tuple" in form else {"a": A, "b": B})) == 60


@pytest.mark.parametrize("form", ["encoding", "tensor dataset"])
def test_a_stock_hugging_face_classifier_learns_from_token_ids_and_a_mask(form):
    frame = messages(200)
    encoding = tokenizer()(list(frame["message"]), padding=True, return_tensors="pt")
    y = torch.tensor(frame["topic"].factorize()[0])
    data = (encoding, y) if form == "encoding" else TensorDataset(encoding["input_ids"], encoding["attention_mask"], y)
    settings = {"workers": 2, "rounds": 8, "local_steps": 8, "optimizer": "adamw", "lr": 0.01}
    predictor = feduq.fit(lambda: BertForSequenceClassification(bert_config(num_labels=3)), data, **settings)
    assert feduq.evaluate(predictor, data)["accuracy"] > 0.9
    assert predictor.features(encoding if form == "encoding" else data).shape == (200, 24)


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_trains_by_binary_cross_entropy(shape, engine):
    class Single(nn.Linear):
        def forward(self, x):
            return super().forward(x).view(shape)

    make, y = fixed(lambda: Single(4, 1)), Y > 0
    predictor = feduq.fit(make, [(X, y)], rounds=1, local_steps=1, batch_size=60, lr=1, engine=engine, **PLAIN_SGD)
    module = make()
    nn.functional.binary_cross_entropy_with_logits(
        module(torch.tensor(X)).flatten(), torch.tensor(y).float()
    ).backward()
    with torch.no_grad():
        expected = (torch.tensor(X) @ (module.weight - module.weight.grad).T + module.bias - module.bias.grad).sigmoid()
    np.testing.assert_allclose(predictor.predict(X).probabilities[:, 1:], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.eye(3)[Y], "one-hot"),
        (X > 0, "several labels"),
        (np.full((60, 4), 0.25), "soft labels"),
        (np.zeros((60, 8, 8), int), "a mask"),
        (X, "several targets"),
    ],
)
def test_an_unsupported_target_is_refused_by_its_name(y, message):
    with pytest.raises(FeduqError, match=message):
        feduq.fit("mlp", (X, y))


def test_a_built_in_model_refuses_a_dict():
    with pytest.raises(FeduqError, match="Pass a model of your own"):
        feduq.fit("auto", FORMS["dict"])
