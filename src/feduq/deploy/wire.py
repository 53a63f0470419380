"""The requests and replies that travel between the coordinator and a site, and their encoding.

A message is one line of JSON, followed by the tensors that it refers to in the safetensors format.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import lru_cache
from hashlib import sha256
from importlib.metadata import version
from typing import Any, TypeVar

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from safetensors.torch import load, save
from torch import Tensor

from feduq.config.settings import Settings
from feduq.deploy.masks import SignedKey
from feduq.deploy.roster import Roster
from feduq.errors import Refusal
from feduq.federation.protocol import Assignment, Setup, TrainRequest
from feduq.models.factories import function_name
from feduq.models.weight_layout import State
from feduq.privacy.renyi_filter import RenyiFilter
from feduq.statistics.registry import QUERIES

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
class Masking:
    """What a site needs to mask its reply. A request that has it is the same for all sites, and names none of them."""

    roster: Roster
    keys: dict[str, SignedKey] = field(default_factory=dict)  # empty in the request that asks for them
    exchange: str = ""  # random, so that a job which resumes makes new requests and gets new masks
    by_size: bool = True  # a site weights its update by its rows


@dataclass(frozen=True)
class Terms:
    """What a job says of itself, for a site's operator to approve."""

    command: str = ""
    methods: tuple[str, ...] = ()  # empty for all that apply
    model: str = ""
    backbone: str | None = None
    subgroups: tuple[str, ...] = ()
    epsilon: float | None = None
    delta: float | None = None
    secure: bool = False

    @staticmethod
    def of(command: str, settings: Settings) -> "Terms":
        """Return the terms of a job with these settings."""
        methods = settings.methods or () if command == "compare" else (settings.method,)
        model, budget = function_name(settings.model), (settings.epsilon, settings.delta)
        return Terms(command, methods, model, settings.backbone, settings.subgroups, *budget, settings.secure)


@dataclass(frozen=True)
class ModelPart:
    """A part of one file of the finished model, on its way to the sites."""

    file: str
    offset: int
    content: Tensor  # bytes
    last: bool  # of the whole model


@dataclass(frozen=True)
class SiteRequest:
    """One message from the coordinator to a site, which asks it to train or to compute a query.

    With only `masking`, it asks for the site's key for the job. With only `model`, it brings a part of the model.
    """

    job: str  # one command, resumed or not; a fold of `validate` adds a slash and its own name
    site: str
    reading: dict[str, Any]  # the settings that say how files are read
    train: TrainRequest | None = None
    measure: QueryRequest | None = None
    frozen: list[Tensor] = field(default_factory=list)  # frozen weights that the site has said it lacks
    masking: Masking | None = None
    terms: Terms = Terms()
    model: ModelPart | None = None

    def __post_init__(self) -> None:
        """Raise ValueError for a request that asks for two things, of which a check might see only one."""
        if sum(map(bool, (self.train, self.measure, self.model))) > 1:
            raise ValueError("a request asks for one thing")

    @property
    def setup(self) -> Setup | None:
        """The set-up of its training or its query, if it has one."""
        operation = self.train or self.measure
        return operation.setup if operation else None

    @property
    def public(self) -> bool:
        """Whether it asks only for names and row counts."""
        query = QUERIES.get(self.measure.statistic) if self.measure else None
        return query is not None and query.public

    @property
    def done(self) -> bool:
        """Whether it asks for nothing, which says that the site may drop what it kept for the job."""
        return not (self.train or self.measure or self.masking or self.model)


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
    waiting: str | None = None  # the name under which the job waits for the approval of the site's operator
    ceiling: RenyiFilter | None = None  # the site's own, told with the public facts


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


def digest(request: SiteRequest) -> bytes:
    """Return a hash of all that a request asks. Frozen weights count by their checksums, enclosed or not."""
    return sha256(b"".join(encode(replace(request, frozen=[])))).digest()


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
