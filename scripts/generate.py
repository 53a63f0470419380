"""Writes the files that follow from the code: the keywords' types, the settings' tables and the API reference.

Run `make generate` after changing a setting or a public docstring. A test fails while a file is out of date.
"""

import inspect
import re
import textwrap
from dataclasses import fields
from pathlib import Path

import feduq
from feduq.config import parsers
from feduq.config.settings import CALIBRATE_SETTINGS, FIELDS, GROUPS, METHOD_SETTINGS

ROOT = Path(__file__).parents[1]

# What a keyword takes, where that is more than its parsed value's type.
BY_PARSER = {
    parsers.words: "Words",
    parsers.subgroups: "str | Sequence[str]",
    parsers.widths: "int | str | Sequence[int]",
    parsers.augmentation: "bool | str | Sequence[str]",
    parsers.name_or_path: "str | PathLike[str]",
    parsers.path: "str | PathLike[str]",
}
FUNCTIONS = {"optimizer": "Callable[[Any], Any]", "aggregator": "Callable[[Any, Any], Any]"}
KEYWORDS_HEAD = '''\
"""The types of the keyword settings, for editors and type checkers. `make generate` writes it from settings.py."""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Words = str | float | Iterable[str | float]  # a list, or text with commas
'''


def keyword_type(name):
    setting = FIELDS[name]
    parse = setting.metadata["parse"]
    if choices := getattr(parse, "choices", None):
        kind = "Literal[" + ", ".join(f'"{choice}"' for choice in choices) + "]"
    else:
        kind = BY_PARSER.get(parse) or inspect.formatannotation(setting.type).removesuffix(" | None")
    return " | ".join(filter(None, (kind, FUNCTIONS.get(name), "None")))


def keywords():
    others = [name for name in FIELDS if name not in (*METHOD_SETTINGS, "method", "methods", "model")]
    classes = {
        "MethodKeywords(TypedDict, total=False)": ("The settings that a `Method` may change.", METHOD_SETTINGS),
        "Keywords(MethodKeywords, total=False)": ("The settings that `fit`, `compare` and `validate` take.", others),
        "CalibrateKeywords(TypedDict, total=False)": ("The settings that `calibrate` takes.", CALIBRATE_SETTINGS),
    }
    text = KEYWORDS_HEAD
    for head, (summary, names) in classes.items():
        text += f'\n\nclass {head}:\n    """{summary}"""\n\n'
        for name in names:
            text += f'    {name}: {keyword_type(name)}\n    """{FIELDS[name].metadata["help"]}"""\n'
    return text


def settings_page():
    """The page with its tables made anew. The text before and after them is written by hand."""
    page, tables = (ROOT / "docs/reference/settings.md").read_text(encoding="utf-8"), ""
    for title, group in GROUPS.items():
        tables += f"## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
        for setting in fields(group):
            default = str(setting.default).lower() if isinstance(setting.default, bool) else setting.default
            shown = "" if default in (None, ()) else f"`{default}`"
            tables += f"| `{setting.name}` | {shown} | {setting.metadata['help']} |\n"
        tables += "\n"
    return page[: page.index("## Basics")] + tables + page[page.index("## What feduq chooses") :]


def markdown(docstring):
    """A docstring, with each section such as "Args:" as a table."""
    text, *sections = re.split(r"\n\n(Args|Attributes|Returns):\n", docstring)
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Returns":
            text += f"\n\nReturns: {body}"
            continue
        text += f"\n\n| {'Argument' if title == 'Args' else 'Attribute'} | Meaning |\n|---|---|"
        for name, meaning in re.findall(r"^(\w+): (.*(?:\n .*)*)", body, re.M):
            text += f"\n| `{name}` | {' '.join(meaning.split())} |"
    return text


def call(name, function):
    """How the function is called, without its annotations."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    line = name + str(inspect.Signature([p for p in parameters if p.name != "self"])).replace("'", '"')
    return "```python\n" + textwrap.fill(line, 100, subsequent_indent="    ") + "\n```\n\n"


def entry(name, thing, level):
    text, docstring = f"{'#' * level} `{name.removeprefix('feduq.')}`\n\n", inspect.getdoc(thing)
    if inspect.isfunction(thing) or thing is feduq.Method:
        text += call(name, thing)
    text += markdown(docstring) + "\n\n"
    if inspect.ismodule(thing):
        return text + "".join(entry(f"{name}.{own}", getattr(thing, own), level + 1) for own in thing.__all__)
    if inspect.isclass(thing) and "methods are internal" not in docstring:
        for own, member in vars(thing).items():
            if not own.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                text += entry(f"{thing.__name__}.{own}", member, level + 1)
    return text


def api_page():
    first = ["fit", "compare", "validate", "calibrate", "evaluate", "monitor", "load", "partition", "Predictor"]
    first += ["Prediction", "Comparison", "Validation", "Method"]
    text = (
        "# API reference\n\n<!-- `make generate` writes this page from the docstrings. -->\n\n"
        "These names are public, and keep working in later releases. [Settings](settings.md) lists the other "
        "keywords,\n[Data](../data.md) says what a data set can be, and [Python](../python.md) shows them in use.\n\n"
    )
    for name in dict.fromkeys(first + sorted(feduq.__all__, key=lambda name: (name.startswith("Feduq"), name))):
        text += entry(f"feduq.{name}", getattr(feduq, name), 2)
    return text.rstrip() + "\n"


FILES = {
    "src/feduq/config/keywords.py": keywords,
    "docs/reference/settings.md": settings_page,
    "docs/reference/api.md": api_page,
}

if __name__ == "__main__":
    for path, make in FILES.items():
        (ROOT / path).write_text(make(), encoding="utf-8")
