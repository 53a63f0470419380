"""Each kind of addition in docs/design.md but a task, made with one definition and one entry in a registry."""

import re
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pytest
import torch
from samples import assert_same_weights, blobs, net, patients, sites

import feduq
from feduq.data.holdout import TRAINING
from feduq.data.tables.dataframes_and_arrow import from_frame
from feduq.data.tables.registry import READERS
from feduq.encoders.array import ArrayEncoder
from feduq.encoders.encoder import Encoder
from feduq.encoders.registry import ENCODERS
from feduq.evaluation.metric_sums import METRICS
from feduq.evaluation.metrics.metric import Metric
from feduq.federation.aggregators import AGGREGATORS, Mean
from feduq.federation.queries import Statistic
from feduq.federation.server_optimizers import SERVER_OPTIMIZERS, ServerOptimizer
from feduq.methods.method_spec import MethodSpec
from feduq.methods.registry import METHODS
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State

DATA, TEST = sites(40, 60), blobs(30, seed=5)
ROOT = Path(__file__).parents[1]


def test_a_method_with_a_statistic_of_its_own(monkeypatch):
    @dataclass(frozen=True)
    class InputSum(Statistic[torch.Tensor]):
        row_set = TRAINING

        def zero(self, network):
            return torch.zeros(network.schema.encoder.shape)

        def compute(self, worker):
            return worker.get_encoded().batch(worker.places)[0].sum(0)

    def posterior(fitted):
        sums.append(fitted.total(InputSum()))
        return Posterior(State.stack([fitted.members[0]] * 2))

    sums = []
    monkeypatch.setitem(METHODS, "twins", MethodSpec("twins", posterior=posterior))
    assert feduq.fit(net, DATA, method="twins", rounds=1, calibration_share=0).sample(TEST[0]).shape == (2, 30, 3)
    np.testing.assert_allclose(sums[0], sum(x.sum(0) for x, _ in DATA), rtol=1e-5)


def test_an_aggregator_and_a_server_optimiser(monkeypatch):
    class Doubled(Mean):
        def result(self):
            return 2 * super().result()

    monkeypatch.setitem(AGGREGATORS, "doubled", Doubled)
    monkeypatch.setitem(
        SERVER_OPTIMIZERS, "halved", ServerOptimizer(lambda delta, state, shapes: delta / 2, default_lr=1.0)
    )
    both, doubled, plain = (
        feduq.fit(net, DATA, rounds=2, **settings).state_dicts()[0]
        for settings in ({"aggregator": "doubled", "server_optimizer": "halved"}, {"aggregator": "doubled"}, {})
    )
    assert_same_weights(both, plain)
    assert not doubled["0.weight"].allclose(plain["0.weight"])


def test_a_metric(monkeypatch):
    confidence = Metric(
        lambda prediction, truth, context: {"sum": prediction.probabilities.max(1).sum(), "rows": len(truth)},
        lambda sums, context: {"confidence": float(sums["sum"] / sums["rows"])},
    )
    monkeypatch.setitem(METRICS, "confidence", confidence)
    predictor = feduq.fit(net, DATA, rounds=1)
    expected = predictor.predict(TEST[0]).probabilities.max(1).mean()
    assert feduq.evaluate(predictor, TEST)["confidence"] == pytest.approx(expected)


def test_a_file_format(monkeypatch, tmp_path):
    def read_json_lines(path, wanted, settings):
        yield from_frame(str(path), pd.read_json(path, lines=True), settings)

    monkeypatch.setitem(READERS, ".jsonl", read_json_lines)
    (frame := patients(60).drop(columns="seen")).to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    read, given = (feduq.fit("linear", rows, target="outcome", rounds=1) for rows in (tmp_path / "rows.jsonl", frame))
    assert_same_weights(read.state_dicts()[0], given.state_dicts()[0])


def test_a_kind_of_input(monkeypatch, tmp_path):
    @dataclass(frozen=True)
    class BitEncoder(ArrayEncoder):
        """Booleans, which a network gets as -1 and 1."""

        kind: Literal["bits"]

        @classmethod
        def of(cls, x):
            return cls("bits", x.shape[1:], "bool") if getattr(x, "dtype", None) == np.bool_ else None

        def store(self, x):
            return torch.from_numpy(x)

        def feed(self, stored):
            return 2.0 * stored - 1

        example = Encoder.example

    others = dict(ENCODERS)
    for kind in others:  # the first encoder that takes the rows counts
        monkeypatch.delitem(ENCODERS, kind)
    for kind, encoder in ({"bits": BitEncoder} | others).items():
        monkeypatch.setitem(ENCODERS, kind, encoder)
    x, y = DATA[1][0] > 1, DATA[1][1]
    bits, signs = (feduq.fit(net, [(rows, y)], rounds=2, calibration_share=0) for rows in (x, 2.0 * x - 1))
    bits.save(tmp_path / "model")
    np.testing.assert_allclose(feduq.load(tmp_path / "model", net).sample(x), signs.sample(2.0 * x - 1), atol=1e-6)


def test_the_design_page_names_only_real_files_and_functions():
    page = (ROOT / "docs/design.md").read_text(encoding="utf-8")
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", page):
        assert (ROOT / "src/feduq" / path).exists() or (ROOT / path).exists(), path
    steps = re.findall(r"^\| \d+ \| `([\w.]+)` \| `([\w/]+)\.py`", page, re.M)
    assert len(steps) == 10
    for name, path in steps:
        function = reduce(getattr, name.split("."), module := import_module("feduq." + path.replace("/", ".")))
        assert function.__module__ == module.__name__
