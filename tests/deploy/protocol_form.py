"""The form of all that travels between a coordinator and a site, with a line for each field.

Until a protocol is released, renew its record with `python -m deploy.protocol_form` in tests/.
"""

from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from feduq.deploy import wire
from feduq.deploy.masks import SignedKey
from feduq.deploy.site.data_access import ASKED
from feduq.deploy.versions import PROTOCOL
from feduq.statistics.registry import MOST_ASKED, QUERIES

RECORD = Path(__file__).with_name(f"protocol-{PROTOCOL}.txt")


def form():
    """A record is named by the place where it first occurs, since the name of a class does not travel."""
    places, lines = {}, []

    def worded(kind, place):
        origin, parts = get_origin(kind), get_args(kind)
        if origin is Annotated:
            return worded(parts[0], place)
        if origin is Literal:
            return " | ".join(sorted(map(repr, parts)))
        if origin in (Union, UnionType):
            several = len(set(parts) - {NoneType}) > 1
            return " | ".join(worded(part, f"{place}/{at}" if several else place) for at, part in enumerate(parts))
        if is_dataclass(record := origin or kind) or hasattr(record, "_fields"):
            if record not in places:
                places[record], hints = place, get_type_hints(record)
                for name in [own.name for own in fields(record)] if is_dataclass(record) else record._fields:
                    lines.append(f"{place}.{name}: {worded(hints[name], f'{place}.{name}')}")
            return f"<{places[record]}>"
        if origin:
            return f"{origin.__name__}[{', '.join(worded(part, f'{place}[{at}]') for at, part in enumerate(parts))}]"
        return "Any" if kind is Any or isinstance(kind, TypeVar) else getattr(kind, "__name__", str(kind))

    tops = {"request": wire.SiteRequest, "reply": wire.SiteReply, "upload": wire.Upload, "key": SignedKey}
    for place, kind in tops.items():
        worded(kind, place)
    lines += [f"request.reading.{name}" for name in ASKED]
    for name, query in sorted(QUERIES.items()):
        worded(query, name)
        reply = worded(query.reply_type(object.__new__(query)), f"{name}.reply")
        lines.append(f"{name}: {reply}, of {query.row_set}, public {query.public}, {MOST_ASKED.get(name, 1)} times")
    return "".join(f"{line}\n" for line in sorted(lines))


if __name__ == "__main__":
    RECORD.write_text(form(), encoding="utf-8")
