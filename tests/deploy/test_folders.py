import os
import stat
from pathlib import Path

import pytest

from feduq.deploy.site import request_handler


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
        ("deploy init fed --host hub.example --port 8443", "shuts every site out"),
        ("deploy init new --host https://hub --port 1", "neither a host name"),
        ("deploy init new --host hub;x --port 1", "neither a host name"),
        ("deploy init new --host hub --port 70000", "between 1 and 65535"),
        ("deploy key a --invitation fed/invitation.toml", "makes a new key"),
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
        ("compare --federation fed --fgsm 0.1 --out results", "Pass --test"),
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


def test_a_folder_that_was_open_to_others_is_closed_and_the_users_files_stay_as_they_are(made):
    Path("fed/notes.txt").touch()
    for path in (Path("fed"), *Path("fed").rglob("*")):
        path.chmod(0o777 if path.is_dir() else 0o666)
    assert "north  offline" in made("deploy status fed")[1]
    modes = {".": 0o755, "sites": 0o700, "link.key": 0o600, "invitation.toml": 0o644, "notes.txt": 0o666}
    assert {name: stat.S_IMODE(Path("fed", name).stat().st_mode) for name in modes} == modes


def test_in_a_folder_that_others_may_enter_a_site_closes_what_it_has_written_and_what_it_writes(made, monkeypatch):
    def serve(connection):
        connection._respond([b"no message"])

    monkeypatch.setattr(request_handler.Connection, "serve", serve)
    umask = os.umask(0o022)
    try:
        Path("open/models").mkdir(parents=True)
        Path("open/rows.csv").write_text("a,y\n" + "1,0\n2,1\n" * 20)
        assert made("deploy key open --invitation fed/invitation.toml")[0] == 0
        assert made("deploy worker open --train open/rows.csv")[0] == 0
    finally:
        os.umask(umask)
    modes = {".": 0o755, "rows.csv": 0o644, "key.pub": 0o644, "models": 0o700, "audit.jsonl": 0o600}
    assert {name: stat.S_IMODE(Path("open", name).stat().st_mode) for name in modes} == modes


@pytest.mark.parametrize("line", ["enroll fed b/key.pub --name south", "status fed", "init fed --host a --port 1"])
def test_only_the_folders_owner_may_use_it(made, monkeypatch, line):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert "belongs to another account" in made(f"deploy {line}")[2]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another account")
def test_a_key_that_another_account_has_put_into_the_folder_is_refused(made):
    Path("fed/sites/south.pub").write_bytes(Path("b/key.pub").read_bytes())
    os.chown("fed/sites/south.pub", 4242, -1)
    assert "south.pub belongs to another account" in made("deploy status fed")[2]


def test_a_folder_that_accounts_share_is_no_place_for_a_coordinator(cli):
    Path("common").mkdir()
    Path("common").chmod(0o1777)
    assert "needs one of its own" in cli("deploy init common --host localhost --port 1")[2]
    assert (stat.S_IMODE(Path("common").stat().st_mode), list(Path("common").iterdir())) == (0o1777, [])
