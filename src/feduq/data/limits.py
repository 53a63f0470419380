"""The limits on the size of input. Past them feduq refuses at once, where it might otherwise run for hours."""

from feduq.errors import FeduqError

LIMITS = {
    "rows": 20_000_000,  # in one table
    "columns": 50_000,
    "categories": 10_000,  # in one column
    "classes": 10_000,
    "pixels": 80_000_000,  # in one image file
}


def check_limit(what: str, count: int, where: str, advice: str = "") -> None:
    """Raise an error if `count` is above `LIMITS[what]`. `where` names the input in the message."""
    if count > LIMITS[what]:
        raise FeduqError(f"{where} has more than {LIMITS[what]:,} {what}, which is the limit. {advice}".strip())


def check_table_size(origin: str, rows: int, columns: int) -> None:
    """Refuse a table with too many rows or columns."""
    check_limit("rows", rows, origin)
    check_limit("columns", columns, origin)
