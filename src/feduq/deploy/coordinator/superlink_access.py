"""Where the running SuperLink listens, and the password that every call to it needs.

Flower's control and runtime APIs have no authentication, and every account on the machine can reach a loopback port.
So the coordinator makes a password at each start, and keeps it in a file that only the folder's owner can read.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from feduq.atomic_write import write_whole
from feduq.deploy.folders import give_to_owner

HEADER = "feduq-password"
_FILE = "run/link.json"  # in the federation's folder


@dataclass(frozen=True)
class Access:
    """The SuperLink's port on the loopback address, and its password."""

    port: int
    password: str = field(default="", repr=False)

    @staticmethod
    def read(home: Path) -> "Access":
        """Read what the last coordinator of the folder `home` has written."""
        return Access(**json.loads((home / _FILE).read_bytes()))

    def write(self, home: Path) -> None:
        """Store it for the owner of the folder `home`, also where root runs the coordinator."""
        (file := home / _FILE).parent.mkdir(0o700, exist_ok=True)
        write_whole(file, json.dumps(asdict(self)).encode(), 0o600)
        give_to_owner(home, file, file.parent)
