"""The requests and replies that travel between the coordinator and a site, and their encoding.

A message is one line of JSON, followed by the tensors that it refers to in the safetensors format.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import lru_cache
from importlib.metadata import version
from typing import Any, TypeVar

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from safetensors.torch import load, save
from torch import Tensor

from feduq.errors import Refusal
from feduq.federation.protocol import Assignment, Setup, TrainRequest
from feduq.models.weight_layout import State

T = TypeVar("T")

VERSION = version("feduq")
LARGEST = 2**30  # bytes of a message
STRICT = ConfigDict(arbitrary_types_allowed=True, extra="forbid", allow_inf_nan=False)
_PIECE = 2**22
_MARK = "\0tensor"  # no column has this name


@dataclass(frozen=True)
class QueryRequest:
    """A query as it travels to a site: its name and its arguments."""

    statistic: str  # the query's name in the registry
    arguments: dict[str, Any]
    setup: Setup | None  # None until there is a schema


@dataclass(frozen=True)
class SiteRequest:
    """One message from the coordinator to a site, which asks it to train or to compute a query.

    With neither `train` nor `measure`, it says that the job is done, and the site may drop what it kept for it.
    """

    job: str  # one `fit` or `compare`, resumed or not
    site: str
    reading: dict[str, Any]  # the settings that say how files are read
    train: TrainRequest | None = None
    measure: QueryRequest | None = None
    frozen: list[Tensor] = field(default_factory=list)  # frozen weights that the site has said it lacks


@dataclass(frozen=True)
class Upload:
    """The result of one assignment, as a site sends it."""

    member: int
    loss: Tensor
    state: State | None  # the update of a `TrainReply`
    variance: Tensor | None


@dataclass(frozen=True)
class SiteReply:
    """A site's reply to one `SiteRequest`: the result and what was withheld from it, or why there is none."""

    content: Any = None  # None where the site has nothing to give
    withheld: list[str] = field(default_factory=list)
    refusal: str | None = None
    lacks_frozen: bool = False


def encode(message: Any) -> list[bytes]:
    """Serialise a message into pieces of bytes that are small enough for a proxy to let through.

    The tensors get pieces of their own. Those are alike for all sites, so the SuperLink stores them once.
    """
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}

    def refer(tensor: Tensor) -> dict[str, str]:
        name = names.setdefault(id(tensor), str(len(names)))
        tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {_MARK: name}

    text = json.dumps({"version": VERSION, "message": as_json(message, refer)}).encode()
    return _pieces(text + b"\n") + (_pieces(save(tensors)) if tensors else [])


def decode(pieces: Sequence[bytes], kind: type[T]) -> T:
    """Parse the pieces as a message of that kind. One that is malformed, or from another version, is refused."""
    try:
        text, _, rest = b"".join(pieces).partition(b"\n")
        tensors = load(rest) if rest else {}
        whole = json.loads(text, object_hook=lambda value: tensors[value[_MARK]] if _MARK in value else value)
        theirs, message = whole["version"], whole["message"]
    except Exception as error:  # whatever the other side sent
        raise Refusal("The message is not one of feduq's.") from error
    if theirs != VERSION:
        site, coordinator = (VERSION, theirs) if kind is SiteRequest else (theirs, VERSION)
        raise Refusal(
            f"The site runs feduq {site!s:.20}, and the coordinator feduq {coordinator!s:.20}. "
            "Install one version at both."
        )
    return checked(message, kind)


def checked(value: Any, kind: Any) -> Any:
    """Convert untrusted values to the type `kind`, or raise a `Refusal` that says where they do not fit."""
    try:
        return _adapter(kind).validate_python((value,))[0]
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(f"{part!s:.40}" for part in first["loc"][1:])
        raise Refusal(f"The message is malformed at {where or 'its top'}: {first['msg']}.") from None


def as_json(value: Any, tensor: Any) -> Any:
    """Convert a message to JSON values, with the result of the function `tensor` in each tensor's place."""
    if isinstance(value, Tensor):
        return tensor(value)
    if is_dataclass(value):
        value = {part.name: getattr(value, part.name) for part in fields(value)}
    value = value._asdict() if isinstance(value, Assignment) else value
    if isinstance(value, dict):
        return {name: as_json(part, tensor) for name, part in value.items()}
    return [as_json(part, tensor) for part in value] if isinstance(value, list | tuple) else value


@lru_cache(64)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[kind], config=STRICT)  # pydantic takes no config for a dataclass at the top


def _pieces(content: bytes) -> list[bytes]:
    return [content[start : start + _PIECE] for start in range(0, len(content), _PIECE)]
