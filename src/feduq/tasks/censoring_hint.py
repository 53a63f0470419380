"""Noticing a regression whose target is a time that was censored for some rows."""

import re
from collections.abc import Iterable

from feduq.data.follow_up import may_mean_censored
from feduq.data.tables.column_names import key
from feduq.data.tables.identifiers import spoken
from feduq.errors import warn_of_data

_TIME = re.compile(r"time|surv|follow|duration|tenure|\b(days?|weeks?|months?|years?|os|pfs|dfs|rfs|tte|t|life\w*)\b")
_ENDING = re.compile(
    r"\b(event|status|alive|survived|fustat|death|dead|died|deceased|delta|observed|fail(ed|ure)|relapsed?|recurrence|churn(ed)?)\b"
)
_CENSORING = re.compile(r"\b(cens(or(ed|ing)?)?|cnsr)\b")


def hint_at_censoring(target: str, columns: Iterable[str]) -> None:
    """Warn if a column's name says that the `target` is a time to an event, which not every row has had."""
    names = [name for name in columns if key(name) != key(target)]
    found = [name for name in names if _CENSORING.search(spoken(name))]
    found += [name for name in names if _ENDING.search(spoken(name)) and _TIME.search(spoken(target))]
    if found:
        value = " with the event's value as --positive" * may_mean_censored(found[0])
        warn_of_data(
            f'"{found[0]}" may say whether "{target}" ended in an event. If some rows have had none yet, a regression '
            f'predicts times that are far too short. Then pass --event "{found[0]}"{value}, which fits a survival '
            "model."
        )
