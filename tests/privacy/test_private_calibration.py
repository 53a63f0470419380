"""Statuses under epsilon: the noisy counts, the secret split, and the one release."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import SCHEMA, blobs, patients, reference_epsilon, sites

import feduq
from feduq import FeduqError
from feduq.calibration.private_calibration import SCORE_BINS, SHARES, _temperature, confidence_gaps, noise_of
from feduq.data.holdout import HELD_OUT, TRAINING
from feduq.statistics.private_release import PrivateRelease
from feduq.worker.local_workers import LocalWorkers

QUICK = {"epsilon": 4, "workers": 3, "rounds": 5, "local_steps": 2}


def normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def releases(monkeypatch):
    """Each release's query, its worker, the rows that this held out, and its reply."""
    seen, compute = [], PrivateRelease.compute

    def noting(self, worker):
        seen.append((self, worker, worker.get_encoded().places(worker.name, HELD_OUT), reply := compute(self, worker)))
        return reply

    monkeypatch.setattr(PrivateRelease, "compute", noting)
    return seen


@given(st.floats())
def test_one_score_moves_the_counts_by_at_most_1(score):
    assert 0 < SCORE_BINS.encode(torch.tensor([score], dtype=torch.float64)).norm() <= 1 + 1e-12


@given(st.floats(0, 1), st.integers(0, 1))
def test_one_row_moves_the_gaps_by_at_most_1(p, label):
    assert confidence_gaps(torch.tensor([[p, 1 - p]], dtype=torch.float64), torch.tensor([label])).norm() <= 1 + 1e-12


def test_the_parts_together_are_one_gaussian_release_of_the_multiplier():
    assert sum(noise_of(part, 1.7) ** -2 for part in SHARES) == pytest.approx(1.7**-2)


@pytest.mark.parametrize("rows", [5, 9, 40, 999])
def test_without_noise_the_threshold_is_the_edge_above_the_conformal_quantile(rows):
    scores, rank = normal(rows), math.ceil(9 * (rows + 1) / 10)
    expected = math.inf if rank > rows else min(edge for edge in SCORE_BINS.edges if edge >= scores.sort()[0][rank - 1])
    assert SCORE_BINS.threshold(SCORE_BINS.encode(scores)[0], 0, 0.9) == expected


@pytest.mark.parametrize(("rows", "most"), [(100, 1), (600, 0.96), (20_000, 0.92)])
def test_under_noise_coverage_errs_on_the_safe_side(rows, most):
    noisy = (SCORE_BINS.encode(normal(rows, seed=s))[0] + 8 * normal(128, seed=1000 + s) for s in range(100))
    coverage = torch.special.ndtr(torch.tensor([SCORE_BINS.threshold(own, 8, 0.9) for own in noisy]))
    assert 0.9 < coverage.mean() <= most


def test_the_temperature_undoes_overconfidence_only_as_far_as_the_noise_shows_it():
    logits = 2 * normal(20_000, 3)
    targets = torch.multinomial(logits.softmax(1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    gaps = confidence_gaps((2 * logits).softmax(1), targets)
    assert _temperature(gaps, 1) == pytest.approx(2, rel=0.1)
    assert _temperature(gaps, 1e4) == 1


def test_each_worker_adds_the_noise_that_the_results_record(releases):
    run = feduq.evaluate(feduq.fit("linear", blobs(900), **QUICK), blobs(9))
    query, worker, _, reply = releases[0]
    (recorded,) = run["held_out_noise"]
    exact = replace(query, noise=replace(query.noise, multiplier=0)).compute(worker)
    assert (reply.scores - exact.scores).std() == pytest.approx(
        recorded["multiplier"] / SHARES["scores"] ** 0.5, rel=0.2
    )
    assert max(reference_epsilon(run[side]) for side in ("noise", "held_out_noise")) == pytest.approx(4, rel=0.01)


@pytest.mark.usefixtures("rough_accounting")
def test_the_seed_does_not_give_the_split_and_a_resumed_job_keeps_it(releases, monkeypatch, tmp_path):
    trained, train = [], LocalWorkers.train

    def stop_once(self, request):
        trained.append(self._prepared_for(request.setup).encoded.places(self.names[0], TRAINING))
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(self, request)

    monkeypatch.setattr(LocalWorkers, "train", stop_once)
    with pytest.raises(KeyboardInterrupt):
        feduq.fit("linear", blobs(900), resume=tmp_path / "c", **QUICK)
    first, again = (feduq.fit("linear", blobs(900), resume=tmp_path / "c", **QUICK) for _ in range(2))
    assert len(releases) == 3  # the second took the stored sums
    assert (first.predict(blobs(50)[0]).sets == again.predict(blobs(50)[0]).sets).all()
    assert sorted([*trained[0], *releases[0][2]]) == list(range(300))
    feduq.fit("linear", blobs(900), **QUICK)
    assert not np.array_equal(releases[0][2], releases[3][2])


@pytest.mark.usefixtures("rough_accounting")
def test_a_release_that_was_lost_is_not_made_again(monkeypatch, tmp_path):
    monkeypatch.setattr(PrivateRelease, "compute", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        feduq.fit("linear", blobs(90), resume=tmp_path / "c", **QUICK)
    with pytest.warns(feduq.FeduqWarning, match="has no statuses"):
        assert feduq.fit("linear", blobs(90), resume=tmp_path / "c", **QUICK).predict(blobs(3)[0]).status is None


@pytest.mark.usefixtures("rough_accounting")
def test_a_declared_table_flags_a_value_far_outside_its_range_and_says_which(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA, encoding="utf-8")
    settings = QUICK | {"target": "outcome", "schema": tmp_path / "schema.toml", "calibration_share": 0.5}
    feduq.fit("mlp", patients(8000), **settings).save(tmp_path / "model")
    predictor, new = feduq.load(tmp_path / "model"), patients(1000, seed=1)
    run = feduq.evaluate(predictor, new)
    assert 0.87 < run["coverage"] < 0.98
    assert 0.005 < run["status"]["unfamiliar"]["share"] < 0.08
    answer = predictor.predict(new[:1].assign(weight=5000))
    assert (answer.status[0], answer.reasons[0][:6]) == ("unfamiliar", "weight")


@pytest.mark.usefixtures("rough_accounting")
def test_a_quantity_gets_intervals_that_cover(tmp_path):
    x = normal(7000, 3).numpy()
    y = x[:, 0] + 0.3 * normal(7000, seed=1).numpy()
    (tmp_path / "schema.toml").write_text("range = [-4, 4]\n")
    predictor = feduq.fit(
        "linear", (x[:6000], y[:6000]), schema=tmp_path / "schema.toml", **QUICK | {"calibration_share": 0.4}
    )
    answer = predictor.predict(x[6000:])
    assert 0.87 < ((answer.lower <= y[6000:]) & (y[6000:] <= answer.upper)).mean() < 0.97
    assert (np.abs(y[6000:] - answer.mean) < answer.std).mean() == pytest.approx(0.68, abs=0.07)


@pytest.mark.usefixtures("rough_accounting")
def test_too_few_rows_for_the_noise_are_warned_of_and_their_split_cannot_be_found_again():
    with pytest.warns(feduq.FeduqWarning, match="few answers will be ok"):
        predictor = feduq.fit("linear", sites(20, 30, 40), **QUICK | {"workers": None})
    with pytest.raises(FeduqError, match="secret which trained"):
        feduq.calibrate(predictor, blobs(30))


@pytest.mark.usefixtures("rough_accounting")
def test_a_partition_by_labels_is_named_as_outside_the_guarantee():
    with pytest.warns(feduq.FeduqWarning, match="sizes tell of the classes"):
        predictor = feduq.fit("linear", blobs(300), partition="dirichlet:1", **QUICK)
    assert feduq.evaluate(predictor, blobs(9))["epsilon_excludes"] == "partition"


@pytest.mark.usefixtures("rough_accounting")
def test_outputs_that_are_not_finite_count_nowhere_and_raise_no_error(releases):
    feduq.fit("linear", blobs(900), **QUICK)
    query, worker, *_ = releases[0]
    members = replace(query.posterior.members, floats=query.posterior.members.floats * math.inf)
    silent = replace(
        query, posterior=replace(query.posterior, members=members), noise=replace(query.noise, multiplier=0)
    )
    assert not silent.compute(worker).scores.any()


@given(st.floats(-3, 3))
def test_scores_that_are_all_equal_stay_below_an_interpolated_threshold(score):
    encoded = SCORE_BINS.encode(torch.full((1000,), score, dtype=torch.float64))[0]
    assert SCORE_BINS.threshold(encoded, 0, 0.95, interpolate=True) >= score
