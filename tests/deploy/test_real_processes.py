"""nginx, Flower's SuperLink and the workers, each a process of its own on loopback."""

import http.client
import json
import os
import signal
import ssl
import tomllib
from contextlib import closing
from datetime import datetime
from functools import partial
from importlib.metadata import version
from itertools import product

import numpy as np
import psutil
import pytest
import torch
from deploy.cluster import Cluster, next_protocol, until
from deploy.pauses import pause_in_rounds
from samples import assert_same_weights, patients

import feduq
from feduq.deploy import flower_messages, masks, wire
from feduq.deploy.coordinator.service import find_nginx
from feduq.deploy.coordinator.superlink_control import reached
from feduq.deploy.coordinator.superlink_run import FlowerRun
from feduq.deploy.folders import HEADER, Access, FederationFolder
from feduq.deploy.versions import PROTOCOL
from feduq.federation.fixed_point import to_words
from feduq.statistics.second_moments import FoldSums
from feduq.worker import simulated_sums

pytestmark = pytest.mark.skipif(find_nginx() is None, reason="nginx is not installed: apt install nginx-light")

NAMES = ("north", "south", "west")
MARKER = "Zq7marker"
SAME = {"target": "outcome", "engine": "loop", "precision": "float32", "hidden": 8, "keep_momentum": True}
BROKEN = {"rounds": 7, "calibration_share": 0, "numbers": "standard"}  # of the jobs in which something is killed
LONG = [f"--{name.replace('_', '-')}={value}" for name, value in (SAME | BROKEN).items()]


def start_site(cluster, name, *more):
    table = cluster.home / f"{name}.csv"
    cluster.worker(name, table, "--test", table, "--min-rows", 1, *more)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("federation"))
    try:
        for seed, name in enumerate(NAMES):
            frame = patients(150 + 20 * seed, seed)
            frame["patient id"] = [f"{MARKER}-{row}" for row in range(len(frame))]
            frame["notes"] = f"{MARKER} was seen on the ward today"
            frame.to_csv(cluster.home / f"{name}.csv", index=False)
            cluster.join(name)
            start_site(cluster, name)  # before the coordinator, so that it has to retry
        cluster.coordinator()
        for name in NAMES:
            cluster.hear(name, "Connected")
        yield cluster
    finally:
        cluster.close()


def simulated(cluster, **settings):
    return feduq.fit("mlp", [cluster.home / f"{name}.csv" for name in NAMES], **SAME, **settings)


def audit(cluster, name):
    path = cluster.home / name / "audit.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def fit_until_round(cluster, out, rounds, *more):
    """Start a job that pauses in each of those rounds, with its requests under way, and wait for the first pause."""
    arguments = "fit", "--federation", cluster.fed, "--out", out, *LONG, *more
    cluster.start("job", *arguments, prepare=partial(pause_in_rounds, rounds))
    await_pause(cluster, rounds[0])


def await_pause(cluster, round_):
    cluster.hear("job", f"Pausing in round {round_}")
    until(lambda: psutil.Process(cluster.processes["job"].pid).status() == psutil.STATUS_STOPPED)


def assert_as_unbroken(cluster, out):
    assert cluster.wait("job") == 0, cluster.log("job")
    assert_same_weights(
        feduq.load(out).state_dicts()[0], simulated(cluster, **BROKEN).state_dicts()[0], rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("method", ["swag", "global-ensemble"])
def test_real_sites_give_the_model_of_the_simulation(cluster, method):
    settings = {"method": method, "rounds": 3, "members": 2, "swag_steps": 4, "samples": 3}
    real = feduq.fit("mlp", federation=cluster.fed, **SAME | settings).predict(patients(50, 9))
    expected = simulated(cluster, **settings).predict(patients(50, 9))
    np.testing.assert_allclose(real.probabilities, expected.probabilities, atol=1e-5)
    assert real.status.tolist() == expected.status.tolist()


def test_weights_that_no_envelope_holds_arrive_too(cluster):
    wide = SAME | BROKEN | {"hidden": (1200, 1200, 8), "rounds": 2, "local_steps": 1, "keep_momentum": False}
    real = feduq.fit("mlp", federation=cluster.fed, **wide).state_dicts()[0]
    assert sum(weights.nbytes for weights in real.values()) > 5 * 2**20
    assert_same_weights(
        real, feduq.fit("mlp", [cluster.home / f"{name}.csv" for name in NAMES], **wide).state_dicts()[0]
    )


def test_a_simulations_config_runs_across_the_sites_and_nothing_holds_the_marker(cluster, cli, tmp_path):
    patients(80, 9).to_csv("test.csv", index=False)
    train = [f"--train={cluster.home / name}.csv" for name in NAMES]
    assert (
        cli("compare --test test.csv --methods global,pooled --out tried", *train, *LONG[: len(SAME)], "--rounds=2")[0]
        == 0
    )
    status, _, said = cli(f"compare --config tried/config.toml --federation {cluster.fed} --out real")
    assert status == 0, said
    assert "pooled is skipped" in said
    tried, real = (json.loads((tmp_path / out / "results.json").read_text())["runs"][0] for out in ("tried", "real"))
    assert real["nll"] == pytest.approx(tried["nll"], abs=1e-5)
    assert (real["bytes_up"], real["absent"]) == (2 * tried["bytes_up"], {})  # a masked weight has eight bytes
    assert "secure" not in (tmp_path / "tried/config.toml").read_text()
    assert "secure = true" in (tmp_path / "real/config.toml").read_text()
    assert cli("fit --config real/config.toml --out model")[0] == 0
    assert cli(f"evaluate model --federation {cluster.fed} --out masked")[0] == 0
    assert not json.loads((tmp_path / "masked/results.json").read_text())["runs"][0]["workers"]
    status, _, said = cli(f"evaluate model --federation {cluster.fed} --no-secure --out judged")
    assert (status, "The coordinator sees of each site" in " ".join(said.split())) == (0, True)
    assert set(json.loads((tmp_path / "judged/results.json").read_text())["runs"][0]["workers"]) == set(NAMES)
    status, _, said = cli(f"fit --federation {cluster.fed} --target notes --out no")
    assert status == 2
    assert 'column "notes" is free text' in said
    seen = [
        *tmp_path.glob("real/*"),
        *tmp_path.glob("model/*"),
        *tmp_path.glob("judged/*"),
        *cluster.fed.glob("run/*.log"),
    ]
    for path in [*seen, *cluster.home.glob("*/audit.jsonl")]:
        assert MARKER.lower().encode() not in path.read_bytes().lower(), path


def test_a_run_waits_for_a_killed_site_and_ends_as_an_unbroken_one(cluster, tmp_path):
    fit_until_round(cluster, tmp_path / "model", [3])
    cluster.stop("west", signal.SIGKILL)
    cluster.send("job", signal.SIGCONT)
    cluster.hear("job", "Waiting for west")
    start_site(cluster, "west")
    assert_as_unbroken(cluster, tmp_path / "model")


def test_a_run_goes_on_without_a_stopped_site_which_then_rejoins(cluster, tmp_path):
    fit_until_round(cluster, tmp_path / "model", [1, 4], "--min-workers=2")
    cluster.stop("west")
    cluster.send("job", signal.SIGCONT)
    await_pause(cluster, 4)
    assert "west is absent" in cluster.log("job")
    start_site(cluster, "west")
    cluster.hear("west", "Connected")
    cluster.send("job", signal.SIGCONT)
    assert cluster.wait("job") == 0, cluster.log("job")
    assert "west is back" in cluster.log("job")
    assert json.loads((tmp_path / "model/model.json").read_text())["remarks"]["absent"]["west"] >= 1


def test_a_killed_coordinator_leaves_no_process_and_resumes_to_the_same_weights(cluster, tmp_path):
    fit_until_round(cluster, tmp_path / "model", [2])
    cluster.stop("job", signal.SIGKILL)
    fit_until_round(cluster, tmp_path / "model", [4], "--resume")
    children = psutil.Process(cluster.processes["coordinator"].pid).children(recursive=True)
    cluster.stop("coordinator", signal.SIGKILL)
    assert len(children) == 3
    until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    cluster.send("job", signal.SIGCONT)
    assert cluster.wait("job") == 2
    assert "--resume" in cluster.log("job")
    cluster.coordinator()
    before = len(audit(cluster, "west"))
    cluster.start("job", "fit", "--federation", cluster.fed, "--out", tmp_path / "model", *LONG, "--resume")
    assert_as_unbroken(cluster, tmp_path / "model")
    rounds = [entry["asked"]["train"]["round"] for entry in audit(cluster, "west")[before:] if entry["asked"]["train"]]
    assert min(rounds) >= 4


def test_a_masked_job_outlives_a_killed_site_and_a_killed_job_and_ends_as_an_unbroken_one(cluster, tmp_path):
    cluster.deploy("roster", cluster.fed)
    fit_until_round(cluster, tmp_path / "model", [2, 5], "--secure")
    cluster.stop("west", signal.SIGKILL)
    start_site(cluster, "west")
    cluster.send("job", signal.SIGCONT)
    await_pause(cluster, 5)
    cluster.stop("job", signal.SIGKILL)
    cluster.start("job", "fit", "--federation", cluster.fed, "--out", tmp_path / "model", *LONG, "--secure", "--resume")
    assert cluster.wait("job") == 0, cluster.log("job")
    unbroken = simulated(cluster, **BROKEN, secure=True).state_dicts()[0]
    for folder in (tmp_path / "model", max((cluster.home / "west/models").iterdir(), key=os.path.getmtime)):
        assert_same_weights(feduq.load(folder).state_dicts()[0], unbroken, rtol=0, atol=0)


def test_a_worker_that_is_started_with_the_roster_pins_its_split(cluster):
    cluster.deploy("roster", cluster.fed)
    cluster.stop("west", signal.SIGKILL)
    start_site(cluster, "west", "--roster", cluster.fed / "roster.toml")
    cluster.hear("west", "Fingerprint of the roster")
    model = feduq.fit("mlp", federation=cluster.fed, rounds=2, secure=True, calibration_share=0.22, **SAME)
    cluster.stop("west", signal.SIGKILL)
    start_site(cluster, "west")
    assert model.config["calibration_share"] == 0.25
    assert (cluster.home / "west/split.json").exists()


def test_nothing_that_a_masked_job_receives_holds_or_resembles_a_sites_part(cluster, monkeypatch):
    cluster.deploy("roster", cluster.fed)
    received, decode, parts = [], wire.decode, []
    monkeypatch.setattr(wire, "decode", lambda pieces, kind: received.append(b"".join(pieces)) or decode(pieces, kind))
    monkeypatch.setattr(simulated_sums, "to_words", lambda *a: parts.append(to_words(*a)) or parts[-1])
    feduq.fit("mlp", federation=cluster.fed, rounds=2, members=2, secure=True, min_rows=1, **SAME)
    monkeypatch.setattr(FoldSums, "pooled", False)  # or the simulation would not keep the sites apart
    simulated(
        cluster, rounds=2, members=2, secure=True, min_rows=1
    )  # which gives each site's updates, moments and histograms
    contents = (decode([reply], wire.SiteReply).content for reply in received)
    masked = [content[masks.HEADER :] for content in contents if isinstance(content, torch.Tensor)]
    assert sum(map(len, masked)) == sum(map(len, parts))
    everything = b"".join(received)
    for at in range(0, len(masked), len(NAMES)):
        sent = torch.stack(masked[at : at + len(NAMES)])
        count = sent.numel() // len(parts[0])  # a site sends the updates of all members at once
        own, parts[:] = torch.cat(torch.stack(parts[:count]).split(len(NAMES)), 1), parts[count:]
        assert sent.sum(0).equal(own.sum(0))
        assert not torch.isin(sent, own).any()
        assert not any(part.numpy().tobytes()[:64] in everything for part in own if part[:8].count_nonzero() > 2)
        for words, part in product(sent.double(), own.double()):
            if len(part) >= 30 and part.std():
                assert abs(np.corrcoef(words, part)[0, 1]) < 5.5 / len(part) ** 0.5


def test_only_an_enrolled_key_gets_in_and_only_until_it_is_revoked(cluster, cli):
    cluster.join("east", enroll=False)
    cluster.worker("east", cluster.home / "west.csv")
    cluster.hear("east", "not enrolled")
    assert "Connected" not in cluster.log("east")
    cluster.deploy("enroll", cluster.fed, cluster.home / "east/key.pub", "--name", "east")
    cluster.hear("east", "Connected")
    assert "east   online" in cli(f"deploy status {cluster.fed}")[1]
    cluster.deploy("revoke", cluster.fed, "east")
    until(lambda: cluster.log("east").count("is revoked") == 2)
    assert cluster.log("east").count("Connected") == 1
    assert "east" not in cli(f"deploy status {cluster.fed}")[1]
    assert cluster.stop("east") == 0


def test_status_has_what_each_site_runs_and_another_protocol_stops_a_job_before_it_starts(cluster, cli):
    cluster.join("later")
    worker = "deploy", "worker", cluster.home / "later", "--train", cluster.home / "west.csv"
    cluster.start("later", *worker, prepare=next_protocol)
    cluster.hear("later", "Connected")
    asked, fit = len(audit(cluster, "north")), f"fit --federation {cluster.fed} --no-secure --target outcome --out no"
    assert f"later runs feduq {version('feduq')} (protocol {PROTOCOL + 1})" in cli(fit)[2]
    assert len(audit(cluster, "north")) == asked
    assert cluster.stop("later") == 0
    code, text, _ = cli(f"deploy status {cluster.fed} --json")
    cluster.deploy("revoke", cluster.fed, "later")
    later, north = json.loads(text)["sites"][:2]
    assert (code, later["online"], later["protocol"], north["protocol"]) == (3, False, PROTOCOL + 1, PROTOCOL)
    logged = [datetime.fromisoformat(line.split()[0]) for line in cluster.log("later").splitlines()]
    assert logged[0] <= datetime.fromisoformat(later["last_contact"]) <= logged[-1]
    assert all(datetime.fromisoformat(line.split()[0]) for line in cluster.log("coordinator").splitlines())


def test_a_site_does_not_talk_to_a_coordinator_of_another_ca(cluster, tmp_path):
    cluster.deploy("init", tmp_path / "other", "--host", "127.0.0.1", "--port", cluster.port)
    cluster.deploy("key", cluster.home / "misled", "--invitation", tmp_path / "other/invitation.toml")
    cluster.worker("misled", cluster.home / "west.csv")
    cluster.hear("misled", "not from the invitation's CA")
    cluster.stop("misled")


def status_of(cluster, method, path, tls=True, port=None, headers=()):
    trust = ssl.create_default_context(cadata=tomllib.loads((cluster.fed / "invitation.toml").read_text())["ca"])
    kind, options = (http.client.HTTPSConnection, {"context": trust}) if tls else (http.client.HTTPConnection, {})
    connection = kind("127.0.0.1", port or cluster.port, timeout=30, **options)
    try:
        connection.request(method, path, b"", {"content-type": "application/protobuf", **dict(headers)})
        return connection.getresponse().status
    finally:
        connection.close()


@pytest.mark.parametrize(
    "path",
    [
        *("/", "/docs", "/health", "/refused", "/v1/control/list-nodes", "/v1/runtime/acquire-task"),
        *("/v1/fleet/register-node", "/v1/fleet/get-fab", "/v1/fleet/get-run?x=1", "//v1/control/list-nodes"),
        *("/v1/fleet/../control/list-nodes", "/v1/fleet/%2e%2e/control/list-nodes", "/v1/fleet/../../../x"),
        *("/v1/fleet/..%2fcontrol/list-nodes", "/v1/fleet/%252e%252e/control/list-nodes", "/v1/fleet/%00"),
        *("/v1/control/list-nodes/../../fleet/get-run", "/v1/fleet/get-run/../../control/list-nodes"),
    ],
)
def test_the_public_port_forbids_all_but_the_sites_calls(cluster, path):
    assert [status_of(cluster, method, path) for method in ("POST", "GET")] == [403, 403]


def test_a_sites_call_needs_tls_and_a_signature(cluster):
    assert status_of(cluster, "POST", "/v1/fleet/pull-messages", tls=False) == 403
    assert status_of(cluster, "POST", "/v1/fleet/pull-messages") == 401


@pytest.mark.parametrize(
    "path", ["/health", "/v1/control/register-node", "/v1/runtime/acquire-task", "/v1/fleet/push-object"]
)
def test_the_links_own_port_answers_nothing_without_the_password(cluster, path):
    access = Access.read(cluster.fed)
    given = [{}, {HEADER: ""}, {HEADER: access.password[:-1]}, {HEADER: access.password}]
    refused = [status_of(cluster, "POST", path, port=access.port, headers=own) == 403 for own in given]
    assert refused == [True, True, True, False]


def test_only_the_folders_owner_can_read_the_password(cluster):
    password = Access.read(cluster.fed).password
    holding = [own for own in cluster.home.rglob("*") if own.is_file() and password.encode() in own.read_bytes()]
    assert {own.name: own.stat().st_mode & 0o777 for own in holding} == {"link.json": 0o600, "nginx.conf": 0o600}
    children = psutil.Process(cluster.processes["coordinator"].pid).children()
    assert password not in str([child.cmdline() for child in children])
    assert [sum(own.status == psutil.CONN_LISTEN for own in child.net_connections()) for child in children] == [1, 1]


def test_a_site_refuses_a_foreign_app_bundle(cluster):
    with reached(FederationFolder(cluster.fed)) as control:
        link = FlowerRun(control, flower_messages.BUNDLE + b"another")
        requests = link.send({"north": [wire.encode(wire.SiteRequest("job", "north", {}))]}, link.sites(), 2**16)
        answer = wire.decode(until(lambda: link.collect(requests))["north"][0], wire.SiteReply)
        link.close()
    assert "foreign app bundle" in answer.refusal
    assert audit(cluster, "north")[-1]["left"]["refusal"] == answer.refusal


def test_a_site_that_restarts_during_a_held_poll_gets_the_next_request(cluster):
    with reached(FederationFolder(cluster.fed)) as control, closing(FlowerRun(control)) as link:
        for _ in range(2):  # the second restart follows a reply closely, and so comes early in a poll
            cluster.stop("south", signal.SIGKILL)
            start_site(cluster, "south")
            cluster.hear("south", "Connected")
            requests = link.send(
                {"south": [wire.encode(wire.SiteRequest("job", "south", {}))] * 2}, link.sites(), 2**16
            )
            replies = until(partial(link.collect, requests))["south"]
            assert [wire.decode(reply, wire.SiteReply) for reply in replies] == [wire.SiteReply()] * 2


def test_a_site_listens_on_no_port_and_the_link_only_on_loopback(cluster):
    def listening(process):
        return {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}

    site, coordinator = (psutil.Process(cluster.processes[name].pid) for name in ("north", "coordinator"))
    assert not listening(site)
    assert [listening(child) for child in coordinator.children()] == [{"127.0.0.1"}] * 2


def test_ten_sites_train_and_stopping_leaves_no_process(cluster):
    cluster.stop("west")  # it may have a roster
    start_site(cluster, "west")
    more = [f"site-{number}" for number in range(7)]
    for name in more:
        cluster.join(name)
        cluster.worker(name, cluster.home / "west.csv", "--min-rows", 1)
    settings = SAME | BROKEN | {"rounds": 2}
    (cluster.fed / "roster.toml").unlink(missing_ok=True)
    real = feduq.fit("mlp", federation=cluster.fed, **settings)
    data = {name: cluster.home / f"{name if name in NAMES else 'west'}.csv" for name in (*NAMES, *more)}
    assert_same_weights(real.state_dicts()[0], feduq.fit("mlp", data, **settings).state_dicts()[0])
    names = [*data, "coordinator"]
    children = [child for name in names for child in psutil.Process(cluster.processes[name].pid).children(True)]
    for name in data:
        cluster.send(name, signal.SIGTERM)
    assert [*map(cluster.wait, data), cluster.stop("coordinator")] == [0] * 11
    assert not any(child.is_running() for child in children)
