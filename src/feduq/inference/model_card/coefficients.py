"""The model card's table of odds ratios, hazard ratios or slopes."""

import math

from feduq.inference.coefficients import INTERCEPT, meaning_of
from feduq.inference.model_card.markdown import bullets, quoted, table, text
from feduq.inference.trained_model import Record

_LARGEST_LOG = 700.0  # past which a ratio overflows


def coefficients_section(record: Record) -> list[str]:
    """Show the coefficients with their intervals, and say how to read them and what they leave out."""
    if (found := record.coefficients) is None:
        return []
    if not found.terms:
        return ["There are none.", bullets(map(text, found.caveats))]
    schema = record.setup.schema
    likelihood, terms = schema.task.plain_likelihood, [own for own in schema.encoder.terms if own.name in found.terms]

    def shown(value: float) -> str:
        """A ratio near 1 keeps the digits in which it differs from 1."""
        if not likelihood.is_ratio:
            return f"{value:z.4g}"
        digits = 3 + min(9, max(0, -1 - math.floor(math.log10(abs(value) or 1))))
        return f"{math.exp(min(value, _LARGEST_LOG)):#.{digits}g}".removesuffix(".")

    rows = [
        (text(name), shown(estimate), f"{shown(lower)} to {shown(upper)}", f"{p:.3f}" if p >= 0.001 else "below 0.001")
        for name, (estimate, lower, upper, p) in found.terms.items()
        if name != INTERCEPT or not likelihood.is_ratio
    ]
    numbers = {own.column for own in terms if own.role == "number"}
    means = [f"{quoted(own.name)} {own.mean:z.6g}" for own in schema.features if own.missing and own.name in numbers]
    across = " Rows of one group at two sites count as two groups." * record.names_path("federation")
    notes = [
        "A number's coefficient is for one more of its own unit, a date's for a day and a time's for a second."
        * bool(numbers),
        f"A level is compared with its column's commonest: {', '.join(map(quoted, found.references))}."
        * bool(found.references),
        f'A missing number counts as its column\'s mean: {", ".join(means)}. A term that ends in "missing" compares '
        "the rows that lack the value with those that have the mean, or a category's commonest level. That is no "
        "multiple imputation: where gaps are many, the other terms are only partly adjusted for the column."
        * bool(means),
        f"The intervals are cluster-robust, over {found.groups:,} groups.{across}" * bool(found.groups),
        *(f"**Warning.** {text(sentence)}" for sentence in found.caveats),
    ]
    return [
        f"{text(meaning_of(record))}. Each is adjusted for all other terms. They are a fit of their own on "
        f"the plain columns of {found.rows:,} rows, held-out ones included, and not the weights that predict.",
        table(("Term", likelihood.title, "95% interval", "p"), rows),
        bullets(notes),
    ]
