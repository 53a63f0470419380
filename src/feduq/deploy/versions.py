"""The protocol's number, and what a site tells the coordinator of the feduq that it runs."""

import re
from dataclasses import dataclass
from importlib.metadata import version

# Raise it once in a release in which a message or a statistic changes its form or its meaning.
# tests/deploy/test_versions.py notices a new form.
PROTOCOL = 2
VERSION_HEADER = "feduq-version"
HOW_TO_UPGRADE = "Upgrade the older one and restart it, as docs/reference/operations.md shows."
_TOLD = re.compile(r"([\w.+!-]{1,60}) (\d{1,6})", re.A)


@dataclass(frozen=True, kw_only=True)
class Release:
    """The feduq of one machine. Two machines work together if they have the same protocol."""

    version: str | None = None  # None for the releases of protocol 1, which tell nothing
    protocol: int = 1

    @staticmethod
    def installed() -> "Release":
        return Release(version=version("feduq"), protocol=PROTOCOL)

    @staticmethod
    def from_header(text: str) -> "Release":
        """Parse what a site has sent, which may be anything."""
        told = _TOLD.match(text)
        return Release(version=told[1], protocol=int(told[2])) if told else Release()

    @property
    def header(self) -> str:
        return f"{self.version} {self.protocol}"

    def __str__(self) -> str:
        return f"feduq {self.version or '0.3.0 or earlier'} (protocol {self.protocol})"
