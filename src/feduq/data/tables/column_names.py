"""Matching names and words as people type them."""

import re
import unicodedata
from hashlib import blake2b

from feduq.config.settings import DataSettings

_INVISIBLE = re.compile("[\ufeff\u200b-\u200f\u00ad]")


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def key(name: str) -> str:
    """What is left of a column's name when case, padding and underscores for spaces do not count."""
    return tidy(name.replace("_", " ")).casefold()


def non_input_keys(settings: DataSettings) -> set[str]:
    """The keys of the columns that are no input: the target, the group, the worker column and the ignored ones."""
    return {key(name) for name in (settings.target, settings.group, settings.worker_column, *settings.ignore) if name}


def digest(category: str) -> str:
    """What stands for a category whose name may not leave its worker."""
    return "#" + blake2b(category.encode(), digest_size=8).hexdigest()


def category(word: object) -> str:
    return str(word).casefold()
