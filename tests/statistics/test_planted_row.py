"""One unusual row is planted in a table, and nothing that is saved or sent lets it be solved for.

The attacker is given the combination of inputs that the row alone moves. If u is that combination and G the sum of the
rows' outer products, G u is a multiple of the row.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import coordinator

import feduq
from feduq.calibration.projection import symmetric
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.holdout import THRESHOLDS
from feduq.inference.predictor import unwrap
from feduq.models.posterior import Posterior
from feduq.statistics.moments import InputHistograms, InputMoments, TargetMoments
from feduq.statistics.second_moments import Curvature, FeatureSums, HeadSums, projection_for
from feduq.worker.engine import UserCode
from feduq.worker.local_workers import LocalWorkers
from feduq.worker.site_worker import SiteWorker

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

ROWS, SECRETS = 240, [f"s{number}" for number in range(8)]  # the planted row's other cells are the secret


def ordinary(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.standard_normal((ROWS, len(SECRETS))), columns=SECRETS)
    frame["y"] = np.where(frame.s0 + rng.standard_normal(ROWS) > 0, "yes", "no")
    return frame.assign(a=rng.normal(50, 5, ROWS), b=rng.normal(20, 3, ROWS), kind=rng.choice([*"pqr"], ROWS))


def but_first(values, first):
    return [first, *list(values)[1:]]


def some_empty(frame, column, first=False):
    return frame[column].mask(but_first(frame.index % 5 == 1, first))


# Each changes the first row alone, or the others so that the first stands out.
KINDS = {
    "a gap in a number": lambda f, size: f.assign(a=but_first(f.a, np.nan)),
    "a gap in a category": lambda f, size: f.assign(kind=but_first(f.kind, None)),
    "a rare category": lambda f, size: f.assign(kind=but_first(f.kind, "z")),
    "a flag": lambda f, size: f.assign(a=but_first([0] * ROWS, 1)),
    "nearly always 0": lambda f, size: f.assign(a=but_first([0] * ROWS, size)),
    "nearly always 100": lambda f, size: f.assign(a=but_first([100] * ROWS, 100 - size)),
    "a wild value": lambda f, size: f.assign(a=but_first(f.a, 50 + 10 * size)),
    "a wild negative value": lambda f, size: f.assign(a=but_first(f.a, -10 * size)),
    "a wild date": lambda f, size: f.assign(
        a=pd.Timestamp("2020-01-01") + pd.to_timedelta(but_first(f.a.round(), -100 * int(size)), "D")
    ),
    "the only filled cell": lambda f, size: f.assign(a=but_first([np.nan] * ROWS, size)),
    "a class of one": lambda f, size: f.assign(y=but_first(f.y, "other")),
    "gaps that go together but once": lambda f, size: f.assign(a=some_empty(f, "a", True), b=some_empty(f, "b")),
    "a total that is wrong once": lambda f, size: f.assign(total=f.a + f.b + but_first([0] * ROWS, 2)),
    "a category that follows another but once": lambda f, size: f.assign(
        kind=but_first(f.kind, "p"), town=but_first(f.kind + "town", "qtown")
    ),
    "a column that follows the class but once": lambda f, size: f.assign(a=(f.y == "yes") ^ (f.index == 0)),
    "nearly always 0 beside gaps": lambda f, size: f.assign(a=some_empty(f.assign(a=but_first([0] * ROWS, size)), "a")),
}


def fitted(frame, model="mlp", **more):
    more = {"rounds": 1, "calibration_share": 0, "workers": 12} | more
    return unwrap(feduq.fit(model, frame, target="y", **more))


def schema_of(frame, **more):
    return coordinator("mlp", frame, target="y", workers=12, hidden=4, **more).setup.schema


def rows_of(frame):
    return sources.read(frame, "", parse_settings({"target": "y"}), labelled=True)


def with_classes(sums, gram):
    """The second moment of the classes' indicators and the vectors together."""
    return torch.cat([torch.cat([sums.counts.diag(), sums.sums], 1), torch.cat([sums.sums.T, gram], 1)]).numpy()


def likeness(moment, vectors, places):
    """The correlation between the first row's values at those places, and what the moment tells of them.

    `vectors` are the true rows, from which the attacker learns every combination that is 0 in all but the first.
    """
    _, values, axes = np.linalg.svd(vectors[1:], full_matrices=True)
    silent = axes[(values > 1e-4 * values[0]).sum() :]
    direction = silent.T @ (silent @ vectors[0])
    if np.linalg.norm(direction) < 1e-4:  # a wild value is not alone in its direction, but outweighs the others
        direction = np.eye(vectors.shape[1])[np.abs(vectors[0]).argmax()]
    told, truth = (moment @ direction)[places], vectors[0, places]
    return abs(told @ truth) / (np.linalg.norm(told) * np.linalg.norm(truth)) if np.linalg.norm(told) > 1e-5 else 0.0


def second_moments(model, frame, workers):
    """Yield each second moment that the workers send, with its true rows and the places of the secret in them."""
    setup, encoder, rows = model.record.setup, model.schema.encoder, rows_of(frame)
    member, x = Posterior(model.posterior.members[:1]), encoder.feed(encoder.store(rows.x))
    secrets = np.array([place.start for own, place in encoder.inputs_of.items() if own.name in SECRETS])
    classes = np.eye(len(model.schema.classes) + 1)[model.schema.task.encode(rows.labels)]
    inputs, expanded = encoder.shape[0], encoder.expand(x).double().numpy()
    sums = workers.total(FeatureSums(member, projection_for(model.network)), setup)
    gram = symmetric(sums.gram, [sums.sums.shape[1] - inputs, inputs])[-inputs:, -inputs:]
    sums = type(sums)(sums.counts, sums.sums[:, -inputs:], gram, sums.level_counts)
    yield with_classes(sums, gram), np.column_stack([classes, x]), classes.shape[1] + secrets
    if setup.model.name == "linear":
        sums = workers.total(HeadSums(member), setup)
        moment = with_classes(sums, symmetric(sums.gram, sums.sums.shape[1:]))
        yield moment, np.column_stack([classes[:, :-1], expanded]), classes.shape[1] - 1 + secrets
        yield (
            workers.total(Curvature(member), setup).inputs.numpy(),
            np.column_stack([expanded, np.ones(ROWS)]),
            secrets,
        )


def simulation(model, frame, min_rows):
    rows = rows_of(frame)
    workers = LocalWorkers(
        {str(at): rows.take(np.arange(at, ROWS, 80)) for at in range(80)}, lambda _: model.network, UserCode()
    )
    workers.hide_among(min_rows)
    return workers


def site(model, frame, min_rows):
    return SiteWorker("north", rows_of(frame), lambda _: model.network, min_rows, {})


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3)
@given(st.integers(0, 10**6), st.floats(30, 3000), st.sampled_from(["mlp", "linear"]))
def test_no_second_moment_that_is_sent_holds_the_row(kind, seed, size, name):
    frame = KINDS[kind](ordinary(seed), size)
    # Every column and category is an input, and no wild value is cut off.
    model = fitted(frame, name, min_rows=1, holdout_by="row", numbers="standard" if "wild" in kind else "bins")
    exposed = [likeness(*own) for own in second_moments(model, frame, site(model, frame, 1))]
    assert max(exposed) > 0.97  # the attack works where nothing is withheld
    for workers in (site, simulation):
        assert max(likeness(*own) for own in second_moments(model, frame, workers(model, frame, 5))) < 0.95


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["global", "one-round", "laplace"])
def test_the_saved_distance_does_not_hold_the_row(kind, method, tmp_path):
    frame = KINDS[kind](ordinary(1), 137.0)
    feduq.fit("linear", frame, target="y", method=method, rounds=1, calibration_share=0).save(tmp_path)
    model = unwrap(feduq.load(tmp_path))
    distance, encoder = model.calibrated.distance, model.schema.encoder
    (cut, inputs), x = distance.blocks, encoder.feed(encoder.store(rows_of(frame).x)).double().numpy()
    block, shrinkage = distance.whitening[cut:, cut:], inputs / (inputs + distance.rows)
    shrunk = torch.linalg.inv(block @ block.T) * cut / inputs
    covariance = (shrunk - shrinkage * shrunk.diagonal().mean() * torch.eye(inputs)) / (1 - shrinkage)
    means, counts = (distance.means @ torch.linalg.inv(distance.whitening))[:, cut:], distance.class_rows
    assert counts.min() >= 5
    sums = type("Sums", (), {"counts": counts, "sums": counts[:, None] * means})
    moment = with_classes(sums, distance.rows * covariance + means.T @ sums.sums)
    classes = np.column_stack([frame.y == "no", frame.y == "yes"])
    secrets = np.array([2 + place.start for own, place in encoder.inputs_of.items() if own.name in SECRETS])
    if kind != "the only filled cell":  # that column is dropped
        assert likeness(moment, np.column_stack([classes, x]), secrets) < 0.95
    # The schema's means are those of all rows, so they and the class means differ by the rows that were left out.
    left_out = -sums.sums.sum(0)[secrets - 2].numpy()
    assert np.abs(left_out - x[0, secrets - 2]).max() > 0.3


@pytest.mark.parametrize("numbers", ["bins", "standard"])
@pytest.mark.parametrize(
    "kind", ["nearly always 0", "nearly always 100", "a wild value", "a wild negative value", "the only filled cell"]
)
@settings(max_examples=3)
@given(st.integers(0, 10**6), st.integers(4, 8))
def test_no_mean_spread_or_histogram_tells_the_value(kind, numbers, seed, power):
    """Two values that are a third apart give the same replies and the same saved scale."""
    scale = 1 if "always" in kind or "only" in kind else 10
    told = []
    for size in (0.87 * 3**power / scale, 1.16 * 3**power / scale):
        frame = KINDS[kind](ordinary(seed), size if "always" in kind else 9 * size)
        model = fitted(frame, numbers=numbers, hidden=4)
        encoder, north = schema_of(frame, min_rows=1).encoder, site(model, frame, 5)
        edges = torch.linspace(-1e5, 1e5, 20001).double().expand(encoder.channels, -1).contiguous()
        sums, counts = north.total(InputMoments(encoder)), north.total(InputHistograms(edges, encoder))
        told.append((model.schema.features, sums.offsets.tolist(), sums.squares.tolist(), counts.tolist()))
    assert told[0] == told[1]


def test_no_figure_of_a_regression_tells_a_wild_target():
    told = []
    for wild in (6000, 8000):
        frame = ordinary(0).assign(y=lambda own: own.a)
        frame.loc[held_out_row(frame), "y"] = wild
        model = fitted(frame, calibration_share=0.5, workers=1)
        told.append(
            (model.schema.task, model.record.held_out["rmse"], site(model, frame, 5).total(TargetMoments()).squares)
        )
    assert told[0][1] > 100  # the wild row is among those that are held out
    assert told[0] == told[1]


def test_no_figure_of_a_calibrated_model_tells_a_wild_target():
    predictor, told = feduq.fit("linear", ordinary(0).assign(y=lambda own: own.a), target="y", rounds=1), []
    for wild in (6000, 8000):
        site_rows = ordinary(1)[:200].assign(y=lambda own, wild=wild: own.a.mask(own.index == 3, wild))
        told.append(unwrap(feduq.calibrate(predictor, site_rows)).record.held_out["rmse"])
    assert told[0] == told[1] > 100


def held_out_row(frame):
    model = fitted(frame, calibration_share=0.5, workers=1)
    (name,) = model.record.workers
    workers = LocalWorkers({name: rows_of(frame)}, lambda _: model.network, UserCode())
    return workers._prepared_for(model.record.setup).encoded.places(name, THRESHOLDS)[0]


@pytest.mark.parametrize("group", ["y", "kind"])
def test_no_sum_over_a_class_or_a_level_is_the_one_value_that_is_not_0_there(group):
    frame = ordinary(0)
    inside = frame[group] == frame[group][0]
    frame = frame.assign(a=but_first(frame.a.mask(inside, 0), 23.7))
    model = fitted(frame, "linear")
    encoder, member = model.schema.encoder, Posterior(model.posterior.members)
    places = {own.name: (own, place.start) for own, place in encoder.inputs_of.items()}
    (a, at), (kind, levels) = places["a"], places["kind"]
    for min_rows, told in ((1, 23.7), (5, 0)):
        sums = site(model, frame, min_rows).total(HeadSums(member), model.record.setup)
        gram, label, level = (
            symmetric(sums.gram, sums.sums.shape[1:]),
            int(frame.y[0] == "yes"),
            levels + kind.places[frame.kind[0]],
        )
        total, rows = (
            (sums.sums[label, at], sums.counts[label]) if group == "y" else (gram[level, at], gram[level, level])
        )
        assert float(total * a.std + rows * a.mean) == pytest.approx(told, abs=1e-2)


@pytest.mark.parametrize("shape", [(3, 4), (2, 32)])
def test_the_scale_of_an_array_of_several_axes_does_not_tell_a_wild_value(shape):
    x, told = np.random.default_rng(0).standard_normal((ROWS, *shape)), []
    for wild in (54_321, 65_432):
        x[0, 0, 0] = wild
        told.append(unwrap(feduq.fit("mlp", (x, x[:, 1, 1] > 0), rounds=1, method="global")).schema.encoder)
    assert told[0] == told[1]


def test_a_value_too_large_for_a_masked_sum_does_not_stop_the_job():
    frame = KINDS["a wild value"](ordinary(0), 1e29)
    assert {own.name: own for own in fitted(frame, secure=True).schema.features}["a"].mean == pytest.approx(50, abs=1)


def test_a_hidden_unit_that_one_row_moves_is_not_summed():
    frame = ordinary(0)
    model = fitted(frame, hidden=16)
    encoder, states = model.schema.encoder, model.posterior.members
    x = encoder.feed(encoder.store(rows_of(frame).x))
    weight, bias = (entry.view(states)[0] for entry in model.network.layout.learnt[:2])
    weight[0], bias[0] = 0, 0
    weight[0, 0], bias[0] = 1, -x[:, 0].topk(2).values.mean()
    for min_rows, moved in ((1, True), (5, False)):
        gram = site(model, frame, min_rows).total(Curvature(Posterior(states)), model.record.setup).inputs
        assert bool(gram[0].any()) == moved


def test_ordinary_rows_are_summed_as_they_are():
    frame = ordinary(3)
    model = fitted(frame, "linear")
    statistics = HeadSums(Posterior(model.posterior.members)), InputMoments(model.schema.encoder)
    for statistic, setup in zip(statistics, (model.record.setup, None), strict=True):
        careful = site(model, frame, 5)
        torch.testing.assert_close(
            vars(careful.total(statistic, setup)), vars(site(model, frame, 1).total(statistic, setup))
        )
        assert not careful.withheld


def test_a_flag_that_is_rare_at_every_site_is_still_scored_by_its_count():
    frame = ordinary(0).assign(flag=np.arange(ROWS) // 8 % 10 == 0).astype({"flag": int})
    model, rows = fitted(frame), rows_of(frame)
    statistic, parts = FeatureSums(Posterior(model.posterior.members), projection_for(model.network)), []
    for at in range(8):  # each has three rows with the flag
        north = SiteWorker("north", rows.take(np.arange(at, ROWS, 8)), lambda _: model.network, 5, {})
        parts.append(north.total(statistic, model.record.setup))
        assert any("covariances of unusual values" in what for what in north.withheld)
    total = type(parts[0])(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))
    distance, encoder = statistic.detector(model.network, [total]).distances[0], model.schema.encoder
    (at,) = (place.start for own, place in encoder.inputs_of.items() if own.name == "flag")
    assert distance.mean_inputs(encoder.shape[0])[at] == pytest.approx(0, abs=0.1)
    assert distance.input_variances(encoder.shape[0], distance.rows)[at] == pytest.approx(1, abs=0.2)
