"""Carrying pieces of bytes in Flower messages, for both the coordinator and the sites.

A Flower message is an envelope and a tree of objects, each of which takes a call to push and one to pull. "The link" is
Flower's SuperLink, which stores them in between. To save calls, small pieces are enclosed in the envelope, and only the
others travel as objects.
"""

import io
import os
import secrets
import ssl
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import groupby
from typing import Any, TypeVar

import httpx
from flwr.app import ConfigRecord, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common.serde import message_to_proto, recorddict_from_proto
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_object_body
from flwr.supercore.protobuf.client import ProtobufClient

from feduq.deploy.versions import HOW_TO_UPGRADE, Release
from feduq.errors import Refusal

Client = TypeVar("Client", bound=ProtobufClient)
Batch = Sequence[Sequence[bytes | memoryview]]  # the pieces of requests that travel together, or of their replies

LIFETIME = 365 * 86_400.0  # seconds; the coordinator, and not Flower, decides how long a site may take
_MOST_PIECES = 1000
# Flower starts no run without an app bundle. This one holds no code, and no site ever fetches it.
_APP = """\
[project]
name = "feduq"
version = "1.0.0"
[tool.flwr.app]
publisher = "feduq"
components = { serverapp = "none:none", clientapp = "none:none" }
"""


def _bundle() -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("pyproject.toml"), _APP)
    return file.getvalue()


BUNDLE = _bundle()
BUNDLE_HASH = sha256(BUNDLE).hexdigest()


def connect(
    kind: type[Client],
    address: str,
    ca: str,
    *interceptors: Any,
    proxy: str | None = None,
    timeout: float = 120,
    headers: Mapping[str, str] | None = None,
) -> Client:
    """Make a Flower client of that kind, which trusts only the certificate authority `ca`.

    Unlike Flower's own, this client follows no redirect and uses no proxy but `proxy`, so it talks to that address
    alone. `timeout` is the longest silence in a call, in seconds. Every call carries the `headers`.
    """
    trust = ssl.create_default_context(cadata=ca)
    with _without_proxies():
        client = kind(f"https://{address}", interceptors=interceptors, verify=trust)
    client.close()
    limits = httpx.Limits(keepalive_expiry=2)  # before the server closes an idle connection under a new call
    waits = httpx.Timeout(timeout, connect=min(10, timeout))
    client._client = httpx.Client(
        verify=trust, timeout=waits, limits=limits, trust_env=False, proxy=proxy, headers=headers
    )
    return client


@contextmanager
def _without_proxies() -> Iterator[None]:
    """Hide the proxy variables from Flower's constructor, in which httpx would fail on some, such as NO_PROXY=[::1]."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.lower().endswith("_proxy")}
    try:
        yield
    finally:
        os.environ.update(hidden)


class Outgoing:
    """Messages that are sent in one call. The caller adds them, sends `envelopes` and `trees`, and then calls `push`.

    A piece that is the same object in several of them is hashed and pushed once.
    """

    def __init__(self, run: int, source: int) -> None:
        """`source` is the sender's node id."""
        self._node, self._run = Node(node_id=source), run
        self.envelopes, self.trees = list[Any](), list[ObjectTree]()
        self._objects: dict[str, ArrayChunk] = {}
        self._names: dict[int, str] = {}  # of the objects, by their piece's identity

    def add(self, batch: Batch, target: int, room: int, reply_to: Any = None) -> str:
        """Add a message to the node `target`, and return its id.

        Its envelope encloses up to `room` bytes. `reply_to` is the metadata of the message that it replies to.
        """
        now, asked = time.time(), reply_to.message_id if reply_to else ""
        lifetime = reply_to.created_at + reply_to.ttl - now - 1 if reply_to else LIFETIME
        metadata = Metadata(self._run, "", self._node.node_id, target, asked, "", now, lifetime, "query")
        metadata.delivered_at = ""
        records, left, apart = RecordDict(), room, list[str]()
        for place, piece in ((place, piece) for place, pieces in enumerate(batch) for piece in pieces):
            if len(piece) <= left:
                records[str(len(records))] = ConfigRecord({"place": place, "bytes": bytes(piece)})
                left -= len(piece)
            else:
                apart.append(self._as_object(piece))
                records[str(len(records))] = ConfigRecord({"place": place, "object": apart[-1]})
        children = [ObjectTree(object_id=name) for name in dict.fromkeys(apart)]
        tree = ObjectTree(object_id=secrets.token_hex(32), children=children)  # the link wants a root; none is pushed
        self.trees.append(tree)
        self.envelopes.append(message_to_proto(make_message(metadata, records)))
        self.envelopes[-1].metadata.message_id = tree.object_id
        return str(tree.object_id)

    def push(self, client: Any, receipt: Any) -> bool:
        """Send the objects that the link's receipt for the envelopes lists, and return whether it stored them all."""
        requests = (
            PushObjectRequest(
                node=self._node,
                run_id=self._run,
                session_id=receipt.session_id,
                object_id=name,
                object_content=self._objects[name].deflate(),
            )
            for name in receipt.objects_to_push
            if name in self._objects
        )
        return all(client.PushObject(request).stored for request in requests)

    def _as_object(self, piece: bytes | memoryview) -> str:
        if id(piece) not in self._names:
            chunk = ArrayChunk(memoryview(piece))
            self._names[id(piece)] = name = chunk.object_id
            self._objects[name] = chunk
        return self._names[id(piece)]


class Lost(Exception):
    """Raised when the link no longer has a message's objects."""


@dataclass
class Incoming:
    """A message whose envelope has come. Its sender may still be uploading the rest, or have died."""

    envelope: Any
    tree: ObjectTree
    max_bytes: int
    _contents: dict[str, bytes] = field(default_factory=dict)

    @property
    def metadata(self) -> Any:
        return self.envelope.metadata

    def pull(self, client: Any) -> Batch | None:
        """Fetch what has arrived, and return the message's pieces, or None if some are yet to come."""
        node, run = Node(node_id=self.metadata.dst_node_id), self.metadata.run_id
        if not self.envelope.content.items:  # protocol 1 sends all as objects, until it knows the other side
            raise Refusal(f"The message is from {Release()}, and this is {Release.installed()}. {HOW_TO_UPGRADE}")
        names = [part.object_id for part in self.tree.children]
        if max(len(names), len(self.envelope.content.items)) > _MOST_PIECES:
            raise Refusal(f"The message has more than {_MOST_PIECES:,} parts.")
        for name in names:
            if name not in self._contents:
                found = client.PullObject(PullObjectRequest(node=node, run_id=run, object_id=name))
                if not found.object_found:
                    raise Lost
                if not found.object_available:
                    return None
                self._contents[name] = found.object_content
                self._check_size(sum(map(len, self._contents.values())))
        if names:  # otherwise the link holds only the root's name, until the job ends
            self.discard(client)
        try:
            batch = self._batch(recorddict_from_proto(self.envelope.content).config_records)
        except Exception as error:  # whatever the other side sent
            raise Refusal("The message is not one of feduq's.") from error
        finally:
            self._contents.clear()
        self._check_size(sum(len(piece) for pieces in batch for piece in pieces))  # equal pieces travel once
        return batch

    def discard(self, client: Any) -> None:
        """Tell the link that it may delete the message."""
        node, run = Node(node_id=self.metadata.dst_node_id), self.metadata.run_id
        client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=node, run_id=run, message_object_id=self.tree.object_id)
        )

    def _batch(self, records: Mapping[str, ConfigRecord]) -> Batch:
        """Return the pieces that the records hold or name, grouped by the request that they belong to."""
        ordered: list[Any] = [records[str(at)] for at in range(len(records))]
        for name in {record["object"] for record in ordered if "object" in record}:
            self._contents[name] = get_object_body(self._contents[name], ArrayChunk)
        groups = groupby(ordered, lambda record: record["place"])
        batch = [[own["bytes"] if "bytes" in own else self._contents[own["object"]] for own in g] for _, g in groups]
        if not (batch and all(isinstance(piece, bytes) for pieces in batch for piece in pieces)):
            raise TypeError("it holds no bytes")
        return batch

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise Refusal(f"The message is larger than the {self.max_bytes:,} bytes that it may have.")
