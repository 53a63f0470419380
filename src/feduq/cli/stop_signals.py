"""Turning the signals that stop a command into an exception, so that it tidies up before it ends."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def raising(error: Callable[[int], BaseException], *more: int) -> Iterator[None]:
    """Raise `error(signal)` in the block on SIGTERM, SIGHUP and these other signals.

    A second signal is ignored, since it must not cut the tidying short.
    """
    signals = [signal.SIGTERM, *more]
    # Windows has no SIGHUP, and under nohup it stays ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)

    def stop(received: int, _: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        raise error(received)

    before = [signal.signal(number, stop) for number in signals]
    try:
        yield
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)
