"""What sites answer and withhold, and what the coordinator accepts."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from deploy.site_files import arrays, tables
from formats.own_model import at_sites, site_rows
from samples import assert_same_weights, blobs, images, leaves, patients

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.data.tables.column_names import digest
from feduq.deploy import wire
from feduq.methods.registry import METHODS

MARKER = "Zq7marker"
QUICK = {"federation": "fed", "rounds": 2, "engine": "loop", "members": 2}


def marked(frame):
    ids = [f"{MARKER}{row // 10}" for row in range(len(frame))]
    return frame.assign(**{"patient id": ids, "notes": f"seen by {MARKER}, stable, sent home"})


def fetched(nearby):
    return any('"fetch": true' in log.read_text() for log in nearby.home.glob("*/audit.jsonl"))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "pooled"])
def test_every_method_gives_the_simulations_answers(nearby, method):
    settings = {"method": method, "rounds": 2, "width": 2, "keep_momentum": True, "samples": 2, "swag_rounds": 2}
    settings |= {"swag_steps": 2, "local_steps": 2, "members": 2}
    paths, x = arrays(nearby, images), images(9, seed=7)[0]
    real, simulated = feduq.fit("cnn", federation="fed", **settings), feduq.fit("cnn", paths, **settings)
    np.testing.assert_allclose(real.sample(x), simulated.sample(x), atol=1e-4)
    assert real.predict(x).sets.tolist() == simulated.predict(x).sets.tolist()
    assert not list(nearby.home.glob("*/kept/*"))


@pytest.mark.parametrize(
    "settings",
    [{"sync_threshold": 0.1, "method": "global-ensemble"}, {"aggregator": "median"}, {"server_optimizer": "adam"}],
)
def test_other_ways_to_average_give_the_simulations_answers_and_traffic(nearby, settings):
    paths, settings = arrays(nearby), settings | {"rounds": 12, "members": 2, "keep_momentum": True, "engine": "loop"}
    real, simulated = feduq.fit("linear", federation="fed", **settings), feduq.fit("linear", paths, **settings)
    np.testing.assert_allclose(real.sample(blobs(9)[0]), simulated.sample(blobs(9)[0]), atol=1e-5)
    assert replace(real._model.record.cost, seconds=0) == replace(simulated._model.record.cost, seconds=0)
    assert fetched(nearby) == ("sync_threshold" in settings)


@pytest.mark.parametrize(
    "settings", [{"target": "outcome"}, {"target": "weight"}, {"target": "smoker", "calibration_share": 0}]
)
def test_figures_from_the_sites_sums_are_those_of_the_pooled_rows(nearby, settings):
    paths, ood = tables(nearby, sizes=(400, 300, 300)), patients(60, 8).assign(age=120)
    predictor = feduq.fit("mlp", paths, rounds=3, method="mc-dropout", numbers="standard", **settings)
    pooled, real = feduq.evaluate(predictor, paths, ood), feduq.evaluate(predictor, ood=ood, federation="fed")
    pooled["workers"] = pooled.pop("tests")
    assert real.pop("rounds") == pooled.pop("rounds")
    assert leaves(real).keys() == leaves(pooled).keys()
    got = leaves(real)
    for name, value in leaves(pooled).items():
        binned = any(figure in name for figure in ("auroc", "aupr", "fpr95"))
        assert got[name] == pytest.approx(value, abs=0.025 if binned else 1e-9), name


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({}, None),
        ({"group": "patient id"}, None),
        ({"categorical": "patient id", "min_rows": 1}, "is an identifier"),
        ({"categorical": "notes"}, "is free text"),
        ({"target": "notes"}, "is free text"),
        ({"target": "patient id"}, "is an identifier"),
        ({"target": "daily"}, "which line of its table is the header"),  # a cell, whose row would be the names
        ({"target": "stable,"}, "At a, b, c"),
        ({"target": "f", "columns": "a,b,c,d,e,f,g,h", "categorical": "g,h"}, "from no one else"),
        ({"group": "patient id", "missing": f"patient id:{MARKER}3"}, "Only the site says"),
        ({"group": "patient id", "missing": "nobody"}, "Only the site says"),
        ({"target": "nothing"}, 'no column "nothing"'),
        ({"target": "smoker", "task": "regression"}, 'column "smoker" has a cell that is not a number'),
    ],
)
def test_no_request_gets_an_identifier_or_free_text_out(nearby, settings, refusal):
    tables(nearby, marked)
    if refusal:
        with pytest.raises(FeduqError, match=refusal):
            feduq.fit("linear", **QUICK, **{"target": "outcome"} | settings)
    else:
        feduq.evaluate(feduq.fit("linear", **QUICK, target="outcome", **settings), federation="fed")
    assert nearby.sent
    for trace in (MARKER, digest(f"{MARKER}0".casefold()), digest(f"seen by {MARKER}, stable, sent home".casefold())):
        assert trace.lower().encode() not in nearby.sent.lower()


def test_an_error_names_the_column_and_the_cell_stays_in_the_sites_log(nearby, caplog):
    tables(nearby, lambda frame: frame.assign(age=[MARKER, *frame["age"][1:]]))
    with caplog.at_level("INFO", "feduq"), pytest.raises(FeduqError, match='At a, b, c: Its column "age" has a cell'):
        feduq.fit("linear", **QUICK, target="outcome")
    assert MARKER in caplog.text
    assert MARKER.encode() not in nearby.sent + (nearby.home / "a/audit.jsonl").read_bytes()


def test_a_site_closes_and_opens_columns_and_fixes_the_target(nearby):
    tables(nearby, marked, ignore="income", categorical="patient id", target="outcome")
    names = {
        feature.name
        for feature in feduq.fit("linear", **QUICK, target="outcome", categorical="patient id")._model.schema.features
    }
    assert names == {"age", "weight", "smoker", "seen", "patient id"}
    with pytest.raises(FeduqError, match='allows only "outcome"'):
        feduq.fit("linear", **QUICK, target="smoker")
    with pytest.raises(FeduqError, match="from no one else"):
        feduq.fit("linear", **QUICK, target="outcome", columns="a,b,c,d,e,f,outcome,h")


def test_what_stands_for_few_rows_is_withheld_and_reported(nearby):
    def with_rare(frame):
        frame.loc[0, ["smoker", "outcome"]] = "pipe", "unique"
        return frame.assign(marker=[123456.5] + [np.nan] * (len(frame) - 1))

    tables(nearby, with_rare, (120, 90, 4), min_rows=5)
    with pytest.warns(FeduqWarning) as caught:
        predictor = feduq.fit("linear", **QUICK, target="outcome")
    said = [str(warning.message) for warning in caught]
    for site, what in zip(
        "aabc", ("labels", "the values of marker", "categories of smoker", "everything"), strict=True
    ):
        (sentence,) = (own for own in said if own.startswith(f"{site} withheld"))
        assert what in sentence
    assert predictor.classes == ["gesünder", "ill"]
    assert "marker" not in [feature.name for feature in predictor._model.schema.features]
    for trace in (b"unique", b"pipe", digest("pipe").encode(), np.float64(123456.5).tobytes()):
        assert trace not in nearby.sent


def test_an_update_over_few_rows_is_the_unchanged_model(nearby):
    arrays(nearby, min_rows=5)
    start = feduq.fit("linear", **QUICK, calibration_share=0)
    with pytest.warns(FeduqWarning, match="withheld .*updates"):
        probed = feduq.fit("linear", **QUICK, start_from=start, batch_size=1, local_steps=4)
    assert_same_weights(probed.state_dicts()[0], start.state_dicts()[0], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_a_round_that_would_have_only_a_short_last_batch_is_filled_up(nearby):
    arrays(nearby, min_rows=5)  # 70 to 72 rows, which leave 2 to 4 after two batches
    job = QUICK | {"rounds": 3, "batch_size": 34, "local_steps": 1, "calibration_share": 0}
    assert "updates" not in str(feduq.fit("linear", **job)._model.record.remarks["withheld"])


def test_the_audit_log_accounts_for_every_byte_that_left(nearby):
    arrays(nearby)
    feduq.fit("linear", **QUICK)
    logs = [[json.loads(line) for line in path.open()] for path in sorted(nearby.home.glob("*/audit.jsonl"))]
    assert sum(entry["bytes"] for log in logs for entry in log) == len(nearby.sent)
    trained = [entry for entry in logs[0] if entry["asked"]["train"]]
    assert [entry["asked"]["train"]["round"] for entry in trained] == [0, 1]
    assert trained[0]["left"]["content"][0]["state"]["floats"] == "float32[15]"


def test_queries_that_do_not_depend_on_each_other_travel_together(nearby):
    tables(nearby, lambda frame: frame.drop(columns="seen"))
    asked = {}

    def note(name, request, reply):
        if name == "a" and (query := wire.decode(request, wire.SiteRequest).measure):
            asked.setdefault(nearby.messages, []).append(query.statistic)
        return reply

    nearby.tamper = note
    feduq.fit("linear", **QUICK | {"members": None}, target="outcome")
    assert [names for names in asked.values() if len(names) > 1] == [
        ["input_moments", "category_names", "category_counts", "label_counts"],
        ["training_rows", "threshold_rows", "row_sketch"],
        ["fold_sums", "log_loss"],
    ]
    once = [name for names in asked.values() for name in names if name not in ("input_histograms", "newton_sums")]
    assert sorted(once) == sorted(set(once))


def test_a_site_runs_only_a_model_that_it_allows(nearby):
    code = "from torch import nn\ndef make():\n    return nn.Linear(4, 3)\n"
    for folder in ("theirs", "ours"):
        (nearby.home / folder).mkdir()
        (nearby.home / folder / "net.py").write_text(code)
    arrays(nearby)
    with pytest.raises(FeduqError, match='does not allow the model "make"'):
        feduq.fit(f"{nearby.home}/theirs/net.py:make", **QUICK)
    arrays(nearby, models=(f"{nearby.home}/ours/net.py:make",))
    assert feduq.fit(f"{nearby.home}/theirs/net.py:make", **QUICK).state_dicts()[0]["weight"].shape == (3, 4)
    (nearby.home / "theirs/net.py").write_text(code.replace("4, 3", "4, 3, bias=False"))
    with pytest.raises(FeduqError, match="Is its model file the same"):
        feduq.fit(f"{nearby.home}/theirs/net.py:make", **QUICK)


def changed_request(request, **changes):
    ask = wire.decode(request, wire.SiteRequest)
    return wire.encode(
        replace(ask, train=replace(ask.train, **{k: change(ask.train) for k, change in changes.items()}))
    )


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"plan": lambda r: replace(r.plan, batch_size=0)}, "batch_size cannot be 0"),
        ({"plan": lambda r: replace(r.plan, lr="fast")}, "malformed at train.plan.lr"),
        ({"assignments": lambda r: (r.assignments[0]._replace(worker="b"),)}, "meant for another site"),
        ({"setup": lambda r: replace(r.setup, model=replace(r.setup.model, name="os:getcwd"))}, "does not allow"),
        (
            {"setup": lambda r: replace(r.setup, model=replace(r.setup.model, name="mlp", hidden=(60_000,) * 3))},
            "more than",
        ),
    ],
)
def test_a_site_checks_each_request(nearby, changes, refusal):
    arrays(nearby)
    requests = []
    nearby.tamper = lambda name, request, reply: requests.append(request) or reply
    feduq.fit("linear", **QUICK, calibration_share=0)
    request = next(request for request in requests if wire.decode(request, wire.SiteRequest).train)
    assert wire.decode(nearby.members["a"].respond(request), wire.SiteReply).refusal is None
    assert (
        refusal in wire.decode(nearby.members["a"].respond(changed_request(request, **changes)), wire.SiteReply).refusal
    )


def spoiling(asked, spoil):
    def tamper(name, request, reply):
        ask, answer = wire.decode(request, wire.SiteRequest), wire.decode(reply, wire.SiteReply)
        if name == "b" and asked == ("train" if ask.train else ask.measure and ask.measure.statistic):
            spoil(answer.content)
        return wire.encode(answer)

    return tamper


@pytest.mark.parametrize(
    ("asked", "spoil", "problem"),
    [
        ("train", lambda reply: reply[0]["state"].update(floats=torch.zeros(3)), r"shape \[3\]"),
        ("train", lambda reply: reply.append(reply[0]), "assignments that it was not given"),
        ("train", lambda reply: reply[0].update(state=None), "lacks weights"),
        ("class_sums", lambda reply: reply["gram"].fill_(np.nan), "NaN or infinity"),
        ("scores", lambda reply: reply["scores"]["filled"].neg_(), "out of range"),
        ("class_sums", lambda reply: reply.update(more=1), "malformed at more"),
        ("class_sums", lambda reply: reply["counts"].neg_(), "at counts: a count is out of range"),
        ("fold_sums", lambda reply: reply["1"]["gram"].fill_(np.nan), "NaN or infinity"),
        ("temperature", lambda reply: reply["loss"].resize_(3), r"shape \[3\]"),
    ],
)
def test_a_malformed_reply_is_rejected_by_name(nearby, asked, spoil, problem):
    arrays(nearby)
    nearby.tamper = spoiling(asked, spoil)
    job = QUICK | {"method": "cross-ensemble" if asked == "fold_sums" else "global"}
    with pytest.raises(FeduqError, match=f"At b: Its reply was rejected.*{problem}"):
        feduq.fit("linear", **job)
    with pytest.warns(FeduqWarning, match="b is absent.*rejected"):
        assert "b" in feduq.fit("linear", **job, min_workers=2)._model.record.remarks["absent"]


def test_weights_that_are_not_finite_are_left_out(nearby):
    arrays(nearby)
    nearby.tamper = spoiling("train", lambda reply: reply[0]["state"]["floats"].fill_(np.inf))
    with pytest.warns(FeduqWarning, match="b returned NaN or infinity"):
        assert feduq.fit("linear", **QUICK).state_dicts()[0]["1.weight"].isfinite().all()


def test_a_site_that_is_silent_from_the_start_is_left_out_after_the_timeout(nearby):
    paths = arrays(nearby)
    nearby.tamper = lambda name, request, reply: None if name == "c" else reply
    with pytest.warns(FeduqWarning) as caught:
        real = feduq.fit("linear", **QUICK, round_timeout=0.2)
    assert "c is absent, and the run goes on without it. It took more than 0.2 s." in [str(w.message) for w in caught]
    simulated = feduq.fit("linear", paths[:2], **QUICK | {"federation": None})
    assert_same_weights(real.state_dicts()[0], simulated.state_dicts()[0])


def after(nearby, moment, event):
    """`event` happens once, when site c has answered a request for which `moment` holds."""
    happened = []

    def tamper(name, request, reply):
        if name == "c" and not happened and moment(wire.decode(request, wire.SiteRequest)):
            happened.append(event())
        return reply

    nearby.tamper = tamper


@pytest.mark.parametrize("settings", [{"repeats": 2}, {"sync_threshold": 0.05, "rounds": 9}])
def test_a_site_that_dies_holds_up_neither_a_later_repeat_nor_a_fetch(nearby, settings):
    arrays(nearby, lambda rows, seed: blobs(rows * (1 + 2 * seed), seed=seed))  # so that one drifts before another
    after(nearby, lambda ask: ask.train, lambda: nearby.off.add("b"))
    with pytest.warns(FeduqWarning, match="b is absent"):
        runs = feduq.compare("linear", test=blobs(30), methods="global", min_workers=2, **QUICK | settings).runs
    assert all(run["absent"]["b"] for run in runs)
    assert fetched(nearby) == ("sync_threshold" in settings)


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_a_site_that_withholds_everything_does_not_count_towards_min_workers(nearby):
    tables(nearby, sizes=(120, 90, 4), min_rows=5)
    with pytest.raises(FeduqError, match="min_workers is 3, but only 2 sites take part"):
        feduq.fit("linear", **QUICK, target="outcome", min_workers=3)


def test_a_key_that_is_revoked_in_a_job_stops_it_and_its_resume(nearby):
    arrays(nearby)
    after(nearby, lambda ask: ask.train, lambda: nearby.members.pop("c"))
    for _ in range(2):
        with pytest.raises(FeduqError, match="At c: Its key is revoked"):
            feduq.fit("linear", **QUICK, resume=nearby.home / "checkpoints")


def test_a_site_that_restarts_on_other_rows_refuses_the_job(nearby):
    paths = arrays(nearby)
    np.savez(other := nearby.home / "other.npz", **{name: part[:30] for name, part in np.load(paths[1]).items()})
    after(nearby, lambda ask: ask.train, lambda: nearby.add("b", other))
    with pytest.raises(FeduqError, match="At b: Its rows have changed"):
        feduq.fit("linear", **QUICK)


def test_resuming_on_changed_rows_is_refused_by_name(nearby):
    paths = arrays(nearby)
    feduq.fit("linear", **QUICK, resume=nearby.home / "checkpoints")
    x, y = blobs(71, seed=1)
    x[40] += 1
    np.savez(paths[1], x=x, y=y)
    with pytest.raises(FeduqError, match="the rows at b have changed"):
        feduq.fit("linear", **QUICK, resume=nearby.home / "checkpoints")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_workers": 4}, "only 3 sites"),
        ({"method": "pooled"}, "all rows in one place"),
        ({"loss": lambda outputs, y: outputs[:, 0]}, "never runs code"),
        ({"workers": 3}, "hold their own"),
        ({"data": blobs(20)}, "either training data or a federation"),
    ],
)
def test_what_only_a_simulation_can_do_is_refused(nearby, settings, message):
    arrays(nearby)
    with pytest.raises(FeduqError, match=message):
        feduq.fit("linear", **QUICK, **settings)


FROZEN = """
import torch
from torch import nn
def make():
    torch.manual_seed({seed})
    body = nn.Sequential(nn.Linear(4, 6000), nn.Linear(6000, 8)).requires_grad_(False)
    return nn.Sequential(body, nn.Linear(8, 3))
"""


@pytest.mark.filterwarnings("ignore:The factory gives the same")
@pytest.mark.parametrize("method", ["swag", "local-ensemble"])
@pytest.mark.parametrize(("seed", "copies"), [(0, 0), (1, 1)])
def test_frozen_weights_reach_a_site_once_and_only_if_its_own_differ(nearby, method, seed, copies):
    (nearby.home / "ours.py").write_text(FROZEN.format(seed=0))
    (nearby.home / "theirs.py").write_text(FROZEN.format(seed=seed))
    paths, sizes = arrays(nearby, models=(f"{nearby.home}/theirs.py:make",)), []

    def note_size(name, request, reply):
        if wire.decode(request, wire.SiteRequest).model is None:
            sizes.append(sum(map(len, request)))
        return reply

    nearby.tamper = note_size
    settings = {
        "model": f"{nearby.home}/ours.py:make",
        "method": method,
        "rounds": 3,
        "engine": "loop",
        "swag_steps": 2,
    }
    real, simulated = feduq.fit(federation="fed", **settings), feduq.fit(data=paths, **settings)
    np.testing.assert_allclose(real.sample(blobs(9)[0]), simulated.sample(blobs(9)[0]), atol=1e-5)
    assert sum(size > 300_000 for size in sizes) == 3 * copies


def test_a_job_that_format_1_checkpointed_goes_on_from_its_round(nearby):
    for name in "ab":
        np.savez(nearby.home / f"{name}.npz", **site_rows(name))
        nearby.add(name, nearby.home / f"{name}.npz", min_rows=1)
    stored = Path(__file__).parents[1] / "formats/checkpoint-1-sites"
    resumed = at_sites(resume=shutil.copytree(stored, nearby.home / "c"))
    asked = [json.loads(line)["asked"]["train"] for line in (nearby.home / "a/audit.jsonl").open()]
    assert [request["round"] for request in asked if request] == [2, 3]
    # Without its run the job begins anew, under the rules of its format, and must retrace the stored rounds.
    unbroken = at_sites(resume=shutil.copytree(stored, nearby.home / "d", ignore=shutil.ignore_patterns("0-run-*")))
    assert_same_weights(resumed.state_dicts()[0], unbroken.state_dicts()[0])
