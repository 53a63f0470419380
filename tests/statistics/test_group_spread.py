import numpy as np
import pandas as pd
import pytest

from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.holdout import SALTS
from feduq.data.tables.column_names import key
from feduq.statistics.counts import GroupSpread
from feduq.worker.site_worker import SiteWorker


@pytest.mark.parametrize(("group", "asked"), [(None, "patient"), ("patient", "patient"), ("patient", "age")])
def test_the_spread_of_groups_tells_nothing_of_a_closed_column(group, asked):
    frame = pd.DataFrame({"patient": np.repeat(list("abc"), 6), "age": range(18), "y": [0, 1] * 9})
    rows = sources.read(frame, "site", parse_settings({"target": "y", "group": group}), labelled=True)
    for closed, counted in ({}, 18 * SALTS), ({key("patient"): "an identifier"}, 0):
        assert SiteWorker("site", rows, None, 5, closed).total(GroupSpread(asked, 0)).sum() == counted
