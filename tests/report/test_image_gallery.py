"""A report is passed on, so it holds images only where they were asked for."""

from pathlib import Path

import numpy as np
import pytest
from samples import images

from feduq.cli.flags import merged

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
QUICK = "--train x.npz --model linear --rounds 1 --workers 2 --members 2"


@pytest.fixture
def shown(cli):
    """Runs a command, and gives the number of the user's images in its report."""
    x, y = images(60)
    np.savez("x.npz", x=x, y=y)

    def count(line):
        status, _, said = cli(f"{line} --out out --overwrite")
        assert status == 0, said
        return Path("out/report.html").read_text(encoding="utf-8").count('<figure><img alt=""')

    return count


@pytest.mark.parametrize("command", ["compare --methods global", "validate"])
def test_a_report_holds_no_image_by_default(shown, command):
    assert shown(f"{command} {QUICK}") == 0


def test_evaluate_shows_images_only_if_it_is_asked_itself(shown, cli):
    Path("asked.toml").write_text("show_images = true")
    assert cli(f"fit {QUICK} --config asked.toml --out model")[0] == 0
    assert shown("evaluate model --test x.npz") == 0
    assert shown("evaluate model --test x.npz --show-images") == 24


def test_a_configs_consent_does_not_pass_to_other_images(tmp_path):
    (config := tmp_path / "config.toml").write_text('train = ["digits"]\nshow_images = true')
    assert merged(config, None)["show_images"]
    assert "show_images" not in merged(config, None, train=["scans"])
