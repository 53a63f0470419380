"""The systemd unit that runs a coordinator or a worker, and lets it write only in its own folder."""

import os
import pwd
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from feduq.data.named_datasets import is_named
from feduq.deploy.folders import FederationFolder, SiteFolder
from feduq.errors import FeduqError, warn

_TEMPORARY = ("/tmp", "/var/tmp")
# systemd's restart is for faults that pass, such as a disk that is not mounted yet, so it follows every exit.
# Only the main process gets the signal to stop, since a coordinator ends its own children in order.
_TEMPLATE = """\
[Unit]
Description=feduq {role}
Wants=network-online.target
After=network-online.target time-sync.target
RequiresMountsFor={folder}
StartLimitIntervalSec=0

[Service]
User={user}
ExecStart={command}
Restart=always
RestartSec=10
KillMode=mixed
UMask=0077
ProtectSystem=strict
ProtectHome=read-only
ReadWritePaths={folder}
{own}
NoNewPrivileges=yes
ProtectClock={no_devices}
PrivateDevices={no_devices}
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
LockPersonality=yes
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM

[Install]
WantedBy=multi-user.target
"""


def coordinator_unit(folder: FederationFolder) -> str:
    """Return the unit of the folder's coordinator."""
    rights = ["CAP_NET_BIND_SERVICE"] if folder.port < 1024 else []
    own = [f"AmbientCapabilities={right}" for right in rights]
    if folder.path.stat().st_uid == 0:  # nginx then hands its work to another account
        rights += ["CAP_CHOWN", "CAP_KILL", "CAP_SETGID", "CAP_SETUID"]
    return _unit("coordinator", folder.path, [], own, rights, gpu=False)


def worker_unit(folder: SiteFolder, options: Mapping[str, Any]) -> str:
    """Return the unit of the folder's worker. `options` are those of `deploy worker` that were given, by name."""
    words, own = list[str](), list[str]()
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        for item in map(str, value if isinstance(value, list) else [value]):
            word = _absolute(name, item)
            words += [flag] if value is True else [f"{flag}={word}"] if word.startswith("-") else [flag, word]
    if any(not model.rpartition(":")[0].endswith(".py") for model in options.get("model", ())):
        own.append(f"WorkingDirectory={_text(os.getcwd())}/")  # where a module is looked for
    if options.get("backbone"):  # its features are cached in the folder, and it is read from where it is
        hub = os.environ.get("HF_HOME") or os.path.expanduser(f"~{_owner(folder.path)}/.cache/huggingface")
        places = f"XDG_CACHE_HOME={folder.path.resolve() / 'cache'}", f"HF_HOME={hub}"
        own += [f"Environment={_quoted(place)}" for place in places]
    return _unit("worker", folder.path, words, own, [], gpu=options.get("device") != "cpu")


def _absolute(option: str, value: str) -> str:
    """Return an option's value with an absolute path, if it names a file. Links stay, since they may be moved."""
    path, function = value, ""
    if option == "model" and ".py:" in value:
        path, _, function = value.rpartition(":")
    elif option == "backbone":
        if not os.path.isdir(value):
            return value
    elif option not in ("train", "test", "roster") or is_named(value):
        return value
    if not os.path.exists(path):
        raise FeduqError(f"{path} does not exist.")
    return f"{Path(path).absolute()}{function and ':'}{function}"


def _unit(role: str, folder: Path, options: Sequence[str], own: Sequence[str], rights: Sequence[str], gpu: bool) -> str:
    """Fill the template. `own` are further lines, and `rights` the capabilities that the service needs."""
    folder = folder.resolve()
    if folder.stat().st_uid == 0:
        warn(f"{folder} belongs to root, so the service runs as root. Give the folder to an account of its own.")
    # systemd takes no quote in a program's path, and leaves a doubled $ in it as it is.
    start = ["/usr/bin/env"] if set(sys.executable) & set("\"'\\$") else []
    command = [*start, sys.executable, "-m", "feduq", "deploy", role, str(folder), *options]
    if temporary := [word for word in command if any(word.startswith(f"{place}/") for place in _TEMPORARY)]:
        warn(f"The service needs {', '.join(temporary)}, which the system may delete. Move that to a lasting disk.")
    lines = [f"ReadWritePaths={' '.join(_TEMPORARY)}" if temporary else "PrivateTmp=yes", *own]
    return _TEMPLATE.format(
        role=role,
        folder=_quoted(str(folder)),
        user=_text(_owner(folder)),
        command=" ".join(_quoted(word).replace("$", "$$") for word in command),
        own="\n".join([*lines, f"CapabilityBoundingSet={' '.join(rights)}"]),
        no_devices="no" if gpu else "yes",  # each of the two closes the GPU's device files
    )


def _owner(folder: Path) -> str:
    try:
        return pwd.getpwuid(folder.stat().st_uid).pw_name
    except KeyError:
        return str(folder.stat().st_uid)


def _text(value: str) -> str:
    """Keep systemd from reading a specifier, such as %h, or another line."""
    if not value.isprintable():
        raise FeduqError(f"A unit cannot hold {value!r}, which has a character that cannot be printed.")
    return value.replace("%", "%%")


def _quoted(word: str) -> str:
    """Return the word as systemd reads it in a list of words."""
    plain = word and all(letter.isascii() and (letter.isalnum() or letter in "/._-:,=+") for letter in word)
    return word if plain else '"' + _text(word).replace("\\", "\\\\").replace('"', '\\"') + '"'
