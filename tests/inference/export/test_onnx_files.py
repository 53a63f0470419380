"""Whole exported files in onnxruntime. Each export takes seconds, so a test checks several things of its file."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from samples import DOSE, OUTCOME, blobs, images, risks
from tiny_backbones import messages, tokenizer
from torch import nn

import feduq

pytestmark = [pytest.mark.filterwarnings("ignore::feduq.FeduqWarning"), pytest.mark.usefixtures("torchlib_read_once")]
QUICK = {"workers": 2, "rounds": 1, "samples": 3, "swag_steps": 3, "engine": "loop"}


def answers(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((own.name for own in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_same(got, expected):
    for name in ("probabilities", "mean", "std", "lower", "upper"):
        if getattr(expected, name) is not None:
            np.testing.assert_allclose(got[name], getattr(expected, name), rtol=0, atol=1e-4)
    np.testing.assert_allclose(got["distance"], expected.scores["distance"], rtol=1e-4)
    assert got["status"].tolist() == expected.status.tolist()


def columns(frame):
    numbers = {name: frame[name].to_numpy(float) for name in ("marker", "age", "noise") if name in frame}
    return numbers | {"sex": frame["sex"].fillna("").to_numpy(object)}


def test_the_command_writes_a_file_that_answers_at_any_batch_size(cli):
    model, x = feduq.fit("mlp", risks(300), method="swag", hidden=[8], **OUTCOME | QUICK), risks(50, seed=1)
    model.save("model")
    x.to_csv("rows.csv", index=False)
    x.loc[0, "age"], x.loc[1, "sex"], x.loc[2, "sex"] = np.nan, "X", None
    status, _, said = cli("export model --out model.onnx --data rows.csv")
    assert (status, "256 made-up rows and 50 of yours" in said) == (0, True)
    for rows in (50, 1, 0):
        got, expected = answers("model.onnx", columns(x[:rows])), model.predict(x[:rows])
        assert_same(got, expected)
        assert (got["prediction"].tolist(), got["set"].tolist()) == (expected.labels.tolist(), expected.sets.tolist())
    onnx.checker.check_model(file := onnx.load("model.onnx"), full_check=True)
    assert json.loads({own.key: own.value for own in file.metadata_props}["classes"]) == ["no", "yes"]
    assert b".py" not in (content := Path("model.onnx").read_bytes())
    for out, message in (("model.onnx", "--overwrite"), ("model/model.json --overwrite", "End the name in .onnx")):
        status, _, said = cli(f"export model --out {out}")
        assert (status, message in said, Path("model.onnx").read_bytes()) == (2, True, content)


def test_laplace_runs_the_shared_layers_once_and_keeps_the_digits_of_a_large_target(tmp_path):
    frame = risks(300).eval("dose = dose + 1e9").rename(columns={"noise": "mean"})
    scores = {"own": lambda samples: samples[0, :, 0]}
    model = feduq.fit("mlp", frame, method="laplace", hidden=[8], scores=scores, **DOSE | QUICK)
    with pytest.warns(feduq.FeduqWarning) as warned:
        model.export(path := tmp_path / "model.onnx")
    assert all(words in str([str(own.message) for own in warned]) for words in ('"input_mean"', "in the file: own"))
    assert_same(answers(path, columns(frame) | {"input_mean": frame["mean"].to_numpy()}), model.predict(frame))
    assert [node.op_type for node in onnx.load(path).graph.node].count("Relu") == 1


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 8), nn.BatchNorm2d(4), nn.Dropout2d(0.3), nn.AlphaDropout(0.2))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x).view(x.shape[0], -1))


def test_an_own_module_keeps_its_dropout_masks_and_its_link(tmp_path):
    method = feduq.Method("evidence", "mc-dropout", link=lambda outputs: F.normalize(F.softplus(outputs) + 1, 1))
    model, x = feduq.fit(Own, images(120), method=method, **QUICK), images(20, seed=1)[0]
    model.export(tmp_path / "model.onnx")
    got, expected = answers(tmp_path / "model.onnx", {"x": x}), model.predict(x)
    assert_same(got, expected)
    np.testing.assert_allclose(got["variance"], expected.scores["variance"], rtol=1e-3)
    assert got["prediction"].tolist() == expected.labels.tolist()


def test_a_text_model_takes_what_its_tokenizer_gives(tmp_path, bert):
    model = feduq.fit("auto", messages(120), target="topic", text="message", backbone=bert, members=2, **QUICK)
    x = messages(9, 1)
    model.export(tmp_path / "model.onnx")
    tokens = tokenizer()(x["message"].tolist(), padding=True, return_tensors="np")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    assert_same(answers(tmp_path / "model.onnx", inputs), model.predict(x))


class Changed(nn.Linear):
    def __init__(self, change):
        super().__init__(4, 3)
        self.change = change

    def forward(self, x):
        return super().forward(self.change(x))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "torch cannot convert it .*data-dependent"),
        (lambda x: x.view(len(x), -1), r"write x.shape\[0\] in place of len\(x\)"),
        (lambda x: x + torch.randn_like(x), '"prediction" differs from that of predict'),
    ],
)
def test_what_cannot_be_exported_is_refused_and_the_old_file_stays(tmp_path, change, cause):
    model = feduq.fit(lambda: Changed(change), blobs(60), method="global", **QUICK)
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(feduq.FeduqError, match=cause):
        model.export(path, overwrite=True)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_without_the_extra_the_error_says_what_to_install(tmp_path, monkeypatch):
    model = feduq.fit("linear", blobs(60), **QUICK)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    for name in [name for name in sys.modules if name.startswith("feduq.inference.export")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(feduq.FeduqError, match=r'extra export.*pip install "onnx>=.*" "onnxscript>=.*" "onnxruntime>='):
        model.export(tmp_path / "model.onnx")


def test_a_list_of_values_names_the_hashed_categories_unless_it_lacks_one(tmp_path):
    towns = [f"Place {row % 25}" for row in range(300)]
    x, y = blobs(300)
    model = feduq.fit("linear", (pd.DataFrame({"size": x[:, 0], "town": towns}), y), **QUICK)
    (tmp_path / "towns.csv").write_text("\n".join(["town", *towns[:23]]))
    with pytest.raises(feduq.FeduqError, match='2 of the categories of "town"'):
        model.export(tmp_path / "model.onnx", data=tmp_path / "towns.csv")
    (tmp_path / "towns.csv").write_text("\n".join(["town", *towns[:25]]))
    model.export(tmp_path / "model.onnx", data=tmp_path / "towns.csv")
    rows = {"size": np.zeros(25), "town": np.array(towns[:25], object)}
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], rows)
    assert got == pytest.approx(model.predict(pd.DataFrame(rows)).probabilities, abs=1e-5)
