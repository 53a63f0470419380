"""The requests and replies that travel between the coordinator and a site, and their encoding.

A message is one line of JSON, followed by the tensors that it refers to in the safetensors format.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError
from safetensors.torch import load
from torch import Tensor

from feduq.config.settings import Settings
from feduq.data.held_back import HeldBack
from feduq.deploy.masks import SignedKey
from feduq.deploy.roster import Roster
from feduq.deploy.versions import HOW_TO_UPGRADE, PROTOCOL, Release
from feduq.errors import Refusal
from feduq.federation.protocol import Assignment, Setup, TrainRequest
from feduq.models.factories import function_name
from feduq.models.weight_layout import State
from feduq.privacy.renyi_filter import RenyiFilter
from feduq.statistics.registry import QUERIES
from feduq.tensor_stream import safetensors_stream

T = TypeVar("T")
Pieces = Sequence[bytes | memoryview]  # an encoded message

# A message names its protocol and not its release, so that its hash outlasts an upgrade. Protocol 1 has the release's
# version in this place, and quotes any other text in its refusal.
VERSION = f"protocol {PROTOCOL}"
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


@dataclass(frozen=True, kw_only=True)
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
    repeats: int = 1

    @property
    def describes(self) -> bool:
        """Whether the job only describes the rows, and so has no model and no split."""
        return self.command == "describe"

    @staticmethod
    def of(command: str, settings: Settings) -> "Terms":
        """Return the terms of a job with these settings."""
        return Terms(
            command=command,
            methods=settings.methods or () if command == "compare" else (settings.method,),
            model=function_name(settings.model),
            backbone=settings.backbone,
            subgroups=settings.subgroups,
            epsilon=settings.epsilon,
            delta=settings.delta,
            secure=bool(settings.secure),
            repeats=settings.repeats if command == "compare" else 1,
        )


@dataclass(frozen=True)
class ModelPart:
    """A part of one file of the finished model, on its way to the sites."""

    file: str
    offset: int
    content: Tensor  # bytes
    last: bool  # of the whole model


@dataclass(frozen=True)
class PartName:
    """Names a part of a large tensor, by the SHA-256 of the whole and the place of the part's first byte."""

    checksum: str
    offset: int


@dataclass(frozen=True)
class TensorPart:
    """A part of a large tensor that a query names."""

    name: PartName
    content: Tensor  # bytes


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
    part: TensorPart | None = None  # that the site has said it lacks
    held_back: HeldBack | None = None  # the rows that are the test rows, and have no other use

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
    lacks_part: PartName | None = None
    pinned: bool = False  # it has a roster of its own, told with the public facts


def encode(message: Any) -> Pieces:
    """Serialise a message into pieces of bytes that are small enough for a proxy to let through.

    The tensors get pieces of their own, which may be their own memory. So send them before the tensors change.
    """
    return encode_all([message])[0]


def encode_all(messages: Iterable[Any]) -> list[Pieces]:
    """Encode several messages. Those that are the same object, or hold the same tensors, share their pieces."""
    messages, encoded, shared = list(messages), dict[int, Pieces](), dict[tuple[int, ...], Pieces]()
    for message in messages:
        if id(message) not in encoded:
            text, tensors = _text_and_tensors(message)
            if (key := tuple(map(id, tensors.values()))) not in shared:
                shared[key] = list(_pieces(safetensors_stream(tensors))) if tensors else []
            encoded[id(message)] = [*map(bytes, _pieces([memoryview(text)])), *shared[key]]
    return [encoded[id(message)] for message in messages]


def decode(pieces: Pieces, kind: type[T]) -> T:
    """Parse the pieces as a message of that kind. One that is malformed, or of another protocol, is refused."""
    try:
        text, rest = _first_line(pieces)
        tensors = load(rest) if rest else {}
        whole = json.loads(text, object_hook=lambda value: tensors[value[_MARK]] if _MARK in value else value)
        theirs, message = whole["version"], whole["message"]
    except Exception as error:  # whatever the other side sent
        raise Refusal("The message is not one of feduq's.") from error
    if theirs != VERSION:
        named = re.fullmatch(r"protocol \d{1,6}", str(theirs))
        other, own = f"a feduq of {theirs}" if named else f"feduq {theirs!s:.20} (protocol 1)", Release.installed()
        site, coordinator = (own, other) if kind is SiteRequest else (other, own)
        raise Refusal(f"The site runs {site}, and the coordinator {coordinator}. {HOW_TO_UPGRADE}")
    return checked(message, kind)


def digest(request: SiteRequest) -> bytes:
    """Return a hash of all that a request asks. Frozen and large tensors count by their checksums, enclosed or not."""
    return checksum(encode(replace(request, frozen=[], part=None)))


def checksum(pieces: Pieces) -> bytes:
    """Return the SHA-256 of an encoded message."""
    hashed = sha256()
    for piece in pieces:
        hashed.update(piece)
    return hashed.digest()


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


def _text_and_tensors(message: Any) -> tuple[bytes, dict[str, Tensor]]:
    """Return a message's line of JSON, and the tensors that it refers to by name."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}

    def refer(tensor: Tensor) -> dict[str, str]:
        name = names.setdefault(id(tensor), str(len(names)))
        tensors[name] = tensor
        return {_MARK: name}

    return json.dumps({"version": VERSION, "message": as_json(message, refer)}).encode() + b"\n", tensors


def _pieces(stream: Iterable[memoryview]) -> Iterator[bytes | memoryview]:
    """Cut a stream of bytes into pieces of one size. Only a piece that spans several of its parts is a copy."""
    gathered, room = list[memoryview](), _PIECE
    for rest in stream:
        while len(rest) >= room:
            yield b"".join([*gathered, rest[:room]]) if gathered else rest[:room]
            gathered, rest, room = [], rest[room:], _PIECE
        if len(rest):
            gathered.append(rest)
            room -= len(rest)
    if gathered:
        yield b"".join(gathered)


def _first_line(pieces: Pieces) -> tuple[bytes, bytes]:
    """Return the first line of the pieces' bytes, and all that follows it, which is copied only once."""
    for at, piece in enumerate(pieces):
        line, found, rest = bytes(piece).partition(b"\n")
        if found:
            return b"".join([*pieces[:at], line]), b"".join([rest, *pieces[at + 1 :]])
    return b"".join(pieces), b""
