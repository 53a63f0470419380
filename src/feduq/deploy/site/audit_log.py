"""What a site keeps on disk: its audit log, and the state that training needs from round to round."""

import json
import os
import shutil
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from feduq.atomic_write import write_whole
from feduq.deploy import wire
from feduq.deploy.folders import FORMAT
from feduq.deploy.wire import SiteReply, SiteRequest
from feduq.federation.protocol import TrainRequest

_ROUNDS = 3  # that are kept of a run; a coordinator that resumes goes back one
_ABANDONED = 30 * 86_400  # seconds


class Audit:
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


class Kept:
    """By job, run and round, so that a round which is asked again starts from the same state."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def begin(self, job: str, digest: str) -> bool:
        """Whether the job has known only these rows."""
        for other in self._folder.glob("*/"):
            if other != self._home(job) and time.time() - other.stat().st_mtime > _ABANDONED:
                shutil.rmtree(other, ignore_errors=True)
        if not (note := self._home(job) / "rows").exists():
            write_whole(note, digest.encode())
        return note.read_bytes() == digest.encode()

    def before(self, job: str, request: TrainRequest, device: torch.device) -> dict[str, Tensor]:
        earlier = [path for round_, path in self._rounds(job, request) if round_ < request.round + request.fetch]
        return load_file(earlier[-1], str(device)) if earlier else {}

    def write(self, job: str, request: TrainRequest, tensors: dict[str, Tensor]) -> None:
        earlier = [path for round_, path in self._rounds(job, request) if round_ < request.round]
        for round_, path in self._rounds(job, request):
            if round_ >= request.round or path in earlier[: 1 - _ROUNDS]:
                path.unlink()
        if tensors:
            own = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            write_whole(self._home(job) / f"{_run(request)}-{request.round}.safetensors", save(own))

    def drop(self, job: str) -> None:
        shutil.rmtree(self._home(job), ignore_errors=True)

    def _rounds(self, job: str, request: TrainRequest) -> list[tuple[int, Path]]:
        paths = self._home(job).glob(f"{_run(request)}-*.safetensors")
        return sorted((int(path.stem.partition("-")[2]), path) for path in paths)

    def _home(self, job: str) -> Path:
        return self._folder / _name(job)


def _run(request: TrainRequest) -> str:
    return _name(request.run, request.seed)


def _name(*parts: Any) -> str:
    """The coordinator's words never become a path."""
    return sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
