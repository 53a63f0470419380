"""Normalising column names and categories, so that they match however people type them."""

import re
import unicodedata
from functools import lru_cache
from hashlib import blake2b

from feduq.config.settings import DataSettings

_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u00ad]")


def tidy(text: str) -> str:
    """Return the text in Unicode's NFC form, without invisible characters and with single spaces between its words."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


@lru_cache(4096)
def key(name: str) -> str:
    """Return the form in which column names are compared: case, padding and underscores for spaces do not count."""
    return tidy(name.replace("_", " ")).casefold()


def non_input_keys(settings: DataSettings) -> set[str]:
    """Return the keys of the columns that are no number or category to learn from.

    They are the `target_columns`, the group, the worker column, the text and ignored ones.
    """
    names = (*settings.target_columns, settings.group, settings.worker_column, settings.text, *settings.ignore)
    return {key(name) for name in names if name}


def digest(category: str) -> str:
    """Return the hash that stands for a category whose name may not leave its worker."""
    return "#" + blake2b(category.encode(), digest_size=8).hexdigest()


def is_digest(name: str) -> bool:
    """Return whether this stands in place of a category's name."""
    return bool(re.fullmatch("#[0-9a-f]{16}", name))


def category(word: object) -> str:
    """Return the name of a value's category, which is its text without regard to case."""
    return str(word).casefold()
