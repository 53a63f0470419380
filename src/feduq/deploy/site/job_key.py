"""A site's masking key for one job, with the record of the requests whose masks it has used.

A mask must never cover two values, or their difference would show. So a request that comes again gets the stored reply,
and is refused if that is gone. Key and record share one file, so the key cannot outlast its record.
"""

from pathlib import Path

import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from torch import Tensor

from feduq.atomic_write import sync, write_whole
from feduq.errors import Refusal

_KEY = 32  # bytes


class JobKey:
    """Keeps the key in the job's folder, followed by the digest of each answered request, and the last reply."""

    def __init__(self, folder: Path) -> None:
        self._path, self._reply = folder / "mask.key", folder / "masked-reply"
        if not self._path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)
            write_whole(self._path, X25519PrivateKey.generate().private_bytes_raw())
        content = self._path.read_bytes()
        self.key, self._answered = X25519PrivateKey.from_private_bytes(content[:_KEY]), content[_KEY:]

    def stored(self, digest: bytes) -> Tensor | None:
        """Return the reply that was sent for the request with this digest, or None if there has been none."""
        if digest not in self._answered:
            return None
        content = self._reply.read_bytes() if self._reply.exists() else b""
        if not content.startswith(digest):
            raise Refusal("It has answered this request before and no longer has that reply. It never answers anew.")
        return torch.frombuffer(bytearray(content), dtype=torch.int64, offset=len(digest))

    def store(self, digest: bytes, reply: Tensor) -> None:
        """Put the reply and its digest on the disk. Call it before the reply leaves."""
        write_whole(self._reply, digest + reply.numpy().tobytes())
        with self._path.open("ab") as file:
            file.write(digest)
            file.flush()
            sync(file.fileno())
