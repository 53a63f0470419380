import stat
from pathlib import Path

import pytest


@pytest.fixture
def made(cli):
    assert cli("deploy init fed --host hub.example --port 8443")[0] == 0
    for name in ("a", "b"):
        assert cli(f"deploy key {name} --invitation fed/invitation.toml")[0] == 0
    assert cli("deploy enroll fed a/key.pub --name north")[0] == 0
    return cli


def test_secrets_stay_in_files_that_only_their_owner_reads(made):
    secret = {str(path) for path in Path().rglob("*") if path.is_file() and "PRIVATE" in path.read_text()}
    assert secret == {"fed/server.key", "fed/link.key", "a/private.key", "b/private.key"}
    assert {stat.S_IMODE(Path(path).stat().st_mode) for path in secret} == {0o600}


def test_a_revoked_key_stays_out_and_its_name_is_free_again(made):
    assert "north  offline" in made("deploy status fed")[1]
    assert made("deploy revoke fed north")[0] == 0
    assert "was revoked" in made("deploy enroll fed a/key.pub --name north")[2]
    assert made("deploy enroll fed b/key.pub --name north")[0] == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("deploy init fed --host hub.example --port 8443", "exists already"),
        ("deploy init new --host https://hub --port 1", "neither a host name"),
        ("deploy init new --host hub;x --port 1", "neither a host name"),
        ("deploy init new --host hub --port 70000", "between 1 and 65535"),
        ("deploy key a --invitation fed/invitation.toml", "exists already"),
        ("deploy key fed --invitation fed/invitation.toml", "folder of their own"),
        ("deploy key new --invitation fed/federation.toml", "no valid host"),
        ("deploy enroll fed a/key.pub --name other", "already, as north"),
        ("deploy enroll fed b/key.pub --name North", "north is enrolled already"),
        ("deploy enroll fed b/key.pub --name ../x", "A site's name"),
        ("deploy enroll fed b/private.key --name b", "must never leave its site"),
        ("deploy enroll fed b/site.toml --name b", "not a key.pub"),
        ("deploy revoke fed nort", 'Did you mean "north"'),
        ("deploy status a", "not a federation's folder"),
        ("deploy worker fed --train x.csv", "not a site's folder"),
        ("deploy worker a --train x.csv", "x.csv does not exist"),
        ("fit --federation fed --out model", "is not running"),
        ("compare --federation fed --out results", "Pass --test"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(made, command, message):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"}

    before = files()
    status, _, said = made(command)
    assert (status, said.count("\n")) == (2, 1)
    assert message in said
    assert files() == before
