"""The roster: the names and identity keys of the sites over which every masked sum is taken."""

import json
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from feduq.deploy import keys
from feduq.deploy.folders import FORMAT, enrolled_keys, read_values
from feduq.errors import FeduqError
from feduq.federation.summed_workers import LEAST_WORKERS

FILE = "roster.toml"


@dataclass(frozen=True)
class Roster:
    """Each site's public key by its name, as the line of its key.pub."""

    sites: dict[str, str]

    def __post_init__(self) -> None:
        """Raise ValueError unless there are enough sites, each with a key of its own."""
        if len(self.sites) < LEAST_WORKERS:
            raise ValueError(f"a roster needs at least {LEAST_WORKERS} sites, and there are {len(self.sites)}")
        if len({keys.public_text(self.key(name)) for name in self.sites}) < len(self.sites):
            raise ValueError("two sites have the same key")

    @staticmethod
    def of(sites: dict[str, EllipticCurvePublicKey]) -> "Roster":
        """Make the roster of the sites with these keys."""
        try:
            return Roster({name: keys.public_text(key).decode().strip() for name, key in sorted(sites.items())})
        except ValueError as error:
            raise FeduqError(f"Cannot make a roster: {error}. Enrol each with feduq deploy enroll.") from error

    @staticmethod
    def read(path: Path) -> "Roster":
        """Read a roster's file."""
        sites = read_values(path, sites=dict)["sites"]
        try:
            return Roster({name: str(key) for name, key in sorted(sites.items())})
        except ValueError as error:
            raise FeduqError(f"{path} is no valid roster: {error}.") from error

    @staticmethod
    def keys_of_federation(folder: Path) -> dict[str, EllipticCurvePublicKey]:
        """Return the key of each site in a coordinator's roster, or without one of each site that is enrolled."""
        if not (folder / FILE).exists():
            return enrolled_keys(folder)
        roster = Roster.read(folder / FILE)
        return {name: roster.key(name) for name in roster.sites}

    def text(self) -> bytes:
        """Return the content of the roster's file."""
        return tomli_w.dumps({"format": FORMAT, "sites": self.sites}).encode()

    def key(self, name: str) -> EllipticCurvePublicKey:
        """Return a site's identity key."""
        try:
            key = load_ssh_public_key(self.sites[name].encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, EllipticCurvePublicKey):
            raise ValueError(f"the key of {name:.60} is not the line of a key.pub")
        return key

    def name_of(self, key: EllipticCurvePublicKey) -> str | None:
        """Return the name of the site with that key, or None if the roster lacks it."""
        return next((name for name in self.sites if self.key(name) == key), None)

    @property
    def content(self) -> bytes:
        """The names and keys in one fixed order, for signatures and the fingerprint."""
        return json.dumps(self.sites, sort_keys=True).encode()

    @property
    def fingerprint(self) -> str:
        """A hash of the whole roster that is short enough to compare over the telephone."""
        return keys.short_hash(self.content)
