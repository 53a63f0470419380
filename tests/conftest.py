import gc
import os
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from samples import blobs

from feduq.cli.main import run
from feduq.privacy import accounting

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # many examples fit a model, and shrinking one would take minutes
)
settings.load_profile("seeded")

# With torch and transformers loaded, a full collection takes half a second, and the default makes many.
gc.set_threshold(50_000)


# A worker takes a whole file at a time. These go first, since a long file that came last would run alone.
LONG_FILES = (
    "test_real_processes.py",
    "test_examples.py",
    "test_typed_api.py",
    "test_devices.py",
    "test_sklearn.py",
    "test_batched.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONG_FILES)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its exit status, output and error output."""
    monkeypatch.chdir(tmp_path)

    def call(line, *more):
        status = run([*line.split(), *more])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def files(tmp_path):
    for name, seed in (("train", 0), ("test", 1)):
        x, y = blobs(120, seed=seed)
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
    np.savez(tmp_path / "far.npz", x=blobs(40)[0] + 9)
    return tmp_path


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from tiny_backbones import text_backbone

    return text_backbone(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def torchlib_read_once():
    """torch parses all of onnxscript's operators at each trace, which takes half a second."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxscript_apis, "get_torchlib_ops", cache(onnxscript_apis.get_torchlib_ops))
        yield


@cache
def cached_apart(name, coarser):
    return cache(getattr(accounting, name).__wrapped__)


def quicken_accounting(monkeypatch, coarser):
    """Opacus sizes its grid by a Rényi bound over 151 orders, which takes most of its time. Any orders give a bound."""
    accounting.load_opacus()
    monkeypatch.setattr("opacus.accountants.RDPAccountant.DEFAULT_ALPHAS", [2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 63])
    monkeypatch.setattr(accounting, "_ERROR", coarser * accounting._ERROR)
    monkeypatch.setattr(accounting, "_FINEST", accounting._FINEST // coarser)
    monkeypatch.setattr(accounting, "_spent", cached_apart("_spent", coarser))
    monkeypatch.setattr("feduq.privacy.budget.least_noise", cached_apart("least_noise", coarser))


@pytest.fixture
def quick_accounting(monkeypatch):
    """For private jobs whose ε is checked: a grid as fine as the real one."""
    quicken_accounting(monkeypatch, 1)


@pytest.fixture
def rough_accounting(monkeypatch):
    """For private jobs whose ε is not what is tested: a grid that is ten times coarser."""
    quicken_accounting(monkeypatch, 10)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """No test cuts the power. Those of what is synced put in their own function."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def plots_without_layout(request, monkeypatch):
    """Laying a plot out draws it a second time. Only the tests of the report do that."""
    if request.path.parent.name != "report":
        monkeypatch.setattr("matplotlib.figure.Figure.get_layout_engine", lambda _: None)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Keep features out of the user's cache."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path.with_name(f"{tmp_path.name}-cache"))
