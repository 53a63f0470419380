"""A large table keeps the bins that its target needs, and a small table's many bins are looked up."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import coordinator

import feduq
from feduq.checkpoints.migrations import rules_for
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.encoders.feature import Feature
from feduq.encoders.piecewise_linear import PiecewiseLinear
from feduq.encoders.table import TableEncoder
from feduq.inference.predictor import unwrap
from feduq.statistics.bin_sums import BinSums
from feduq.tasks.classification import Classification
from feduq.worker.pinned_worker import PinnedWorker
from feduq.worker.site_worker import SiteWorker

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


def table(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, columns))).add_prefix("x")
    truth = 2.0 * (frame["x0"] > 0.7) + (frame["x1"] + 0.5).abs()
    return frame.assign(y=truth + random.normal(size=rows) / 2), truth


@pytest.mark.parametrize("classes", [False, True])
def test_a_large_table_keeps_the_edges_at_a_jump_and_a_bend_and_few_of_noise(classes):
    frame = table(54_000, 4)[0]
    frame["y"] = frame["y"] > 1.5 if classes else frame["y"]
    model = unwrap(feduq.fit("mlp", frame, target="y", rounds=1, local_steps=1, hidden="4"))
    edges = {own.name: np.array(own.edges) for own in model.schema.features}
    assert np.sort(np.abs(edges["x0"] - 0.7))[1] < 0.03
    assert np.abs(edges["x1"] + 0.5).min() < 0.25
    assert len(edges["x2"]) == len(edges["x3"]) == 9
    assert sum(map(len, edges.values())) < 60


def test_a_large_table_keeps_a_column_that_only_every_other_row_has():
    frame = table(66_000, 2)[0]
    frame.loc[::2, "x1"] = np.nan
    features = coordinator("mlp", {"a": frame}, target="y").setup.schema.features
    assert [own.std for own in features] == pytest.approx([1, 1], abs=0.02)


def test_a_large_table_of_survival_drops_the_date_of_entry():
    random = np.random.default_rng(0)
    entry, (x, time) = random.integers(0, 2000, 54_000), random.exponential(900, (2, 54_000))
    frame = pd.DataFrame({"x": x, "time": np.minimum(time, 2001 - entry), "event": time < 2001 - entry})
    frame["entry"] = pd.Timestamp("2015-01-01") + pd.to_timedelta(entry, "D")
    job = coordinator("mlp", frame, target="time", event="event", horizon=365)
    assert [own.name for own in job.setup.schema.features] == ["x"]


def test_a_job_that_began_in_format_3_keeps_its_bins_and_its_steps(tmp_path, monkeypatch):
    (tmp_path / "checkpoint.json").write_text('{"format": 3}')
    monkeypatch.setattr("feduq.planning.arguments.rules_for", lambda folder: rules_for(tmp_path))
    job = coordinator("mlp", table(54_000, 2)[0], target="y")
    assert all(60 <= len(own.edges) <= 66 for own in job.setup.schema.features)
    assert (job.settings.lr, job.settings.rounds) == (0.003, 200)


def test_a_large_table_learns_its_jump_by_default():
    model, (new, truth) = feduq.fit("auto", table(54_000, 4)[0], target="y"), table(5000, 4, seed=1)
    answers = model.predict(new)
    assert np.sqrt(np.mean((answers.mean - truth) ** 2)) < 0.1
    assert np.mean((answers.lower <= new["y"]) & (new["y"] <= answers.upper)) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize(
    ("values", "told"),
    [
        ([0.5] * 6 + [1.5] * 9 + [2.5] * 7, [6, 9, 7]),
        ([0.5] * 1 + [1.5] * 9 + [2.5] * 7, [0, 9, 0]),
        ([0.5] * 3 + [1.5] * 9 + [2.5] * 2, [0, 9, 0]),
        ([np.nan] + [0.5] * 6 + [1.5] * 9, [0, 9, 0]),
    ],
)
@pytest.mark.parametrize("pinned", [False, True])
def test_a_site_tells_no_targets_of_few_rows_even_by_difference(values, told, pinned):
    frame = pd.DataFrame({"x": values, "y": np.arange(len(values)) % 2})
    rows = sources.read(frame, "", parse_settings({"target": "y"}), labelled=True)
    worker = PinnedWorker("a", rows, None, {}, rows, 5, "secret") if pinned else SiteWorker("a", rows, None, 5, {})
    encoder = TableEncoder.with_features([Feature("x", "number")])
    found = worker.total(
        BinSums(torch.tensor([[1.0, 2.0]]).double(), encoder, Classification("classification", (0, 1)))
    )
    assert found.rows[0].tolist() == found.sums[0].sum(1).tolist() == told
    assert found.sums[0, 1, 1] == frame["y"][frame["x"] == 1.5].sum()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_site_tells_the_same_wherever_the_one_row_of_a_class_lies(pinned):
    def told(place):
        frame = pd.DataFrame({"x": np.arange(30) / 10, "y": 1 * (np.arange(30) == place)})
        rows = sources.read(frame, "", parse_settings({"target": "y"}), labelled=True)
        worker = PinnedWorker("a", rows, None, {}, rows, 5, "secret") if pinned else SiteWorker("a", rows, None, 5, {})
        encoder, task = TableEncoder.with_features([Feature("x", "number")]), Classification("classification", (0, 1))
        return worker.total(BinSums(torch.tensor([[1.0, 2.0]]).double(), encoder, task)).sums.tolist()

    assert told(3) == told(25)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(lambda counts: max(counts) > 1), st.integers(0, 99))
def test_a_look_up_gives_the_dense_product(counts, seed):
    random = np.random.default_rng(seed)
    edges = [np.sort(random.choice(np.arange(-8, 9) / 4, count, replace=False)).tolist() for count in counts]
    bins = PiecewiseLinear({at: (own, random.uniform(0.2, 1)) for at, own in enumerate(edges)}, [2.5] * len(counts))
    x = torch.from_numpy(random.integers(-24, 25, (40, len(counts))) / 8).float()  # on edges, between and beyond them
    weight = torch.from_numpy(random.normal(size=(3, bins(x).shape[1]))).float()
    torch.testing.assert_close(bins.looked_up(x, weight, weight[:, 0]), F.linear(bins(x), weight, weight[:, 0]))


@pytest.mark.parametrize("method", ["global-ensemble", "mc-dropout"])
def test_a_model_answers_the_same_by_look_up(method, monkeypatch, tmp_path):
    frame = table(9000, 26)[0]
    feduq.fit("mlp", frame, target="y", method=method, members=2, rounds=1, local_steps=2, hidden="8").save(
        tmp_path / "m"
    )
    model = feduq.load(tmp_path / "m")
    assert unwrap(model).network.looks_up
    quick = model.predict(frame[:200])
    monkeypatch.setattr(PiecewiseLinear, "has_many", False)
    dense = feduq.load(tmp_path / "m").predict(frame[:200])
    np.testing.assert_allclose([quick.mean, quick.std], [dense.mean, dense.std], atol=1e-5)
    np.testing.assert_allclose(quick.scores["distance"], dense.scores["distance"], rtol=1e-3)
