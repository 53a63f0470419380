"""Pretrained backbones with default settings: text, images, the cost of the features, and LoRA.

Usage: python benchmarks/pretrained.py DATA [PART ...]
DATA holds clinc150/{train,test,out_of_scope}.csv, and {cifar10_train,cifar10_test,svhn_test,cifar100_test}.npz. The
parts are text, cost, lora and images. The backbones are downloaded.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from transformers import AutoModel, AutoTokenizer

import feduq
from feduq.pretrained.backbone import open_backbone
from feduq.pretrained.features import text_features

MINILM, DINO = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
TEXT = {"backbone": MINILM, "text": "text", "target": "intent"}
SKEWED = {"workers": 20, "partition": "dirichlet:0.1"}
SHOWN = r"^(method|accuracy|coverage|ood\..*\.(entropy|distance)\.auroc|unfamiliar\..*|status.unfamiliar.share)$"


def shown(comparison):
    return comparison.to_frame().filter(regex=SHOWN).set_index("method").T.round(4).to_string()


def text(data):
    train, test, unfamiliar = (data / f"clinc150/{name}.csv" for name in ("train", "test", "out_of_scope"))
    comparison = feduq.compare("auto", train, test, unfamiliar, methods=["global", "one-round"], **TEXT | SKEWED)
    plain = TEXT | {"method": "one-round", "calibration_share": 0}
    skewed, iid = (feduq.fit("auto", train, **plain | SKEWED | {"partition": own}) for own in ("dirichlet:0.1", "iid"))
    gap = np.abs(skewed.predict(test).probabilities - iid.predict(test).probabilities).max()
    accuracy = feduq.evaluate(skewed, test)["accuracy"]
    return f"{shown(comparison)}\nWithout calibration: {accuracy:.4f}; probabilities differ from iid by {gap:.1e}"


def cost(data):
    """The CPU seconds of a fit on all texts with an empty cache and with a full one, beside a bare loop."""
    frame = pd.read_csv(data / "clinc150/train.csv")

    @torch.no_grad()
    def bare():
        model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
        ids = sorted(tokenizer(list(frame["text"]))["input_ids"], key=len)
        for start in range(0, len(ids), 64):
            inputs = tokenizer.pad({"input_ids": ids[start : start + 64]}, return_tensors="pt")
            (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)

    def fit():
        feduq.fit("auto", frame, method="one-round", **TEXT | SKEWED)

    def seconds(function):
        began = time.process_time()
        function()
        return round(time.process_time() - began, 1)

    text_features(open_backbone(MINILM, "cpu"), ["imports and first calls are not timed"])
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
        return {"bare loop": seconds(bare), "first fit": seconds(fit), "second fit": seconds(fit)}


def lora(data):
    """Every fifth intent, with four workers."""
    train, test = (pd.read_csv(data / f"clinc150/{name}.csv") for name in ("train", "test"))
    intents = train["intent"].unique()[::5]
    train, test, lines = train[train["intent"].isin(intents)], test[test["intent"].isin(intents)], []
    for rank in (None, 8):
        predictor = feduq.fit("auto", train, workers=4, lora=rank, **TEXT)
        run, weights = feduq.evaluate(predictor, test), sum(own.nbytes for own in predictor.state_dicts()[0].values())
        with tempfile.TemporaryDirectory() as folder:
            predictor.save(Path(folder, "model"))
            size = sum(file.stat().st_size for file in Path(folder, "model").iterdir())
        each = 4 * predictor.config["rounds"] * weights
        lines.append(
            f"lora {rank}: accuracy {run['accuracy']:.4f}; up {run['bytes_up'] / each:.2f} and down "
            f"{run['bytes_down'] / each:.2f} times the weights' {weights / 1e6:.2f} MB; saved {size / 1e6:.2f} MB"
        )
    return "\n".join(lines)


def images(data):
    def first(name, rows):
        with np.load(data / f"{name}.npz") as file:
            return file["x"][:rows], file["y"][:rows]

    unfamiliar = {name: first(f"{name}_test", 2000)[0] for name in ("svhn", "cifar100")}
    sets = first("cifar10_train", 5000), first("cifar10_test", 2000), unfamiliar
    return shown(feduq.compare("auto", *sets, backbone=DINO, methods=["global", "one-round"], **SKEWED))


PARTS = {part.__name__: part for part in (text, cost, lora, images)}

if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in sys.argv[2:] or PARTS:
        print(name, PARTS[name](Path(sys.argv[1])), sep="\n", flush=True)
