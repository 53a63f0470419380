"""Creating and reading the coordinator's folder and a site's folder. Both carry the same format number."""

import json
import os
import re
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from feduq.atomic_write import staged, write_whole
from feduq.config.config_file import read_toml
from feduq.deploy import keys
from feduq.errors import FeduqError, nearest

FORMAT = 1
HEADER = "feduq-password"  # carries the password of `Access`
_ACCESS = "run/link.json"
_HOST = re.compile(r"(?=.{1,253}$)([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)*[a-z]([a-z0-9-]{0,61}[a-z0-9])?", re.I | re.A)
_NAME = re.compile(r"\w([\w .-]{0,58}\w)?")
# What belongs to a coordinator's folder, which may also hold the user's files. Others may change none of it.
_PUBLIC = ("federation.toml", "invitation.toml", "roster.toml", "ca.pem", "server.pem", "link.pem")
_PRIVATE = ("server.key", "link.key", "nginx.conf", "coordinator.lock", "job.lock", "sites", "revoked", "run")
# What a site writes into its folder. Others may read none of it, even where they may enter the folder.
_SITE_PRIVATE = ("private.key", "audit.jsonl", "spent.json", "split.json", "node", "kept", "models", "jobs")


@dataclass(frozen=True)
class Invitation:
    """The coordinator's address and CA certificate, which are all that a site needs to connect. Neither is secret."""

    host: str
    port: int
    ca: str

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @staticmethod
    def read(path: Path) -> "Invitation":
        values = read_values(path, host=str, port=int, ca=str)
        _check_address(values["host"], values["port"])
        try:
            keys.authority_fingerprint(values["ca"])
        except ValueError as error:
            raise FeduqError(f"{path}: ca is not a whole certificate. Ask for the file again.") from error
        return Invitation(values["host"], values["port"], values["ca"])

    def text(self) -> bytes:
        """Return the content of invitation.toml."""
        return tomli_w.dumps({"format": FORMAT, **vars(self)}, multiline_strings=True).encode()


class FederationFolder:
    """The coordinator's folder, which holds its certificates, its address and the public keys of the sites."""

    def __init__(self, path: Path) -> None:
        _keep_others_out(path)
        if not (path / "federation.toml").is_file():
            raise FeduqError(f"{path} is not a federation's folder. Make one with feduq deploy init.")
        values = read_values(path / "federation.toml", listen=str, port=int)
        if keys.as_number(values["listen"]) is None:
            raise FeduqError(f"{path / 'federation.toml'}: listen must be an IP address of this machine.")
        self.path, self.listen, self.port = path, values["listen"], values["port"]
        self.invitation = Invitation.read(path / "invitation.toml")

    @staticmethod
    def create(path: Path, host: str, port: int, overwrite: bool) -> "FederationFolder":
        """Make the folder, with new certificates.

        If `host` is a loopback address, the coordinator listens on that alone, and otherwise on all addresses.
        """
        _check_address(host, port)
        number = keys.as_number(host)
        if number and number.is_unspecified:
            raise FeduqError(f"--host is the name or address under which the sites reach this machine, not {host}.")
        everywhere = "::" if ":" in host else "0.0.0.0"
        listen = host if number and number.is_loopback else "127.0.0.1" if host.lower() == "localhost" else everywhere
        files = keys.certificates(host)
        files["invitation.toml"] = Invitation(host, port, files["ca.pem"].decode()).text()
        files["federation.toml"] = tomli_w.dumps({"format": FORMAT, "listen": listen, "port": port}).encode()
        _check_owner(path)
        cost = "makes new certificates, and shuts every site out until it has the new invitation"
        _create(path, files, overwrite, "site.toml", cost)
        return FederationFolder(path)

    def enrolled(self) -> dict[str, EllipticCurvePublicKey]:
        """Read the public key of each enrolled site, in name order."""
        return enrolled_keys(self.path)

    def enroll(self, key: EllipticCurvePublicKey, name: str) -> None:
        """Store a site's key under its name. A key or name that is in use is refused, and so is a revoked key."""
        if not _NAME.fullmatch(name):
            raise FeduqError("A site's name has up to 60 letters and digits, with dots, hyphens or spaces between.")
        for other, known in self.enrolled().items():
            if known == key:
                raise FeduqError(f"This key is enrolled already, as {other}.")
            if other.casefold() == name.casefold():
                raise FeduqError(f"{other} is enrolled already. Revoke it first, or choose another name.")
        if self._revoked(key).exists():
            raise FeduqError("This key was revoked. The site makes a new one with feduq deploy key --overwrite.")
        self._store(self.path / "sites" / f"{name}.pub", key)

    def revoke(self, name: str) -> None:
        """Remove a site, and remember its key so that it cannot be enrolled again."""
        enrolled = self.enrolled()
        if name not in enrolled:
            raise FeduqError(f'No site "{name}" is enrolled. {nearest(name, enrolled) if enrolled else ""}'.strip())
        self._store(self._revoked(enrolled[name]), enrolled[name])
        (self.path / "sites" / f"{name}.pub").unlink()

    def _store(self, file: Path, key: EllipticCurvePublicKey) -> None:
        file.parent.mkdir(0o700, exist_ok=True)
        write_whole(file, keys.public_text(key), 0o644)
        give_to_owner(self.path, file.parent)

    def _revoked(self, key: EllipticCurvePublicKey) -> Path:
        return self.path / "revoked" / f"{keys.fingerprint(key)}.pub"


@dataclass(frozen=True)
class Access:
    """The SuperLink's port on the loopback address, and the password that every call to it needs.

    Flower's control and runtime APIs have no authentication, and every account on the machine can reach a loopback
    port. So the coordinator makes a password at each start, and keeps it in a file that only the folder's owner reads.
    """

    port: int
    password: str = field(default="", repr=False)

    @staticmethod
    def read(home: Path) -> "Access":
        """Read what the last coordinator of the folder `home` has written."""
        return Access(**json.loads((home / _ACCESS).read_bytes()))

    def write(self, home: Path) -> None:
        """Store it for the owner of the folder `home`, also where root runs the coordinator."""
        (file := home / _ACCESS).parent.mkdir(0o700, exist_ok=True)
        write_whole(file, json.dumps(asdict(self)).encode(), 0o600)
        give_to_owner(home, file, file.parent)


class SiteFolder:
    """A site's folder, which holds its private key and its copy of the invitation."""

    def __init__(self, path: Path) -> None:
        if not (path / "site.toml").is_file():
            raise FeduqError(f"{path} is not a site's folder. Make one with feduq deploy key.")
        self.path, self.invitation = path, Invitation.read(path / "site.toml")
        self.key = keys.read_private(path / "private.key")
        _close({path / name: 0o077 for name in _SITE_PRIVATE})

    @staticmethod
    def create(path: Path, invitation: Path, overwrite: bool) -> "SiteFolder":
        """Make the folder from the coordinator's invitation file, with a new pair of keys."""
        files = {"site.toml": Invitation.read(invitation).text(), **keys.site_keys()}
        cost = "makes a new key, which must be enrolled. The audit log, the models and the account of ε stay"
        _create(path, files, overwrite, "federation.toml", cost)
        return SiteFolder(path)


def enrolled_keys(federation: Path) -> dict[str, EllipticCurvePublicKey]:
    """Read the public key of each site that is enrolled in a coordinator's folder, in name order."""
    return dict(sorted((file.stem, keys.read_public(file)) for file in (federation / "sites").glob("*.pub")))


def _create(path: Path, files: Mapping[str, bytes], overwrite: bool, foreign: str, cost: str) -> None:
    """Write the files into a folder, unless it holds the file `foreign`, which marks the other kind of folder.

    The folder may hold unrelated files, such as the invitation or the data. `cost` says what `overwrite` does.
    """
    if (path / foreign).exists():
        raise FeduqError(f"{path} holds {foreign}. A coordinator and a site each need a folder of their own.")
    if not overwrite and any((path / name).exists() for name in files):
        raise FeduqError(f"{path} exists already. --overwrite {cost}.")
    with staged(path, True) as stage:
        stage.chmod(0o700)
        for name, content in files.items():
            (stage / name).touch(0o600 if name.endswith(".key") else 0o644)
            (stage / name).write_bytes(content)


def give_to_owner(folder: Path, *paths: Path) -> None:
    """Give what root has made in a coordinator's folder to the folder's owner, who could not read it otherwise."""
    for path in paths if os.name == "posix" and os.geteuid() == 0 else ():
        os.chown(path, folder.stat().st_uid, -1, follow_symlinks=False)


def _check_owner(path: Path) -> None:
    """Refuse, as a coordinator's folder, one of another account, and one that is meant for all, such as /tmp."""
    if os.name != "posix" or not os.path.isdir(path):
        return
    if os.geteuid() not in (0, path.stat().st_uid):
        raise FeduqError(f"{path} belongs to another account. Only its owner may run a federation from it.")
    if path.stat().st_mode & stat.S_ISVTX:
        raise FeduqError(f"{path} is a folder that accounts share. The coordinator needs one of its own.")


def _keep_others_out(path: Path) -> None:
    """Take from other accounts the right to change a coordinator's folder, and refuse what one has put there."""
    try:
        _check_owner(path)
        if os.name != "posix" or not (path / "federation.toml").is_file():
            return
        closed = {path: 0o022} | {path / name: 0o022 for name in _PUBLIC} | {path / name: 0o077 for name in _PRIVATE}
        _close(closed, lambda own: _check_maker(own, path))
        for own in (*closed, *path.glob("sites/*"), *path.glob("run/link.*")):
            _check_maker(own, path)
    except OSError as error:
        raise FeduqError(f"Cannot close {error.filename or path} to other accounts: {error.strerror}.") from error


def _close(closed: Mapping[Path, int], check: Callable[[Path], None] = lambda own: None) -> None:
    """Take these rights from each path that has them, and that this account may change. `check` sees it first."""
    for own, rights in closed.items() if os.name == "posix" else ():
        if own.exists() and (mode := own.stat().st_mode) & rights and os.geteuid() in (0, own.stat().st_uid):
            check(own)
            try:
                own.chmod(stat.S_IMODE(mode) & ~rights)
            except OSError as error:
                raise FeduqError(f"Cannot close {own} to other accounts: {error.strerror}.") from error


def _check_maker(own: Path, folder: Path) -> None:
    with suppress(FileNotFoundError):
        if own.lstat().st_uid not in (0, folder.stat().st_uid):
            raise FeduqError(
                f"{own} belongs to another account than {folder} does, and that account may have put it there. "
                "Remove it, or if you know it, make it yours with chown."
            )


def _check_address(host: str, port: int) -> None:
    if "%" in host or not (keys.as_number(host) or _HOST.fullmatch(host)):
        raise FeduqError(f'"{host}" is neither a host name nor an IP address. Give it without https:// or a port.')
    if not 0 < port < 2**16:
        raise FeduqError(f"The port must lie between 1 and 65535, and {port} does not.")


def read_values(path: Path, **kinds: type) -> dict[str, Any]:
    """Read a TOML file, and check its format number and that each named key has the given type."""
    values = read_toml(path)
    if values.get("format", FORMAT) != FORMAT:
        raise FeduqError(f"{path} has format {values['format']}, and this feduq reads {FORMAT}. Upgrade feduq.")
    for name, kind in kinds.items():
        if not isinstance(values.get(name), kind):
            raise FeduqError(f"{path} has no valid {name}, so it is damaged or another kind of file.")
    return values
