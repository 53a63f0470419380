import numpy as np
import pytest
from samples import blobs

import feduq


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_the_figures_by_threshold_are_counts_over_the_risks():
    model = feduq.fit("linear", blobs(200, 2, spread=3), method="global", rounds=3, workers=2)
    x, y = blobs(300, 2, seed=1, spread=3)
    curve, risk = feduq.evaluate(model, (x, y))["curves"]["thresholds"], model.predict(x).probabilities[:, 1]
    for threshold in (0.2, 0.5, 0.6):
        acts, case = risk >= threshold, y == 1
        expected = {
            "sensitivity": acts[case].mean(),
            "specificity": 1 - acts[~case].mean(),
            "ppv": case[acts].mean(),
            "npv": 1 - case[~acts].mean(),
            "net_benefit": np.mean(acts & case) - np.mean(acts & ~case) * threshold / (1 - threshold),
        }
        assert {name: curve[name][curve["threshold"].index(threshold)] for name in expected} == pytest.approx(expected)
