"""The state that a site keeps on disk between rounds, such as momentum and weights that it did not upload."""

import json
import secrets
import shutil
import time
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from feduq.atomic_write import write_whole
from feduq.federation.protocol import TrainRequest

_ROUNDS = 3  # that are kept of a run; a coordinator that resumes goes back one
_ABANDONED = 30 * 86_400  # seconds


class KeptState:
    """Stores tensors by job, run and round, so that a round which is requested again starts from the same state."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def is_unchanged(self, job: str, name: str, value: str) -> bool:
        """Record a fact about a job, such as the checksum of its rows, if it is new. Return whether it still holds.

        It also deletes the state of other jobs that have been left untouched for 30 days.
        """
        for other in self._folder.glob("*/"):
            if other != self.home(job) and time.time() - other.stat().st_mtime > _ABANDONED:
                shutil.rmtree(other, ignore_errors=True)
        if not (note := self.home(job) / name).exists():
            write_whole(note, value.encode())
        return note.read_bytes() == value.encode()

    def has_begun(self, job: str) -> bool:
        """Return whether the site has read its training rows for that job."""
        return (self.home(job) / "rows").exists()

    def before(self, job: str, request: TrainRequest, device: torch.device) -> dict[str, Tensor]:
        """Load the latest state from before the request's round. For a fetch, that round's own state counts too."""
        return load_file(path, str(device)) if (path := self._latest(job, request)) else {}

    def digest_before(self, job: str, request: TrainRequest) -> bytes:
        """Return the digest of the requests that led to the state that `before` gives, or nothing without a state."""
        if (path := self._latest(job, request)) is None:
            return b""
        with safe_open(path, "pt") as file:
            # State that an unmasked request has left is this site's alone, so no mask may cancel after it.
            return bytes.fromhex((file.metadata() or {}).get("digest") or secrets.token_hex())

    def write(self, job: str, request: TrainRequest, tensors: dict[str, Tensor], digest: bytes) -> None:
        """Store the state after the request's round. Later rounds, and all but the last few, are deleted.

        `digest` is that of a masked request, and otherwise empty.
        """
        stored = self._rounds(job, request)
        earlier = [path for round_, path in stored if round_ < request.round]
        for _, path in stored:
            if path not in earlier[1 - _ROUNDS :]:
                path.unlink()
        if tensors or digest:
            own = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            content = save(own, {"digest": digest.hex()})
            write_whole(self.home(job) / f"{_run(request)}-{request.round}.safetensors", content)

    def drop(self, job: str) -> None:
        """Delete all that is kept for a job."""
        shutil.rmtree(self.home(job), ignore_errors=True)

    def _latest(self, job: str, request: TrainRequest) -> Path | None:
        earlier = [path for round_, path in self._rounds(job, request) if round_ < request.round + request.fetch]
        return earlier[-1] if earlier else None

    def _rounds(self, job: str, request: TrainRequest) -> list[tuple[int, Path]]:
        paths = self.home(job).glob(f"{_run(request)}-*.safetensors")
        return sorted((int(path.stem.partition("-")[2]), path) for path in paths)

    def home(self, job: str) -> Path:
        """Return the folder of all that is kept for a job."""
        return self._folder / _name(job)


def _run(request: TrainRequest) -> str:
    return _name(request.run, request.seed)


def _name(*parts: Any) -> str:
    """Hash the parts into a file name, so that the coordinator's words never become a path."""
    return sha256(json.dumps(parts).encode()).hexdigest()[:24]
