"""The report's tables, as text that any medium can lay out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feduq.report.repeat_statistics import Path, Spread, methods, part_names, spreads, winner
from feduq.tasks.presentation import amount
from feduq.tasks.task import Task


def method_notes(runs: Sequence[Mapping[str, Any]], rounds: int, repeats: int) -> list[str]:
    """Say what each of the user's methods changes, which methods were stopped early, and which lack repeats."""
    notes = []
    for method in dict.fromkeys(run["method"] for run in runs):
        own = [run for run in runs if run["method"] == method]
        changes = dict(own[0].get("definition", {}))
        if base := changes.pop("base", None):
            changed = ", ".join(f"{name} = {value}" for name, value in changes.items())
            notes.append(f"{method} is {base} with {changed or 'no change'}.")
        planned = changes.get("rounds", rounds)
        if early := sorted({len(run["rounds"]) for run in own if 0 < len(run.get("rounds", ())) < planned}):
            notes.append(f"{method} was stopped early, after {' or '.join(map(str, early))} of {planned} rounds.")
        if len(own) < repeats:
            notes.append(f"{method} has only {len(own)} of {repeats} repeats.")
    return notes


Runs = Sequence[dict[str, Any]]
_MOST_PARTS = 100


def percent(value: float) -> str:
    return f"{100 * value:z.2f}"


def decimal(value: float) -> str:
    return f"{value:.3f}"


def size(value: float) -> str:
    """Format a number of bytes, in the largest unit that fits."""
    power = min(4, (len(str(int(value))) - 1) // 3)
    return f"{value / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


@dataclass(frozen=True)
class Column:
    """A table's column: its headings, the path to its figure in a run, and the function that formats the figure."""

    group: str
    title: str
    path: Path
    show: Callable[[float], str] = decimal
    higher: bool | None = None  # which way is better; None where no winner is marked


@dataclass(frozen=True)
class Cell:
    """One formatted figure, with its spread and whether it is marked as the best."""

    text: str
    spread: str = ""
    best: bool = False


@dataclass(frozen=True)
class Table:
    """A finished table. Each row is the texts that name it, and one cell for each column."""

    title: str
    keys: tuple[str, ...]  # headings of the cells that name a row
    columns: list[Column]
    rows: Sequence[tuple[tuple[str, ...], list[Cell]]]
    note: str = ""


def headline(task: Task, group: str = "") -> Column:
    """Return the column of the main figure of quality."""
    title = f"{task.headline_title} {task.sign}".strip()
    return Column(group, title, (task.headline,), task.cell, task.higher_is_better)


def targets(task: Task, runs: Runs) -> dict[Path, str]:
    """Return the title of each thing that the scores are to detect, by its path in a run.

    These are each set of unfamiliar rows, and the model's own errors.
    """
    found: dict[Path, str] = {("ood", name): f"Unfamiliar: {name}" for name in runs[0]["ood"]}
    return found | {("errors",): task.right_and_wrong[1].capitalize()}


def score_names(runs: Runs) -> list[str]:
    """Return the names of the uncertainty scores that any method has."""
    return list(dict.fromkeys(score for run in runs for score in run["errors"]))


def main_table(task: Task, runs: Runs) -> Table:
    """Tabulate each method's quality, the AUROC of its scores, and its cost."""
    columns, quality = _quality_columns(task, "Test rows"), headline(task, "Under FGSM")
    columns.append(replace(quality, path=(f"fgsm_{quality.path[0]}",)))
    for path, title in targets(task, runs).items():
        for score in score_names(runs):
            if score != "mutual_information":
                columns.append(Column(f"{title}, AUROC", score, (*path, score, "auroc"), higher=True))
    columns += [
        Column("Cost", "ε", ("epsilon",), "{:.3g}".format),
        Column("Cost", "up", ("bytes_up",), size),
        Column("Cost", "down", ("bytes_down",), size),
        Column("Cost", "seconds", ("train_seconds",), "{:.1f}".format),
    ]
    return method_table("", runs, columns)


def detail_tables(task: Task, runs: Runs) -> list[Table]:
    """Tabulate every score's AUROC, AUPR and FPR95, and the figures by class, by test set and by worker."""
    tables = []
    for path, title in targets(task, runs).items():
        columns = [
            Column(score, figure.upper(), (*path, score, figure), higher=figure != "fpr95")
            for score in score_names(runs)
            for figure in ("auroc", "aupr", "fpr95")
        ]
        tables.append(method_table(f"{title}: every score", runs, columns))
    rows = Column("", "rows", ("rows",), "{:,.0f}".format)
    by_class = [Column("", name, (name.lower(),)) for name in ("recall", "precision", "AUROC")]
    covered = Column("", "coverage %", ("coverage",), percent)
    quality = [rows, *_quality_columns(task, ""), covered]
    tables += [
        _parts("By class", "class", runs, "classes", [rows, *by_class, covered]),
        _parts("By test set", "test set", runs, "tests", quality),
        _parts("By worker", "worker", runs, "workers", quality + _gain_columns(task)),
    ]
    return [table for table in tables if table.rows]


def gain_table(task: Task, runs: Runs) -> Table | None:
    """Tabulate each worker's quality when it trains alone, and what each method gains over that.

    Return None if no worker trained alone.
    """
    workers = part_names(runs, "workers", having="alone")
    if not workers:
        return None
    workers.sort(key=lambda name: name.zfill(20) if name.isdecimal() else name)
    first, (alone, gain) = headline(task), _gain_columns(task)
    columns = [Column(" ", "test rows", ("rows",), "{:,.0f}".format), replace(alone, group=first.title)]
    columns += [replace(gain, group="Gain over training alone", title=name) for name in methods(runs)]
    rows = []
    for worker in workers[:_MOST_PARTS]:
        count, own, gains = (spreads(runs, ("workers", worker, key)) for key in ("rows", "alone", "gain"))
        cells = [Cell(columns[0].show(next(iter(count.values())).mean)), _cell(alone, next(iter(own.values())))]
        rows.append(((worker,), cells + [_cell(gain, gains.get(name)) for name in methods(runs)]))
    return Table("What each worker gains", ("worker",), columns, rows, _cut(workers))


def _quality_columns(task: Task, group: str) -> list[Column]:
    losses = [Column(group, name, (name.lower(),), higher=False) for name in ("NLL", "ECE", "Brier")]
    own = [Column(group, title, (name,), higher=higher) for name, (title, _, higher) in task.own_figures.items()]
    columns = [headline(task, group), *own, Column(group, "MAE", ("mae",), amount, higher=False), *losses]
    return list({column.path: column for column in columns}.values())


def _gain_columns(task: Task) -> list[Column]:
    show = headline(task).show
    return [Column("", "alone", ("alone",), show), Column("", "gain", ("gain",), lambda v: "+" * (v > 0) + show(v))]


def _cut(parts: list[str]) -> str:
    """Return the note that says that a table shows only the first parts, or "" if it shows all."""
    return f"The first {_MOST_PARTS} of {len(parts):,}. results.json has all." if len(parts) > _MOST_PARTS else ""


def method_table(title: str, runs: Runs, columns: list[Column]) -> Table:
    """Make a table with one row for each method. Columns that no method has a figure for are left out."""
    figures = {column: found for column in columns if (found := spreads(runs, column.path))}
    best = {
        c: None if c.higher is None else winner(found, c.higher, 0.5 if "auroc" in c.path else None)
        for c, found in figures.items()
    }
    rows = [
        ((name,), [_cell(c, found.get(name), best[c] == name) for c, found in figures.items()])
        for name in methods(runs)
    ]
    return Table(title, ("method",), list(figures), rows if figures else [])


def _parts(title: str, word: str, runs: Runs, key: str, columns: list[Column]) -> Table:
    """Make a table with one row for each method and each class, worker or test set under `key`."""
    parts = part_names(runs, key)
    figures = {(p, c): spreads(runs, (key, p, *c.path)) for p in parts[:_MOST_PARTS] for c in columns}
    columns = [c for c in columns if any(figures[part, c] for part in parts[:_MOST_PARTS])]
    rows = [
        ((part, name), [_cell(c, figures[part, c].get(name)) for c in columns])
        for part in parts[:_MOST_PARTS]
        for name in methods(runs)
    ]
    return Table(title, (word, "method"), columns, rows, _cut(parts))


def _cell(column: Column, figure: Spread | None, best: bool = False) -> Cell:
    if figure is None:
        return Cell("–")
    spread = figure.std is not None and column.group != "Cost" and column.title != "rows"
    return Cell(column.show(figure.mean), f"± {column.show(figure.std or 0).lstrip('+')}" if spread else "", best)
