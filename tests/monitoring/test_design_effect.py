"""A fleet's logs are compared by their full windows, and by their machines."""

import numpy as np
import pandas as pd
import pytest

import feduq
from feduq.monitoring.design_effect import design_effect

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


def fleet(machines, seed):
    """Each machine has its own level of heat."""
    rng, cycle = np.random.default_rng(seed), np.tile(np.arange(60), machines)
    heat = rng.normal(size=machines).repeat(60) + rng.normal(0, 0.3, len(cycle))
    columns = {"unit": np.arange(machines).repeat(60), "cycle": cycle, "heat": heat, "life": 60.5 - cycle}
    return pd.DataFrame(columns).assign(volts=rng.normal(size=len(cycle)))


def test_a_fleet_has_drifted_only_by_more_than_its_machines_differ():
    quick = {"method": "global", "rounds": 1, "local_steps": 2, "width": 4, "workers": 2}
    model = feduq.fit("auto", fleet(40, 0), target="life", group="unit", window=20, **quick)

    def moved(frame):
        return [own["name"] for own in feduq.monitor(model, frame)["columns"] if own["drift"]]

    assert not any(map(moved, [fleet(40, 0), *(fleet(10, seed) for seed in range(1, 6))]))
    assert moved(fleet(10, 1).eval("volts = volts + 0.5")) == ["volts"]
    assert moved(fleet(10, 1).eval("heat = heat + 3")) == ["heat"]


def test_rows_that_are_copies_count_as_one():
    assert design_effect(np.array([1.0, 5, 6]).repeat(7), np.arange(3).repeat(7)) == pytest.approx(7 * 3 / 2)
