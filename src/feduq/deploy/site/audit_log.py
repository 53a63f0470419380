"""A site's audit log, which records every request that came and every reply that left."""

import json
from datetime import UTC, datetime
from pathlib import Path

from torch import Tensor

from feduq.atomic_write import sync
from feduq.deploy import wire
from feduq.deploy.folders import FORMAT
from feduq.deploy.wire import SiteReply, SiteRequest


class AuditLog:
    """A file with one line of JSON for each request: all that it held and all that left, with tensors by shape."""

    def __init__(self, path: Path) -> None:
        self._path, self._setup = path, None

    def record(self, request: SiteRequest | None, reply: SiteReply, pieces: wire.Pieces) -> None:
        """Append one entry and flush it to the disk. `request` is None if it could not be decoded.

        `pieces` is the encoded reply, whose size and hash are recorded. A set-up that repeats is logged "as before".
        """
        logged = wire.as_json(request, _shape)
        content = logged and (logged["train"] or logged["measure"])
        setup = content["setup"] if content else self._setup
        if content and setup and setup == self._setup:
            content["setup"] = "as before"
        if request and request.masking and request.masking.keys:  # the request for the keys has logged the roster
            logged["masking"] |= {"roster": request.masking.roster.fingerprint, "keys": sorted(request.masking.keys)}
        entry = {"format": FORMAT, "time": datetime.now(UTC).isoformat(timespec="milliseconds"), "asked": logged}
        entry |= {"left": wire.as_json(reply, _shape), "bytes": sum(map(len, pieces))}
        entry["sha256"] = wire.checksum(pieces).hex()
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json.dumps(entry, ensure_ascii=False) + "\n")
            file.flush()
            sync(file.fileno())
        self._setup = setup  # only now does the file hold it


def _shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
