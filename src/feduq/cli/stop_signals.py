"""Turning the signals that stop a command into an exception, so that it tidies up before it ends."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 1.0


@contextmanager
def raising(error: Callable[[int], BaseException], *more: int) -> Iterator[None]:
    """Raise `error(signal)` in the block on SIGTERM, SIGHUP and these other signals.

    A second signal is ignored while that error is handled, since it must not cut the tidying short. A library may
    swallow the error, as torch does in making a tensor, so the signal is repeated until the block ends.
    """
    signals = [signal.SIGTERM, *more]
    # Windows has no SIGHUP, and under nohup it stays ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)

    raised: list[BaseException] = []
    ended = threading.Event()

    def repeat(received: int) -> None:
        while not ended.wait(_REPEAT_SECONDS):
            signal.raise_signal(received)

    def stop(received: int, _: object) -> None:
        handled = sys.exception()
        while handled and handled not in raised:
            handled = handled.__context__
        if handled or ended.is_set():
            return
        raised.append(error(received))
        if not repeating:
            repeating.append(threading.Thread(target=repeat, args=[received], daemon=True))
            repeating[0].start()
        raise raised[-1]

    repeating: list[threading.Thread] = []
    before = [signal.signal(number, stop) for number in signals]
    try:
        yield
    finally:
        ended.set()
        for thread in repeating:
            thread.join()
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)
