"""The coefficients that a `linear` model carries: odds ratios, hazard ratios or slopes, with their intervals."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

from feduq.encoders.terms import MOST_TERMS
from feduq.errors import FeduqError, warn
from feduq.tasks.presentation import positive_labels

if TYPE_CHECKING:
    from feduq.inference.trained_model import Record

INTERCEPT = "(intercept)"


@dataclass(frozen=True, kw_only=True)
class Coefficients:
    """The maximum-likelihood fit on the plain columns. Where it has no `terms`, the `caveats` say why."""

    terms: dict[str, tuple[float, float, float, float]] = field(default_factory=dict)  # estimate, lower, upper, p
    rows: int = 0
    groups: int = 0  # with any, the intervals are cluster-robust
    references: list[str] = field(default_factory=list)  # the level of each category that has no term
    caveats: list[str] = field(default_factory=list)  # the terms and the rows that are left out, in sentences


def check_can_have_coefficients(record: "Record") -> None:
    """Refuse a model of a kind that has no coefficients, and say why."""
    schema, name = record.setup.schema, record.setup.model.name
    if record.setup.private or "epsilon" in record.config:
        raise FeduqError("A model that was trained with epsilon has no coefficients, since their sums have no noise.")
    if not (terms := schema.encoder.terms):
        raise FeduqError(
            "Coefficients need the plain columns of a table or a flat array, and not images, windows or a backbone. "
            f"This model takes {schema.encoder}."
        )
    if name != "linear":
        raise FeduqError(f'Only the model "linear" has coefficients, and this one is "{name}". Fit a linear one.')
    if (count := len(terms) - len({own.column for own in terms if own.role == "level"})) > MOST_TERMS:
        raise FeduqError(
            f"Coefficients take at most {MOST_TERMS} terms, and the columns and their categories make {count:,}. "
            "Leave some out with ignore."
        )
    schema.task.plain_likelihood  # noqa: B018 (a task that has none says why)


def coefficient_table(record: "Record") -> pd.DataFrame:
    """Return the record's coefficients by term, and warn of what they leave out."""
    if (found := record.coefficients) is None:
        check_can_have_coefficients(record)
        raise FeduqError(
            "This model has no coefficients. They are found at the end of fit, so the models of compare and on_round "
            "lack them, as do those of format 3 or earlier. Fit it again."
        )
    if not found.terms:
        raise FeduqError(" ".join(["This model has no coefficients.", *found.caveats]))
    for sentence in found.caveats:
        warn(sentence)
    index, columns = pd.Index(list(found.terms), name="term"), ["estimate", "lower", "upper", "p_value"]
    likelihood = record.setup.schema.task.plain_likelihood
    heading = pd.Index(columns, name=likelihood.heading(_outcome(record)))  # which is printed above the terms
    return pd.DataFrame(list(found.terms.values()), index, heading)


def meaning_of(record: "Record") -> str:
    """Say what the record's coefficients are, and of which outcome."""
    return record.setup.schema.task.plain_likelihood.meaning(_outcome(record))


def _outcome(record: "Record") -> str:
    return '" or "'.join(positive_labels(record.config))
