"""Progress bars on standard error, and the logger for feduq's notes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("feduq")
_hidden = ContextVar("hidden", default=False)


@contextmanager
def without_bars() -> Iterator[None]:
    """Hide the progress bars that are opened inside the block."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


@contextmanager
def bar(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function that advances the bar and sets its remark. Only a terminal shows the bar."""
    console = Console(stderr=True)
    if _hidden.get() or not console.is_terminal:
        yield lambda remark: None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[remark]}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total, remark="")
        yield lambda remark: progress.update(task, advance=1, remark=remark)
