"""The service that sites connect to: Flower's SuperLink on loopback, and nginx in front of it."""

import ctypes
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from feduq.atomic_write import write_whole
from feduq.deploy.coordinator.activity import last_contacts
from feduq.deploy.coordinator.nginx_config import nginx_config
from feduq.deploy.coordinator.superlink_control import Control
from feduq.deploy.folders import Access, FederationFolder
from feduq.deploy.versions import Release
from feduq.errors import FeduqError, cause
from feduq.locks import exclusive
from feduq.progress import log

_PR_SET_PDEATHSIG = 1
_SUPERLINK = (
    *(sys.executable, "-P", "-m", "feduq.deploy.coordinator.superlink_process"),
    *("--ssl-ca-certfile", "ca.pem", "--ssl-certfile", "link.pem", "--ssl-keyfile", "link.key"),
    *("--host", "127.0.0.1", "--enable-supernode-auth", "--disable-runtime-dependency-installation"),
    *("--isolation", "process"),  # and no executor is started, so the link runs no app
)


def find_nginx() -> str | None:
    """Return the path of nginx, or None if it is not installed. /usr/sbin is searched as well as the PATH."""
    return shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


def serve(folder: FederationFolder) -> None:
    """Run the SuperLink and nginx, and log which sites are online, until the process is interrupted."""
    if sys.platform != "linux" or (nginx := find_nginx()) is None:
        raise FeduqError("The coordinator needs Linux and nginx. On Debian or Ubuntu: apt install nginx-light")
    home = folder.path.absolute()
    with exclusive(home / "coordinator.lock", f"The coordinator of {folder.path} runs already."):
        _claim(folder.listen, folder.port)
        access = Access(_claim("127.0.0.1", 0), secrets.token_hex(32))
        access.write(home)
        write_whole(home / "nginx.conf", nginx_config(folder, access).encode(), 0o600)
        control = Control(folder, access)
        with control.client, _child("superlink", [*_SUPERLINK, "--port", str(access.port)], home) as check_link:
            while not _admitted(control):
                check_link()
            (home / "run/nginx.pid").unlink(missing_ok=True)
            with _child("nginx", [nginx, "-p", f"{home}/", "-c", "nginx.conf"], home) as check_nginx:
                while not (home / "run/nginx.pid").exists():
                    check_nginx()
                address = folder.invitation.address
                log.info(f"The coordinator is ready for sites at {address}. It runs {Release.installed()}.")
                _watch(control, check_link, check_nginx)


def _watch(control: Control, *checks: Callable[[], None]) -> None:
    """Log each site that comes online or goes offline, until a check finds that its child process has ended."""
    online: set[str] = set()
    while True:
        for check in checks * 5:
            check()
        try:
            now = control.online()
        except httpx.TransportError:
            continue  # the next check says why
        for name in sorted(now ^ online):
            contact = last_contacts(control.folder.path).get(name) if name in now else None
            runs = f" It runs {contact.release}." if contact else ""
            log.info(f"{name} is {'online' if name in now else 'offline'}.{runs}")
        online = now


def _admitted(control: Control) -> bool:
    """Try to register the enrolled keys, and return whether the SuperLink was up to take them."""
    try:
        control.admit()
    except httpx.TransportError:
        return False
    return True


def _claim(host: str, port: int) -> int:
    """Check that the port is free, and return it. For port 0, the system chooses a free one."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
            return int(server.getsockname()[1])
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else cause(error)
        raise FeduqError(f"Cannot listen on port {port} of {host}: {reason}. See federation.toml.") from error


@contextmanager
def _child(name: str, command: Sequence[str], home: Path) -> Iterator[Callable[[], None]]:
    """Run a child process for the length of the block. It dies with this process, even if that is killed.

    Yields a function that pauses briefly, and raises if the child has ended.
    """
    output, prctl = home / "run" / f"{name}.log", ctypes.CDLL(None).prctl
    # nginx's master must get the chance to end its worker. The link holds nothing that a kill could lose.
    ending = signal.SIGTERM if name == "nginx" else signal.SIGKILL
    with output.open("wb") as file:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=home,
            env={k: v for k, v in os.environ.items() if not k.startswith("FLWR_INTERNAL")}
            | {"FLWR_HOME": str(home / "run"), "FLWR_LOG_LEVEL": "ERROR"},
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ending),
        )

    def check() -> None:
        time.sleep(0.1)
        if child.poll() is not None:
            last = output.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
            raise FeduqError(f"{name} has ended with status {child.returncode}. See {output}. {last}".strip())

    try:
        yield check
    finally:
        with suppress(ProcessLookupError):  # the group, since a master that was killed leaves its worker behind
            os.killpg(child.pid, ending)
        child.wait()
