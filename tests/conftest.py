import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from samples import blobs

from feduq.cli.main import run

settings.register_profile(
    "seeded", derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck)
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
