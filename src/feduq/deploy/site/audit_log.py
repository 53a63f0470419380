"""A site's audit log, which records every request that came and every reply that left."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

from torch import Tensor

from feduq.deploy import wire
from feduq.deploy.folders import FORMAT
from feduq.deploy.wire import SiteReply, SiteRequest


class AuditLog:
    """One line of JSON for each request: all that was asked and all that left, with tensors by shape."""

    def __init__(self, path: Path) -> None:
        self._path, self._setup = path, None

    def record(self, ask: SiteRequest | None, answer: SiteReply, pieces: Sequence[bytes]) -> None:
        asked = wire.as_json(ask, _shape)
        if request := asked and (asked["train"] or asked["measure"]):
            if request["setup"] and request["setup"] == self._setup:
                request["setup"] = "as before"
            else:
                self._setup = request["setup"]
        entry = {"format": FORMAT, "time": datetime.now(UTC).isoformat(timespec="milliseconds"), "asked": asked}
        entry |= {"left": wire.as_json(answer, _shape), "bytes": sum(map(len, pieces))}
        entry["sha256"] = sha256(b"".join(pieces)).hexdigest()
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json.dumps(entry, ensure_ascii=False) + "\n")
            file.flush()
            os.fsync(file.fileno())


def _shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
