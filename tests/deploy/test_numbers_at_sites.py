"""Histograms of columns at real sites tell nothing of a closed column or of too few cells."""

import pytest
import torch
from samples import DOSE, risks

from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.deploy import wire
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.errors import Refusal
from feduq.statistics.held_out import ErrorSums
from feduq.statistics.moments import InputHistograms, SpreadSums
from feduq.worker.site_worker import SiteWorker

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
EDGES = torch.tensor([[0.0, 50]], dtype=torch.float64)


def as_sent(value):
    return wire.as_json(value, lambda tensor: tensor)


def test_a_part_of_a_date_cannot_name_another_column():
    query = as_sent(InputHistograms(EDGES, TableEncoder.with_features([Feature("age", "number")])))
    query["encoder"]["features"][0]["parts"] = [as_sent(Feature("secret", "number"))]
    with pytest.raises(Refusal, match="none of its own date"):
        wire.checked(query, InputHistograms)


def test_a_column_with_too_few_cells_has_no_histogram():
    frame = risks(40).assign(age=lambda own: own["age"].where(own.index < 4))
    worker = SiteWorker("a", sources.read(frame, "", parse_settings(DOSE), labelled=True), None, 5, {})
    query = InputHistograms(
        EDGES.expand(2, 2).contiguous(), TableEncoder.with_features([Feature(n, "number") for n in ("age", "noise")])
    )
    assert worker.total(query).sum(1).tolist() == [0, 40]
    assert query.reads_columns == ["age", "noise"]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (ErrorSums, {"rows": 2, "squares": torch.tensor(-1.0)}),
        (ErrorSums, {"rows": 2, "squares": torch.tensor(73.0)}),
        (
            SpreadSums,
            {
                "within": torch.tensor(-1.0),
                "freedom": 3,
                "moments": dict.fromkeys(("count", "offsets", "squares"), torch.zeros(1)),
            },
        ),
    ],
)
def test_sums_that_no_rows_can_have_are_rejected(kind, values):
    with pytest.raises(Refusal, match=r"negative|out of range"):
        wire.checked(values, kind)
