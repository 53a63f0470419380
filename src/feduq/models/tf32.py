"""Turning off TF32, with which a GPU rounds the inputs of a float32 convolution to three decimal digits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.backends import cuda, cudnn


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute in full float32 for the block, and give the caller's settings back afterwards."""
    backends: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as undo:
        # torch has an older switch too, and raises an error in a module that reads it while the two disagree.
        if all(backend.fp32_precision == "tf32" for backend in backends[1:]):
            undo.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
        for backend in backends:
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield
