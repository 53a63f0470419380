"""Printing the commands' messages, warnings and table of results."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feduq.errors import FeduqError, FeduqWarning
from feduq.progress import log

if TYPE_CHECKING:
    from feduq.evaluation.results import Results
    from feduq.report.comparison import Comparison, Validation

_timed = ContextVar("timed", default=False)


def say(message: str) -> None:
    """Print a message to standard error, without the control characters that a label or a file's name may hold."""
    time = f"{datetime.now().astimezone().isoformat(timespec='seconds')} " if _timed.get() else ""
    print(time + _printable(message).replace("\n", f"\n{time}"), file=sys.stderr)


@contextmanager
def with_times() -> Iterator[None]:
    """Begin each line that the block says with the time, as a service's log needs."""
    token = _timed.set(True)
    try:
        yield
    finally:
        _timed.reset(token)


def show(text: str) -> None:
    """Print a result to standard output in the same way."""
    print(_printable(text))


class _Say(logging.Handler):
    """A logging handler that prints each message with `say`."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


class _CheckedOutput:
    """Standard output that turns a failure to write, as on a full disk, into an error for the user."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> int:
        try:
            return self._file.write(text)
        except OSError as error:
            raise self._failure(error) from None

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> Exception:
        if isinstance(error, BrokenPipeError):  # the reader has all that it wants
            return error
        # Python flushes once more when it exits, and would then print the error again and change the exit status.
        with suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._file.fileno())
        return FeduqError(f"Cannot write to standard output: {error.strerror}. What it got is incomplete.")


@contextmanager
def talking() -> Iterator[None]:
    """Print feduq's log messages, and each warning once, as plain lines while the block runs.

    A failure to write to standard output is raised as a `FeduqError`.
    """
    handler, level, seen = _Say(), log.level, set()

    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say(f"Warning: {message}")

    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(), redirect_stdout(cast(TextIO, _CheckedOutput(sys.stdout))):
            warnings.simplefilter("always", FeduqWarning)
            warnings.showwarning = show_warning
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def print_results(comparison: "Comparison", out: Path) -> None:
    """Print the main columns of the results, the findings in sentences, and the path of the report."""
    from feduq.report.tables import main_table
    from feduq.report.text_summary import verdict

    task = comparison._results.task
    results = main_table(task, comparison.runs)
    entropies = [place for place, column in enumerate(results.columns) if column.title == "entropy"]
    table = Table("method", box=box.SIMPLE_HEAD, pad_edge=False)
    shown = [0, *entropies[:1], *entropies[1:][-1:]]  # more do not fit a terminal
    for column in (results.columns[place] for place in shown):
        table.add_column(Text(_printable(column.group if column.title == "entropy" else column.title)), justify="right")
    for keys, cells in results.rows:
        table.add_row(
            Text(_printable(keys[0])), *(f"{cells[place].text} {cells[place].spread}".strip() for place in shown)
        )
    console = Console(markup=False, highlight=False, emoji=False)
    _print_findings(comparison._results)
    console.print(table)
    console.print(_printable(" ".join(verdict(task, comparison.runs, comparison.failures))))
    show(f"\nReport: {out / 'report.html'}")


def print_validation(validation: "Validation", out: Path) -> None:
    """Print the findings of a validation, and the path of its report."""
    _print_findings(validation._results)
    show(f"\nReport: {out / 'report.html'}")


def _print_findings(results: "Results") -> None:
    """Print the first screen of the report."""
    from feduq.report.findings import findings

    console = Console(markup=False, highlight=False, emoji=False)
    if results.subject and len(results.runs) > 1:
        console.print(_printable(f"\nFindings on {results.subject['method']}, with seed {results.subject['seed']}"))
    for finding in findings(results):
        console.print(_printable(f"\n{finding.topic}: {finding.text}"))


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
