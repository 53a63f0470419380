"""Real sites cut and sum their windows as a simulation does, and only by the time that they have read."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from deploy.site_files import tables
from samples import assert_same_weights

import feduq
from feduq.config.settings import parse_settings
from feduq.deploy.site.data_access import read_site_data
from feduq.deploy.site.pinned_split import PinnedSplit
from feduq.encoders.feature import Feature
from feduq.encoders.pace import Pace
from feduq.encoders.table import TableEncoder
from feduq.encoders.window import WindowEncoder
from feduq.errors import Refusal
from feduq.inference.predictor import unwrap

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
JOB = {"target": "level", "window": 4, "horizon": 2, "method": "global", "rounds": 1, "local_steps": 2, "width": 2}
JOB |= {"secure": True, "engine": "loop", "early_stopping": False, "precision": "float32", "min_rows": 1}


def log(frame):
    """The newest row comes first, and `heat` has a few gaps."""
    rng, hours = np.random.default_rng(len(frame)), np.arange(len(frame))
    level, heat = np.sin(hours / 9) + rng.normal(0, 0.1, (2, len(hours)))
    seen = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    return pd.DataFrame({"seen": seen, "level": level, "heat": np.where(hours % 37 == 5, np.nan, heat)})[::-1]


def test_masked_sites_forecast_as_a_simulation_does(nearby):
    paths = tables(nearby, log, sizes=(200, 210, 220))
    nearby.agree_on_roster(pin=False)
    real, simulated = (
        feduq.fit("auto", **JOB, **where) for where in ({"federation": nearby.home / "fed"}, {"data": paths})
    )
    ours, theirs = (unwrap(model).schema.encoder for model in (real, simulated))
    assert (ours.usual, ours.pace, ours.pace.step) == (theirs.usual, theirs.pace, pytest.approx(1 / 24, 1e-3))
    assert ours.factors
    np.testing.assert_allclose(ours.factors, theirs.factors, atol=1e-5)
    assert_same_weights(real.state_dicts()[0], simulated.state_dicts()[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("closed", "refusal"), [(["heat"], "closed by the site"), ([], "not put its rows in")])
def test_a_site_sums_the_steps_of_no_other_column_than_its_time(tmp_path, closed, refusal):
    log(range(50)).to_csv(path := tmp_path / "log.csv", index=False)
    data = read_site_data(str(path), {"target": "level", "window": 4}, parse_settings({"ignore": closed}))
    encoder = WindowEncoder.over(TableEncoder.with_features([Feature("level", "number")]), 4, (), 0)
    data.check_readable(replace(encoder, pace=Pace("seen", True)))
    with pytest.raises(Refusal, match=refusal):
        data.check_readable(replace(encoder, pace=Pace("heat", False)))


@pytest.mark.parametrize("training", [True, False])
def test_a_roster_pins_the_time_of_windows(tmp_path, training):
    split = PinnedSplit(tmp_path, b"key", parse_settings({}))
    split.pin({"window": 4}, training, "seen")
    with pytest.raises(Refusal, match="time of its first, which was seen"):
        split.pin({"window": 4}, training, "heat")
