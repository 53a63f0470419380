"""Every path keeps its tensors on the job's device, and gives there what it gives on the CPU."""

import numpy as np
import pandas as pd
import pytest
import torch
from other_device import other_device
from samples import blobs, sites

import feduq
from feduq.inference.predictor import unwrap
from feduq.methods.registry import METHODS
from feduq.models import network
from feduq.models.vmap_check import without_tf32

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SHORT = {"rounds": 2, "local_steps": 2, "members": 2, "samples": 2, "swag_steps": 2, "swag_rounds": 2, "batch_size": 16}


def table(rows, numeric):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(50, 9, rows), "ward": rng.choice(list("abc"), rows)})
    return frame.assign(y=frame["age"] + rng.normal(size=rows) if numeric else frame["age"] > 50)


def images(rows):
    return np.random.default_rng(0).integers(0, 255, (rows, 8, 8, 3), np.uint8), np.arange(rows) % 2


def test_the_stand_in_refuses_a_stray_tensor():
    with other_device() as device:
        assert (torch.ones(2, device=device) + torch.tensor(2.0)).tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2, device=device) + torch.ones(2)


def test_every_method_gives_the_figures_of_the_cpu():
    data, test = sites(60, 50), sites(30)[0]

    def figures(device):
        settings = SHORT | {"hidden": (4,), "methods": list(METHODS), "fgsm": 0.1, "device": device}
        comparison = feduq.compare("mlp", data, test, test[0] + 3, **settings)
        assert comparison.config["engine"] == "batched"
        return {run["method"]: run["nll"] for run in comparison.runs}

    with other_device() as device:
        there = figures(device)
    assert there.keys() == METHODS.keys()
    assert there == pytest.approx(figures("cpu"), abs=1e-4)


CASES = {
    "table": (
        "mlp",
        table(200, False),
        {"target": "y", "numbers": "bins", "class_weight": "balanced", "subgroups": "ward"},
    ),
    "regression": ("mlp", table(200, True), {"target": "y", "method": "laplace", "aggregator": "median"}),
    "images": ("cnn", images(60), {"width": 2, "augment": "flip,crop,cutout", "server_optimizer": "muon"}),
    "loop": ("mlp", sites(90)[0], {"engine": "loop", "optimizer": "adamw", "keep_momentum": True, "proximal": 0.1}),
    "adamw": ("kernel", sites(90)[0], {"width": 8, "optimizer": "adamw", "keep_momentum": True, "sync_threshold": 0.1}),
    "secure": ("mlp", sites(150)[0], {"secure": True, "server_optimizer": "adam"}),
    "clipped": ("cnn", images(60), {"width": 8, "clip": 1}),  # GroupNorm over fewer values magnifies rounding
    "attacked": ("mlp", sites(90)[0], {"poisoned_workers": 1, "poison": "labels", "aggregator": "trimmed-mean"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_from_the_device_opens_with_the_answers_of_the_cpu(case, tmp_path):
    model, data, settings = CASES[case]
    x, settings = data[0] if isinstance(data, tuple) else data, SHORT | settings | {"workers": 3}
    with other_device() as device:
        feduq.fit(model, data, device=device, resume=tmp_path / "run", **settings).save(tmp_path / "model")
        loaded = feduq.load(tmp_path / "model", device=device)
        samples, scores = loaded.sample(x), loaded.predict(x).scores
    here = feduq.fit(model, data, device="cpu", **settings)
    np.testing.assert_allclose(samples, here.sample(x), atol=1e-3)
    np.testing.assert_allclose(scores["distance"], here.predict(x).scores["distance"], rtol=0.02)


@pytest.mark.usefixtures("rough_accounting")
def test_noise_reaches_the_device():
    with other_device() as device:
        one, other = (feduq.fit("linear", sites(90, 90), epsilon=3, device=device, **SHORT).state_dicts() for _ in "ab")
    assert not torch.equal(one[0]["1.weight"], other[0]["1.weight"])


def test_tf32_is_off_for_the_block_only():
    before = torch.backends.cudnn.conv.fp32_precision
    with without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert not torch.backends.cudnn.allow_tf32  # which a module reads through cudnn.flags
    assert torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


@pytest.mark.parametrize("method", ["global", "swag"])
def test_masked_sums_need_no_float64_on_the_device(method):
    settings = {"method": method, "workers": 3, "rounds": 2, "swag_steps": 2, "secure": True, "engine": "loop"}
    x, y = blobs(150)
    expected = feduq.fit("linear", (x, y), device="cpu", dropout=0, **settings).state_dicts()
    with other_device(float64=False) as device:
        found = feduq.fit("linear", (x, y), device=device, dropout=0, **settings).state_dicts()
        torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize(
    ("model", "data", "more", "kind"),
    [
        ("mlp", table(60, False), {"target": "y"}, "cpu"),
        ("mlp", table(60, False), {"target": "y", "hidden": (1024, 1024)}, "meta"),
        ("cnn", images(30), {"width": 2}, "meta"),
    ],
)
def test_auto_leaves_a_small_table_model_on_the_cpu(monkeypatch, model, data, more, kind):
    trained = unwrap(feduq.fit(model, data, workers=2, rounds=1, method="global", calibration_share=0, **more))
    with other_device() as device:
        monkeypatch.setattr(network, "choose_device", lambda name: torch.device(device))
        parts = trained.record.setup.model, None, trained.schema
        assert network.network_on("auto", *parts).device.type == kind
        assert network.network_on(device, *parts).device.type == "meta"
