"""Sites with a roster do not let the coordinator pick rows, and still do honest jobs."""

import json
import shutil
from dataclasses import replace
from itertools import combinations, count

import numpy as np
import pandas as pd
import pytest
import torch
from deploy.site_files import arrays, tables
from samples import assert_same_weights, blobs, patients

import feduq
from feduq import FeduqError
from feduq.data.holdout import Holdout
from feduq.deploy import masks, wire
from feduq.deploy.wire import Masking, QueryRequest, SiteReply, SiteRequest
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.federation.fixed_point import from_words
from feduq.federation.protocol import Assignment, LocalTraining, Noise, Setup, TrainRequest
from feduq.inference.predictor import unwrap
from feduq.jobs import calibrate
from feduq.methods.method_spec import Fitted
from feduq.models.architectures import ModelSpec
from feduq.models.network import Network
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.schema.schema import Schema
from feduq.statistics.second_moments import HeadSums
from feduq.tasks.classification import Classification
from feduq.worker import local_workers

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

ROWS = 40  # at each site
# Each row has a column to itself, so a sum of inputs shows exactly which rows it stands for.
COLUMNS = [f"x{at}" for at in range(3 * ROWS)]
LABELS = np.arange(3 * ROWS) % 3 // 2
SCHEMA = Schema(
    TableEncoder.with_features([Feature(name, "number") for name in COLUMNS]), Classification(classes=(0, 1))
)
SETUP = Setup(SCHEMA, ModelSpec("linear"), Holdout(0.25, 0))
NETWORK = Network(SETUP.model, None, SCHEMA, torch.device("cpu"))
PLAN = LocalTraining(None, 1, 1, "sgd", 1.0, 1.0, 0.0, False, 0.0, 0.0, None, (), "loop", "float32")
JOB = {"target": "outcome", "rounds": 2, "secure": True, "engine": "loop", "members": 2}


class Refused(Exception):
    pass


class Stop(Exception):
    pass


def ask(nearby, name, request):
    reply = wire.decode(nearby.members[name].respond(wire.encode(request)), SiteReply)
    if reply.refusal:
        raise Refused(reply.refusal)
    return reply.content


class Coordinator:
    """Makes its own masked requests to three pinned sites."""

    def __init__(self, nearby):
        frame = pd.DataFrame(np.eye(3 * ROWS, dtype=int), columns=COLUMNS).assign(
            y=LABELS, ward=np.arange(3 * ROWS) // 2
        )
        for at, name in enumerate("abc"):
            frame[at * ROWS : (at + 1) * ROWS].to_csv(nearby.home / f"{name}.csv", index=False)
            nearby.add(name, nearby.home / f"{name}.csv", ignore=["ward"])
        self.nearby, self.roster, self.numbers = nearby, nearby.agree_on_roster(), count()

    def total(self, job=None, reading=None, **asked):
        request = SiteRequest(
            job or str(next(self.numbers)), "", {"target": "y"} | (reading or {}), masking=Masking(self.roster)
        )
        keys = {name: wire.checked(ask(self.nearby, name, request), masks.SignedKey) for name in "abc"}
        request = replace(request, masking=Masking(self.roster, keys, str(next(self.numbers))), **asked)
        return masks.unmasked_sum([ask(self.nearby, name, request) for name in "abc"])

    def training(self, share=0.25, seed=0, weight=0.0, **more):
        """Return which rows train, as a sum of inputs shows it."""
        state = replace(NETWORK.sample_state, floats=torch.full_like(NETWORK.sample_state.floats, weight))
        query, setup = HeadSums(Posterior(State.stack([state]))), replace(SETUP, holdout=Holdout(share, seed))
        words = self.total(measure=QueryRequest("head_sums", vars(query), setup), **more)
        return from_words(words, query.zero(NETWORK)).sums.sum(0).numpy() > 0.5

    def train(self, setup=SETUP, job=None, **plan):
        start = {0: NETWORK.sample_state}
        self.total(
            job, train=TrainRequest(setup, replace(PLAN, **plan), "run", 0, 0, True, start, (Assignment("", 0, 0),))
        )


@pytest.fixture
def coordinator(nearby, monkeypatch):
    monkeypatch.setattr(local_workers.LocalWorkers, "hide_among", lambda *_: None)  # or no such column would be summed
    return Coordinator(nearby)


@pytest.fixture
def items(monkeypatch):
    """The work items that sites make."""
    made, make = [], local_workers.make_work_item
    monkeypatch.setattr(local_workers, "make_work_item", lambda *a, **k: made.append(make(*a, **k)) or made[-1])
    return made


def fit(nearby, model="mlp", **more):
    small = {"hidden": 8} if model == "mlp" else {}
    return feduq.fit(model, federation=nearby.home / "fed", **JOB | small | more)


def pinned(nearby, change=lambda frame: frame):
    paths = tables(nearby, change, min_rows=5)
    nearby.agree_on_roster()
    return paths


def test_no_two_jobs_differ_by_fewer_than_min_rows_rows_of_a_class_whatever_their_shares_and_seeds(coordinator):
    sets = [coordinator.training(step / 20, seed=step) for step in range(20)]
    assert sets[0].all()
    assert len({own.tobytes() for own in sets}) > 5
    kind = np.arange(3 * ROWS) // ROWS * 2 + LABELS
    for larger, smaller in combinations(sets, 2):
        assert (larger >= smaller).all()
        assert not set(np.bincount(kind[larger != smaller]).tolist()) & {1, 2, 3, 4}


def test_the_split_follows_from_the_sites_folder_and_not_from_the_seed(nearby, coordinator):
    first = coordinator.training(0.5)
    nearby.restart("a")
    assert all((coordinator.training(0.5, seed) == first).all() for seed in (1, 2))
    for name in "abc":
        (nearby.home / name / "split.json").unlink()
    assert (coordinator.training(0.5) != first).any()


def test_a_share_between_the_steps_of_the_grid_is_refused(coordinator):
    with pytest.raises(Refused, match=r"multiple of 0\.05"):
        coordinator.training(0.26)


@pytest.mark.parametrize(
    "other",
    [{"group": "ward"}, {"window": 2}, {"target": "x0"}, {"missing": ["x3:1"]}, {"decimal": "comma"}],
    ids=lambda other: next(iter(other)),
)
def test_a_later_job_cannot_read_the_rows_otherwise(nearby, coordinator, other):
    coordinator.training(reading={"decimal": "point"})
    nearby.restart("a")
    with pytest.raises(Refused, match=f"the {next(iter(other))} of its first"):
        coordinator.training(reading=other)


def test_a_reading_that_fails_pins_nothing_and_a_site_can_add_words_for_missing(nearby, coordinator):
    with pytest.raises(Refused, match="no column"):
        coordinator.training(reading={"group": "wart"})
    first = coordinator.training()
    for name in "abc":
        nearby.restart(name, settings=replace(nearby.policies[name].settings, missing=("x3:7",)))
    assert (coordinator.training(reading={"missing": ["x3:7"]}) == first).all()


def test_a_damaged_record_of_the_split_is_named_and_left_as_it_is(nearby, coordinator):
    (path := nearby.home / "a/split.json").write_text("{")
    with pytest.raises(FeduqError, match=r"split\.json is damaged"):
        nearby.restart("a")
    assert path.read_text() == "{"


@pytest.mark.parametrize("job", ["job", "job/fold"])
def test_a_job_has_one_set_up(nearby, coordinator, job):
    coordinator.training(0.25, job="job")
    nearby.restart("a")
    with pytest.raises(Refused, match="changed its schema, its model or its held-out share"):
        coordinator.training(0.3, job=job)


def test_a_statistic_is_answered_for_a_few_models_between_two_rounds(nearby, coordinator):
    for weight in range(4):
        coordinator.training(job="job", weight=weight)
    nearby.restart("a")
    with pytest.raises(Refused, match="head_sums more often"):
        coordinator.training(job="job", weight=4)
    coordinator.training(job="job", weight=0)  # as a resumed job does
    coordinator.train(job="job")
    coordinator.training(job="job", weight=4)


def test_a_step_has_min_rows_rows_and_a_larger_batch_does_not_add_one_to_a_smaller(coordinator, items):
    setup = replace(SETUP, holdout=Holdout(0.0, 0))
    for size in (1, 10, 11, 13, 39):
        coordinator.train(setup, batch_size=size, epochs=1, steps=None)
    at_a = items[::3]
    assert [item.batch_sizes.tolist() for item in at_a] == [[5] * 8, [10] * 4, [11, 11, 11, 7], [14, 14, 12], [40]]
    assert all(sorted(item.rows) == list(range(ROWS)) for item in items)
    assert not set(at_a[1].rows[:10]) < set(at_a[2].rows[:11])


def test_the_order_of_batches_is_kept_across_jobs_and_is_the_sites_secret(nearby, coordinator, items):
    for renew in (False, True, False):
        coordinator.train(replace(SETUP, holdout=Holdout(0.0, 0)), batch_size=ROWS)
        if renew:
            (nearby.home / "a/split.json").unlink()
    first, again, renewed = (item.rows.tolist() for item in items[::3])
    assert first == again != renewed


def test_a_private_step_of_one_row_with_hardly_any_noise_is_refused(coordinator):
    setup = Setup(SCHEMA, ModelSpec("linear", rowwise=True), Holdout(0.0, 0), True)
    with pytest.raises(Refused, match="hardly any noise"):
        coordinator.train(setup, clip=100.0, noise=Noise(1 / ROWS, 0.01, 1))
    coordinator.train(setup, clip=1.0, noise=Noise(1 / ROWS, 1.0, 1))


def test_batch_norm_is_measured_on_all_training_rows(nearby, monkeypatch):
    monkeypatch.setattr("feduq.methods.posterior_draws._ROWS", 6)
    arrays(nearby, lambda rows, seed: (np.full((rows, 16, 16, 1), seed, np.uint8), np.arange(rows) % 2), min_rows=5)
    nearby.agree_on_roster()
    sums, total = [], Fitted.total
    monkeypatch.setattr(Fitted, "total", lambda *a: sums.append(total(*a)) or sums[-1])
    fit(nearby, "cnn", target=None, method="swag", norm="batch", width=2, samples=2, swag_steps=2, calibration_share=0)
    first_layer = next(iter(sums[0].values()))
    assert (first_layer[:, 0] == (70 + 71 + 72) * 8 * 8).all()  # the images are halved before it


def open_replies(nearby, frames, reading, statistic, **arguments):
    """Return site a's reply or refusal with each of the frames as its file."""
    tables(nearby, min_rows=5)
    nearby.agree_on_roster()
    replies = []
    for job, frame in enumerate(frames):
        frame.to_csv(nearby.home / "a.csv", index=False)
        request = SiteRequest(
            str(job), "a", {"target": "y"} | reading, measure=QueryRequest(statistic, arguments, None)
        )
        replies.append(wire.decode(nearby.members["a"].respond(wire.encode(request)), SiteReply))
    return replies


@pytest.mark.parametrize("statistic", ["subgroup_values", "category_names"])
def test_a_jobs_word_for_missing_does_not_test_for_a_cell(nearby, statistic):
    frames = [pd.DataFrame({"ward": [last, *np.arange(120) % 20], "y": np.arange(121) % 2}) for last in (55, 56)]
    hit, miss = open_replies(nearby, frames, {"missing": ["ward:55"]}, statistic, columns=["ward"], min_rows=5)
    assert hit == miss
    assert "more than 20 values" in hit.refusal if statistic == "subgroup_values" else hit.content == {"ward": []}


def test_positive_does_not_test_for_a_rare_label(nearby):
    frames = [
        pd.DataFrame({"x": np.arange(34) % 3, "y": [last, *["cold"] * 29, *["gout"] * 4]}) for last in ("pox", "cold")
    ]
    hit, miss = open_replies(nearby, frames, {"positive": ["gout", "pox"]}, "label_names")
    assert hit.content == miss.content == ["0", "1"]


def test_positive_does_not_test_for_a_rare_label_of_arrays(nearby):
    arrays(
        nearby,
        lambda rows, seed: (blobs(rows)[0], np.array([2 * (seed == 0)] + [1] * 4 + [0] * (rows - 5))),
        min_rows=5,
    )
    nearby.agree_on_roster()
    query = QueryRequest("public_facts", {"classes": True}, None)
    told = [ask(nearby, name, SiteRequest("job", name, {"positive": ["1", "2"]}, measure=query))[1] for name in "ab"]
    assert told == [[0, 1], [0, 1]]


def test_a_jobs_missing_and_positive_still_apply(nearby):
    pinned(nearby)
    model = fit(nearby, missing=["smoker:Daily"], subgroups=["smoker"], positive=["ill"])
    inner = unwrap(model)
    (smoker,) = (feature for feature in inner.schema.features if feature.name == "smoker")
    assert (set(smoker.categories), smoker.missing) == ({"früher", "never"}, True)
    assert inner.calibrated.calibration.subgroups[0].values == ("früher", "never")
    assert list(model.classes) == [0, 1]


def test_a_positive_label_that_no_site_has_is_refused(nearby):
    pinned(nearby)
    with pytest.raises(FeduqError, match="At least two classes"):
        fit(nearby, positive=["il"])


def test_the_recorded_share_is_the_one_that_all_sites_took(nearby):
    tables(nearby)
    roster = nearby.agree_on_roster(pin=False)
    assert fit(nearby, calibration_share=0.12).config["calibration_share"] == 0.12
    nearby.restart("b", roster=roster)
    assert fit(nearby, calibration_share=0.12).config["calibration_share"] == 0.15


@pytest.mark.parametrize(
    "more",
    [
        {"class_weight": "balanced", "max_error": 0.3, "subgroups": ["smoker", "age:50"], "members": None},
        {"target": "weight", "method": "laplace"},
        {"method": "one-round"},
        {"group": "age", "batch_size": 2},
        {"window": 4, "stride": 1, "ignore": ["seen"]},
    ],
    ids=str,
)
def test_an_honest_fit_and_its_evaluation_pass(nearby, more):
    pinned(nearby)
    model = fit(nearby, "auto", **more)
    assert feduq.evaluate(model, federation=nearby.home / "fed")["coverage"] > 0.6


def test_a_comparison_of_all_methods_passes_with_repeats(nearby):
    paths = pinned(nearby)
    small = {"hidden": 8, "samples": 2, "swag_steps": 2, "swag_rounds": 2, "test": paths[0]}
    results = feduq.compare("mlp", federation=nearby.home / "fed", repeats=2, **JOB | small)
    methods = {"global", "global-ensemble", "mc-dropout", "swag", "swag-rounds", "laplace"}
    assert {(run["method"], run["seed"]) for run in results.runs} >= {
        (name, seed) for name in methods for seed in (0, 1)
    }


def test_repeats_without_any_round_pass(nearby):
    paths = pinned(nearby)
    job = JOB | {"rounds": None, "methods": ["one-round"], "test": paths[0], "width": 8}
    assert len(feduq.compare("kernel", federation=nearby.home / "fed", repeats=6, **job).runs) == 6


def test_on_round_may_calibrate_after_every_round(nearby):
    pinned(nearby)
    statuses = []
    fit(nearby, rounds=6, on_round=lambda info: statuses.append(info.predictor().predict(patients(3)).status))
    assert [len(own) for own in statuses] == [3] * 6


def stop_at(nearby, statistic):
    def tamper(name, request, reply):
        if name == "c" and (query := wire.decode(request, SiteRequest).measure) and query.statistic == statistic:
            raise Stop
        return reply

    nearby.tamper = tamper


def test_a_job_that_is_killed_again_and_again_in_calibration_resumes(nearby):
    pinned(nearby)
    unbroken, job = fit(nearby), {"resume": nearby.home / "checkpoints"}
    stop_at(nearby, "scores")
    for _ in range(5):
        with pytest.raises(Stop):
            fit(nearby, **job)
    stop_at(nearby, None)
    assert_same_weights(fit(nearby, **job).state_dicts()[0], unbroken.state_dicts()[0], rtol=0, atol=0)


def test_a_job_cannot_go_on_with_another_split(nearby):
    pinned(nearby)
    stop_at(nearby, "scores")
    with pytest.raises(Stop):
        fit(nearby, resume=nearby.home / "checkpoints")
    (nearby.home / "a/split.json").unlink()
    with pytest.raises(FeduqError, match=r"split\.json"):
        fit(nearby, resume=nearby.home / "checkpoints")


def test_start_from_keeps_its_promise_only_while_the_split_stays(nearby):
    def doubt(start):
        return unwrap(fit(nearby, "auto", start_from=start, seed=5)).record.setup.holdout.doubt

    tables(nearby, min_rows=5)
    nearby.agree_on_roster(pin=False)
    before_pinning = fit(nearby)
    nearby.agree_on_roster()
    assert "split does not apply" in doubt(before_pinning)
    assert not doubt(model := fit(nearby))
    (nearby.home / "b/split.json").unlink()
    assert "split does not apply" in doubt(model)


def test_calibrate_at_a_site_takes_just_the_rows_that_did_not_train(nearby, items, monkeypatch):
    paths = pinned(nearby)
    model, used, outputs = fit(nearby, calibration_share=0.4), [], calibrate.all_outputs
    trained = {row for item in items if item.assignment.worker == "a" for row in item.rows.tolist()}
    monkeypatch.setattr(calibrate, "all_outputs", lambda *a: used.append(a[-1].x.sets[0].rows) or outputs(*a))
    (folder,) = (nearby.home / "a/models").iterdir()
    feduq.calibrate(feduq.load(folder), shutil.copy(paths[0], nearby.home / "renamed.csv"))
    assert set(used[0].tolist()) == set(range(120)) - trained
    plain = np.packbits([row not in trained for row in range(120)]).tobytes().hex()
    assert plain not in (folder / "model.json").read_text()
    for other, path in ((model, paths[0]), (feduq.load(folder), paths[1])):
        with pytest.raises(FeduqError, match="keeps it a secret which trained"):
            feduq.calibrate(other, path)


def test_calibrate_at_a_site_scores_each_row_by_the_member_that_it_did_not_train(nearby, items, monkeypatch):
    paths, used, outputs = pinned(nearby), [], calibrate.all_outputs
    fit(nearby, "linear", method="cross-ensemble", members=3)
    monkeypatch.setattr(calibrate, "all_outputs", lambda *a: used.append(a[-1].x.parts()[0].rows) or outputs(*a))
    feduq.calibrate(feduq.load(next(nearby.home.glob("a/models/*"))), paths[0])
    assert len(used) == 3
    for member, rows in enumerate(used):
        own = (item for item in items if (item.assignment.worker, item.assignment.member) == ("a", member))
        assert set(rows.tolist()) == set(range(120)) - {row for item in own for row in item.rows.tolist()}


@pytest.mark.parametrize("ceiling", [None, 3])
@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.usefixtures("rough_accounting")
def test_a_sites_copy_of_a_private_model_has_no_hash_of_its_rows(nearby, ceiling, pin):
    paths = arrays(nearby, lambda rows, seed: blobs(70, seed=seed), epsilon=ceiling)
    nearby.agree_on_roster(pin)
    model = fit(nearby, "linear", target=None, epsilon=3, calibration_share=0.33, schema=nearby.home / "classes.toml")
    assert model.config["calibration_share"] == (0.35 if pin else 0.33)
    copies = [next(nearby.home.glob(f"{name}/models/*")) for name in "ab"]
    first, second = (json.loads((folder / "model.json").read_text()) for folder in copies)
    assert first == second
    assert not first["worker_fingerprints"]
    with pytest.raises(FeduqError, match="secret which trained"):
        feduq.calibrate(feduq.load(copies[0]), shutil.copy(paths[0], nearby.home / "renamed.npz"))
