"""A site's own rows, read as the coordinator asks, as far as the site allows.

The coordinator's settings decide which line is the header and which column is learnt. So that they cannot turn a
row or an identifier into names that leave, the site judges both by itself.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from feduq.config.settings import READING, SHAPING, Settings, as_config, parse_settings
from feduq.data import sources
from feduq.data.relabelling import relabelled
from feduq.data.rows import Rows
from feduq.data.tables.cells import Cells
from feduq.data.tables.column_names import key
from feduq.data.tables.identifiers import HARMLESS, identifying
from feduq.data.tables.recordings import own_series
from feduq.data.tables.table import Table
from feduq.data.tables.windows import windowed
from feduq.deploy.site.job_rows import JobRows
from feduq.encoders.encoder import Encoder
from feduq.encoders.window import WindowEncoder
from feduq.errors import FeduqError, Refusal

ASKED = (*READING, *SHAPING, "group", "time", "task")  # what a coordinator says about reading


@dataclass(frozen=True)
class SiteData:
    """A site's rows, and the columns among them that are closed to the coordinator."""

    rows: Rows
    closed: dict[str, str]  # by key, the columns of which only the name leaves, with the reason
    own: Rows  # the same rows, before `positive` has joined their labels

    def check_open(self, names: Iterable[str | None]) -> None:
        """Raise a `Refusal` if any of the named columns is closed."""
        for name in names:
            if name and (reason := self.closed.get(key(name))):
                raise Refusal(
                    f'Its column "{name}" is {reason}, and nothing of it leaves the site. Pass --ignore for it. '
                    "If it is harmless, the site can open it with --categorical."
                )

    def check_text(self, name: str | None) -> None:
        """Refuse a closed column as the text. Free text is allowed, since only its features are used."""
        if name and self.closed.get(key(name)) != "free text":
            self.check_open([name])

    def check_readable(self, encoder: Encoder) -> None:
        """Raise a `Refusal` if the encoder reads a closed column, or orders the rows otherwise than the site has."""
        text = encoder.settings.get("text")
        self.check_open(encoder.columns[:-1] if text else encoder.columns)
        self.check_text(text)
        if isinstance(encoder, WindowEncoder) and encoder.pace and isinstance(table := self.rows.x, Table):
            self.check_open([time := encoder.pace.column, self.order])
            self.check_open(own.name for own in encoder.series_of(table).time_columns)
            if not table.cells.settings.time and key(time) in table.cells.columns and key(time) != self.order:
                raise Refusal(f'It has not put its rows in the order of "{time}". Name that column with --time.')

    def describe_columns(self, ignored: Iterable[str]) -> str:
        """Name the columns that a job can read, given those that it ignores."""
        if not isinstance(table := self.rows.x, Table):
            return "the whole input, which is no table"
        settings = table.cells.settings
        unread = {*self.closed, *map(key, ignored), key(settings.target or "")} - {key(settings.text or "")}
        return ", ".join(column.name for name, column in table.cells.columns.items() if name not in unread)

    @property
    def order(self) -> str | None:
        """The key of the time by which a log's rows are put in order, if they have one."""
        table = self.rows.x
        time = own_series(table.cells).time if isinstance(table, Table) and table.cells.settings.window else None
        return key(time.name) if time else None


def asked_settings(asked: Mapping[str, Any]) -> Settings:
    """Return the coordinator's settings for reading, or refuse them."""
    try:
        return parse_settings({name: value for name, value in asked.items() if name in ASKED})
    except FeduqError as error:
        raise Refusal(str(error)) from error


def read_site_data(
    source: str,
    asked: Mapping[str, Any],
    own: Settings,
    training: bool = True,
    guarded: bool = False,
    epsilon: float | None = None,
    describes: bool = False,
    began: JobRows | None = None,
) -> SiteData:
    """Read a site's data with the coordinator's settings `asked`, as far as the site's `own` settings allow.

    A `guarded` site has a ceiling or a roster. Its number of rows is public, so the coordinator may not choose which
    lines are rows: the number would then count any label. With the job's `epsilon` or the site's own, no training row
    decides how another is read. A job that only `describes` the rows needs no target, unless a roster is to pin one.
    Only the rows that the job `began` with are read.
    """
    settings = asked_settings(asked)
    if own.target and key(settings.target or own.target) != key(own.target):
        raise Refusal(f'It allows only "{own.target}" as the target.')
    if settings.columns and list(map(key, settings.columns)) != list(map(key, own.columns)):
        raise Refusal("It takes the names of its columns from no one else. The site passes the same --columns.")
    if settings.group:
        for entry in set(settings.missing) - set(own.missing):
            named = [key(entry[:at]) for at, letter in enumerate(entry) if letter == ":"]
            if not named or key(settings.group) in named:  # an error would tell whether a person is here
                raise Refusal("Only the site says what is missing in the group's column. Write missing as column:word.")
    if guarded:
        _check_rows_are_own(settings, own)
    settings = replace(_as_read(settings, own, guarded), epsilon=(own.epsilon or epsilon) if training else None)
    if describes and guarded and not settings.target:
        raise Refusal("It has a roster, and so holds every job to one target. Pass the one that the model will have.")
    read = sources.read_cohort if describes else partial(sources.read, labelled=True)
    rows = read(source, "the site's data", settings, select=began.of_cells if began else lambda cells: cells)
    rows = began.of_rows(rows) if began and not isinstance(rows.x, Table) else rows
    if settings.group is not None and rows.groups is None:
        raise Refusal(f'Its data has no "{settings.group}".')
    if own.epsilon and not own.target and isinstance(rows.x, Table):
        raise Refusal("It has a ceiling on ε, and so must fix the target itself. The site passes --target.")
    data = SiteData(rows, _closed(rows.x.cells, own) if isinstance(rows.x, Table) else {}, rows)
    data.check_open([settings.target, *settings.target_columns, settings.time if settings.window else None])
    data.check_text(settings.text)
    series = settings.group if guarded and settings.window else None
    if series and isinstance(rows.x, Table) and key(series) not in data.closed:
        raise Refusal(
            f'Its number of windows would count the values of "{series}". If that column names the series, the site '
            "closes it with --ignore."
        )
    rows = relabelled({"": windowed(rows, settings, split=training)}, replace(settings, positive=()))[0][""]
    return replace(data, rows=relabelled({"": rows}, settings)[0][""], own=rows)


def own_reading(config: Mapping[str, Any], own: Settings, guarded: bool) -> dict[str, Any]:
    """Return the entries of a model's config that must change for it to read files as the site's worker does."""
    asked = asked_settings(config)
    before, read = as_config(asked), as_config(_as_read(asked, own, guarded))
    return {name: read.get(name) for name in READING if read.get(name) != before.get(name)}


def _as_read(asked: Settings, own: Settings, guarded: bool) -> Settings:
    """Return the coordinator's settings joined with the site's. A `guarded` site alone says how its target is read."""
    single = {name: getattr(own, name) or getattr(asked, name) for name in ("target", "decimal", "date_order")}
    settings = replace(asked, **single, columns=own.columns, missing=tuple(dict.fromkeys(asked.missing + own.missing)))
    if not guarded:
        return settings
    target = key(settings.target or "")
    categorical = [name for name in asked.categorical if key(name) != target]
    categorical += [name for name in own.categorical if key(name) == target]
    return replace(settings, task=None, categorical=tuple(categorical))


def _check_rows_are_own(settings: Settings, own: Settings) -> None:
    """Refuse the coordinator's settings that would choose which lines are rows."""
    target = key(own.target or settings.target or "")
    if not set(settings.ood_classes) <= set(own.ood_classes):
        raise Refusal("Its number of rows must not count a class, so it takes no ood_classes.")
    for entry in set(settings.missing) - set(own.missing):
        named = [key(entry[:at]) for at, letter in enumerate(entry) if letter == ":"]
        if not named or target in named:
            raise Refusal(
                "Its number of rows must not count a label, so only the site says what is missing in the target. "
                "Write missing as column:word, or let the site pass the same --missing."
            )


def _closed(cells: Cells, own: Settings) -> dict[str, str]:
    """Return the reason for each closed column, by key. Identifiers, free text and ignored columns are closed."""
    if not (cells.plain_header or own.target or own.columns):
        raise Refusal(
            "It cannot be sure which line of its table is the header. The site starts its worker with --target, "
            "or with --columns if there is none."
        )
    if unknown := [name for name in own.ignore if key(name) not in cells.columns]:
        raise Refusal(
            f'{cells.origin} has no column "{unknown[0]}" to ignore.', "Its own --ignore names a column that it lacks."
        )
    # Judged without the coordinator's words for missing, which could hide what a column holds.
    plain = Cells(cells.origin, ((c.name, c.raw) for c in cells.columns.values()), cells.row_numbers, own)
    opened = {key(name) for name in (*own.categorical, own.target or "")}
    reasons = {name: identifying(column) for name, column in plain.columns.items() if name not in opened}
    closed = {name: reason for name, reason in reasons.items() if reason and reason not in HARMLESS}
    return closed | {key(name): "closed by the site" for name in own.ignore}
