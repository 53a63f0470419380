import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from samples import blobs

from feduq.cli.main import run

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


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Keep features out of the user's cache."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path.with_name(f"{tmp_path.name}-cache"))
