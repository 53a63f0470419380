"""Running chunks side by side on a CPU, each on its share of the cores.

Cores that split one small kernel spend much of their time waiting for each other and for Python.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")

_MOST = 4  # more would queue for the interpreter's lock


def thread_count() -> int:
    """Return the most threads that may work side by side."""
    return min(_MOST, torch.get_num_threads())


class ThreadPool:
    """A fixed number of threads, each of which limits torch to its share of the cores."""

    def __init__(self, count: int) -> None:
        self._count, cores, prepared = count, torch.get_num_threads(), threading.Barrier(count)

        def narrow() -> None:
            torch.get_num_threads()  # a thread's first use of torch would undo the next line
            torch.set_num_threads(max(1, cores // count))
            prepared.wait()

        self._threads = ThreadPoolExecutor(count, "feduq")
        for started in [self._threads.submit(narrow) for _ in range(count)]:
            started.result()
        torch.set_num_threads(cores)  # the count is each thread's own, but the last one set is the default for new ones

    @property
    def ahead(self) -> int:
        """The most items that `map` has taken beyond the one whose result it yields."""
        return self._count + 1

    def map(self, function: Callable[[A], B], items: Iterable[A]) -> Generator[B, None, None]:
        """Yield the function's result for each item, in order. Only a few run ahead, so results do not pile up.

        An error in making an item comes in its turn too. Nothing runs on once the generator is closed.
        """
        running: deque[Future[B]] = deque()

        def oldest() -> B:
            wait([running[0]])  # in its place, so that an interrupt still waits for it below
            return running.popleft().result()

        try:
            for future in self._started(function, items):
                running.append(future)
                if len(running) > self.ahead:
                    yield oldest()
            while running:
                yield oldest()
        finally:
            wait([future for future in running if not future.cancel()])

    def _started(self, function: Callable[[A], B], items: Iterable[A]) -> Iterator[Future[B]]:
        try:
            yield from (self._threads.submit(function, item) for item in items)
        except Exception as error:
            failed: Future[B] = Future()
            failed.set_exception(error)
            yield failed
