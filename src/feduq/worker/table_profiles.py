"""Statistics of a worker's table. What may identify a person is recognised here, and only counted."""

import re
from collections import Counter

import numpy as np
import torch

from feduq.data.limits import check_limit
from feduq.data.tables.cells import Column
from feduq.data.tables.column_names import digest, key
from feduq.data.tables.table import Table
from feduq.encoders.table import category, quantities
from feduq.federation.protocol import Statistic
from feduq.federation.sums import Moments

_NAMES_A_ROW = re.compile(
    r"\b(id|uuid|guid|mrn|ssn|identifier|pseudonym)\b|^unnamed \d+$|^index( level \d+)?$"
    r"|^(patient|subject|(tele)?phone)$"
    r"|^(patient|subject|person|record|case|sample|user|customer|row|nhs|hospital|insurance|account|phone)"
    r" ?(id|no|nr|num|number|code)$"
)
_ADDRESS = re.compile(r"\w@[\w-]+\.\w")
_NAMES_A_PERSON = re.compile(
    r"^((first|last|full|given|family|sur|patient|customer|user) ?)?name$|\b(patient|subject|e ?mail|phone|address)$"
)
_NAMES_TEXT = re.compile(r"\b(notes?|comments?|remarks?|free ?text)$")
_MOST_NAMED = 20  # values of a column in a file, up to which their names may leave
_ENOUGH = 20  # rows, before the values alone can tell an identifier


def column_profiles(table: Table) -> dict[str, Statistic]:
    """By key. Counts are of this worker's rows; what a column looks like is judged on its whole file."""
    settings = table.cells.settings
    profiles: dict[str, Statistic] = {}
    special = {
        key(name) for name in (settings.target, settings.group, settings.worker_column, *settings.ignore) if name
    }
    for name, column in table.cells.columns.items():
        profiles[name] = {"name": column.name}
        if name not in special:
            profiles[name] |= {
                "filled": int((~column.void[table.rows]).sum()),
                "numbers": int(column.fits("number", table.rows).sum()),
                "dates": int(column.fits("date", table.rows).sum()),
                "declared": column.declared_categorical,
                "repeats": column.remembered(private) == "an identifier" and column.remembered(_repeats),
                "private": column.remembered(private),
            }
    return profiles


def column_summaries(table: Table, kinds: dict[str, str], min_rows: int) -> Statistic:
    """Moments [3, quantities], and for each category its rows by digest, with its name if it is common here."""
    moments, categories = [], {}
    for name, kind in kinds.items():
        column = table.cells.column(name)
        if kind == "category":
            categories[name] = _categories(column, table, min_rows)
        else:
            values = quantities(column, "date" if kind == "date" else "number", table.rows)
            values = values[~np.isnan(values)]
            mean = values.mean() if len(values) else 0.0
            moments.append((len(values), mean, np.square(values - mean).sum()))
    packed = Moments(*torch.tensor(moments, dtype=torch.float64).reshape(-1, 3).T).pack()
    return {"moments": packed, "categories": categories}


def _categories(column: Column, table: Table, min_rows: int) -> Statistic:
    words, codes = column.words
    codes = codes[table.rows]
    counts: Counter[str] = Counter()
    for code, count in zip(*np.unique(codes[codes >= 0], return_counts=True), strict=True):
        counts[category(words[code])] += int(count)
    common = {digest(name): name for name, count in counts.items() if count >= min_rows}
    check_limit("categories", len(common), f'{table.cells.origin}, column "{column.name}",', "Pass --ignore for it.")
    # Many different words may be people who come often, whatever the column is called.
    names = common if len(words) <= _MOST_NAMED else {}
    return {"counts": {digest(name): count for name, count in counts.items()}, "names": names}


def private(column: Column) -> str | None:
    """What the column is, if it names rows or people or holds prose."""
    name = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name))).casefold()
    numeric = column.mostly("number")
    by_name = "an identifier" if _NAMES_A_ROW.search(name) else None
    if column.mostly("date") or (numeric and not by_name):
        return "a row number" if numeric and _counts_rows(column) else None
    words, codes = column.words
    counts = np.bincount(codes[codes >= 0], minlength=len(words))
    texts = [str(word) for word, count in zip(words, counts, strict=True) if count]
    if len(texts) == 2 and max(map(len, texts)) <= 5:
        return None  # a yes or no, as under has_id
    length = sum(len(text.split()) for text in texts) / max(1, len(texts))
    if _NAMES_TEXT.search(name) or length >= 5:
        return "free text"
    mostly_different = 2 * len(texts) > counts.sum() >= _ENOUGH or len(texts) == counts.sum() >= 8
    if by_name or _NAMES_A_PERSON.search(name) or mostly_different or any(map(_ADDRESS.search, texts)):
        return "free text" if length >= 3 else "an identifier"
    return None


def _repeats(column: Column) -> bool:
    return 0 < len(column.words[0]) < 0.8 * int((~column.blank).sum())


def _counts_rows(column: Column) -> bool:
    """Whole numbers without a repeat, and with fewer gaps than numbers."""
    values = column.parsed("number").readings[0][column.fits("number")]
    dense = len(values) >= _ENOUGH and np.ptp(values) < 1.2 * len(values)
    return bool(dense and (values == values.round()).all() and len(np.unique(values)) == len(values))
