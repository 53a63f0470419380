"""The commands that set up and run a federation of real sites."""

import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App

from feduq.cli.flags import basic, merged
from feduq.cli.printing import say, show, with_times
from feduq.cli.stop_signals import raising
from feduq.config.settings import FIELDS, Settings, parse_settings
from feduq.errors import FeduqError

app = App(name="deploy", help="Run a federation across real sites.")

Fed = Annotated[Path, basic("The coordinator's folder.", name="FED")]
Site = Annotated[Path, basic("The site's folder.", name="SITE")]
Names = list[str] | None


@app.command(sort_key=0)
def init(
    path: Fed,
    /,
    *,
    host: Annotated[str, basic("The name or address under which the sites reach this machine.")],
    port: Annotated[int, basic("The one port that they connect to.")],
    overwrite: Annotated[bool, basic("Make new certificates. Every site then needs the new invitation.")] = False,
) -> None:
    """At the coordinator: make its folder, and the invitation for the sites."""
    from feduq.deploy.folders import FederationFolder
    from feduq.deploy.keys import authority_fingerprint

    invitation = FederationFolder.create(path, host, port, overwrite).invitation
    say(f"Send {path / 'invitation.toml'} to each site.\nFingerprint of the CA: {authority_fingerprint(invitation.ca)}")


@app.command(sort_key=1)
def key(
    path: Site,
    /,
    *,
    invitation: Annotated[Path, basic("The coordinator's invitation.toml.")],
    overwrite: Annotated[bool, basic("Replace the site's key. Its audit log stays.")] = False,
) -> None:
    """At a site: make its folder and its key."""
    from feduq.deploy.folders import SiteFolder
    from feduq.deploy.keys import authority_fingerprint, fingerprint

    folder = SiteFolder.create(path, invitation, overwrite)
    say(f"Send {path / 'key.pub'}, and no other file, to the coordinator at {folder.invitation.address}.")
    say(f"Fingerprint of the CA: {authority_fingerprint(folder.invitation.ca)}")
    say(f"Fingerprint of the key: {fingerprint(folder.key.public_key())}")


@app.command(sort_key=2)
def enroll(
    path: Fed,
    public: Annotated[Path, basic("The key.pub that the site sent.", name="KEY")],
    /,
    *,
    name: Annotated[str, basic("The site's name in all runs. A simulation's is its file's stem.")],
) -> None:
    """At the coordinator: let a site in."""
    from feduq.deploy.keys import fingerprint, read_public

    with _changed(path) as folder:
        folder.enroll(site_key := read_public(public), name)
    say(f"{name} is enrolled.\nFingerprint of the key: {fingerprint(site_key)}")


@app.command(sort_key=3)
def revoke(path: Fed, name: Annotated[str, basic("The site's name.", name="NAME")], /) -> None:
    """At the coordinator: shut a site's key out, at once and for good."""
    with _changed(path) as folder:
        folder.revoke(name)
    say(f"The key of {name} is revoked.")


@app.command(sort_key=4)
def roster(
    path: Fed, /, *, overwrite: Annotated[bool, basic("Replace another roster. Every site must then take it.")] = False
) -> None:
    """At the coordinator: write the roster of the enrolled sites, for secure aggregation."""
    from feduq.atomic_write import write_whole
    from feduq.deploy.folders import FederationFolder
    from feduq.deploy.roster import FILE, Roster

    made, file = Roster.of(FederationFolder(path).enrolled()), path / FILE
    with _changed(path):
        if file.exists() and file.read_bytes() != made.text() and not overwrite:
            raise FeduqError(f"{file} has other sites or keys. Pass --overwrite, and send every site the new one.")
        write_whole(file, made.text())
    say(f"Send {file} to each of: {', '.join(made.sites)}.")
    print(f"Fingerprint of the roster: {made.fingerprint}")


@app.command(sort_key=5)
def status(path: Fed, /, *, as_json: Annotated[bool, basic("Print JSON.", name="--json")] = False) -> int:
    """At the coordinator: show each site's version, last contact and job. Exits with 3 if one is down."""
    from feduq.deploy.coordinator.status import Status
    from feduq.deploy.folders import FederationFolder

    found = Status.of(FederationFolder(path))
    show(json.dumps(found.to_json(), indent=2) if as_json else found.text())
    return 0 if found.ok else 3


@app.command(sort_key=6)
def coordinator(path: Fed, /) -> None:
    """At the coordinator: take the sites' connections, until stopped."""
    _refuse_windows("The coordinator needs Linux and nginx")
    with _until_stopped():
        from feduq.deploy.coordinator.service import serve
        from feduq.deploy.folders import FederationFolder

        serve(FederationFolder(path))


@app.command(sort_key=7)
def worker(
    path: Site,
    /,
    *,
    train: Annotated[str, basic("The site's training rows.")],
    test: Annotated[str | None, basic("Its test rows, for feduq evaluate --federation.")] = None,
    min_rows: Annotated[int, basic("It withholds statistics over fewer rows than this. Default: 5.")] = 5,
    epsilon: Annotated[float | None, basic("A ceiling on ε over all jobs. It then does only private training.")] = None,
    delta: Annotated[float | None, basic("The δ at which that ceiling holds. Default: 1e-5.")] = None,
    model: Annotated[Names, basic("file.py:factory: a model that it allows beside the built-in ones.")] = None,
    backbone: Annotated[Names, basic("A pretrained model that it allows: a folder, or a name in its cache.")] = None,
    roster: Annotated[Path | None, basic("The roster.toml. It then sends only masked sums over those sites.")] = None,
    approve: Annotated[bool, basic("Hold each new job until feduq deploy approve lets it run.")] = False,
    target: Annotated[str | None, basic("The only column that it lets a model predict.")] = None,
    ignore: Annotated[Names, basic("Columns to close, beside identifiers and free text.")] = None,
    categorical: Annotated[Names, basic("Columns to open, although they look like identifiers or free text.")] = None,
    columns: Annotated[Names, basic("The names of the columns, for a file without a header.")] = None,
    missing: Annotated[Names, basic("More values that stand for missing in its files, such as chol:0.")] = None,
    decimal: Annotated[str | None, basic("point or comma: the decimal mark in its files.")] = None,
    date_order: Annotated[str | None, basic("dmy or mdy: the order of dates in its files.")] = None,
    device: Annotated[str, basic("A torch device. Default: CUDA where there is one.")] = "auto",
) -> None:
    """At a site: answer the coordinator's requests, until stopped."""
    settings = _worker_settings(locals())
    _refuse_windows("A worker needs Linux or macOS")
    with _until_stopped():
        from feduq.deploy.folders import SiteFolder

        folder = SiteFolder(path)
        from feduq.deploy.roster import Roster
        from feduq.deploy.site.policy import Policy
        from feduq.deploy.site.request_handler import work

        pinned = Roster.read(roster) if roster else None
        work(folder, Policy(train, test, tuple(model or ()), settings, tuple(backbone or ()), pinned, approve))


@app.command(sort_key=8)
def approve(path: Site, job: Annotated[str | None, basic("The job to approve.", name="JOB")] = None, /) -> None:
    """At a site: show the jobs that wait for approval, or approve one."""
    from feduq.deploy.folders import SiteFolder
    from feduq.deploy.site.approvals import Approvals

    approvals = Approvals(SiteFolder(path).path)
    if job is not None:
        print(f"{approvals.approve(job)}It is approved.")
    elif waiting := approvals.waiting():
        show("\n".join([*waiting.values(), f"To approve one: feduq deploy approve {path} JOB"]))
    else:
        print("No job waits.")


@app.command(sort_key=9)
def service(
    path: Annotated[Path, basic("The coordinator's folder, or a site's.", name="FOLDER")],
    /,
    *options: Annotated[str, basic("For a site, after --: the options of deploy worker.", allow_leading_hyphen=True)],
) -> None:
    """Print a systemd unit that runs a coordinator or a worker."""
    _refuse_windows("A service needs Linux with systemd")
    from feduq.deploy.folders import FederationFolder, SiteFolder
    from feduq.deploy.systemd_unit import coordinator_unit, worker_unit

    if os.path.exists(path / "federation.toml"):
        if options:
            raise FeduqError(f"{path} is a coordinator's folder, and a coordinator takes no options.")
        print(coordinator_unit(FederationFolder(path)), end="")
    elif not os.path.exists(path / "site.toml"):
        raise FeduqError(f"{path} is no folder of feduq deploy init or feduq deploy key that this account can read.")
    elif not options:
        raise FeduqError(f"Give the worker's options, as in: feduq deploy service {path} -- --train FILE")
    else:
        command, given, _ = app.parse_args(["worker", "SITE", *options], exit_on_error=False, print_error=False)
        if command is not worker:
            raise FeduqError("To see the worker's options, run: feduq deploy worker --help")
        _worker_settings(given.kwargs)
        print(worker_unit(SiteFolder(path), given.kwargs), end="")


def _worker_settings(options: Mapping[str, Any]) -> Settings:
    """Check and return those of a worker's options that are settings. `model` and `backbone` mean something else."""
    own = {name: options[name] for name in options.keys() & FIELDS.keys() - {"model", "backbone"}}
    return parse_settings(merged(None, None, **own))


def _refuse_windows(need: str) -> None:
    if sys.platform == "win32":
        raise FeduqError(f"{need}. On Windows, run it in WSL 2 or in a virtual machine.")


@contextmanager
def _changed(path: Path) -> Iterator[Any]:
    """Yield the federation's folder to be changed. A running coordinator follows the change before the command ends."""
    from feduq.deploy.coordinator.superlink_control import reached
    from feduq.deploy.folders import FederationFolder

    folder = FederationFolder(path)
    try:
        yield folder
    except OSError as error:
        raise FeduqError(f"Cannot write in {path}: {error.strerror}.") from error
    with reached(folder) as control:
        if control:
            control.admit()


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Run a service until a signal stops it. That is how a service ends, so it is no failure."""
    with raising(KeyboardInterrupt, signal.SIGINT), with_times():
        try:
            yield
        except KeyboardInterrupt:
            say("Stopped.")
