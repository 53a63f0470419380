"""Carrying pieces of bytes in Flower messages, for both the coordinator and the sites.

A Flower message travels as an envelope and a tree of objects, which are pushed and pulled one by one. "The link" is
Flower's SuperLink, which stores them in between.
"""

import io
import os
import ssl
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, TypeVar

import httpx
from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.protobuf.client import ProtobufClient

from feduq.errors import Refusal

Client = TypeVar("Client", bound=ProtobufClient)

LIFETIME = 365 * 86_400.0  # seconds; the coordinator, and not Flower, decides how long a site may take
_MOST_OBJECTS = 1000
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
    kind: type[Client], address: str, ca: str, *interceptors: Any, proxy: str | None = None, timeout: float = 120
) -> Client:
    """Make a Flower client of that kind, which trusts only the certificate authority `ca`.

    Unlike Flower's own, this client follows no redirect and uses no proxy but `proxy`, so it talks to that address
    alone. `timeout` is the longest silence in a call, in seconds.
    """
    trust = ssl.create_default_context(cadata=ca)
    with _without_proxies():
        client = kind(f"https://{address}", interceptors=interceptors, verify=trust)
    client.close()
    limits = httpx.Limits(keepalive_expiry=2)  # before the server closes an idle connection under a new call
    waits = httpx.Timeout(timeout, connect=min(10, timeout))
    client._client = httpx.Client(verify=trust, timeout=waits, limits=limits, trust_env=False, proxy=proxy)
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
    """A message that is ready to be sent. The caller sends `envelope` and `tree`, and then calls `push`."""

    def __init__(self, pieces: Sequence[bytes], run: int, source: int, target: int, reply_to: Any = None) -> None:
        """`source` and `target` are node ids. `reply_to` is the metadata of the message that this one replies to."""
        now = time.time()
        lifetime = reply_to.created_at + reply_to.ttl - now - 1 if reply_to else LIFETIME
        metadata = Metadata(
            run, "", source, target, reply_to.message_id if reply_to else "", "", now, lifetime, "query"
        )
        metadata.delivered_at = ""
        records = RecordDict({str(place): ConfigRecord({"bytes": piece}) for place, piece in enumerate(pieces)})
        message = make_message(metadata, records)
        with no_object_id_recompute():
            self.id = metadata.__dict__["_message_id"] = message.object_id
            self.tree, self._objects = get_object_tree(message), get_all_nested_objects(message)
        self._node, self._run = Node(node_id=source), run
        self.envelope = message_to_proto(remove_content_from_message(message))

    def push(self, client: Any, receipt: Any) -> bool:
        """Send the objects that the link's receipt for the envelope lists, and return whether it stored them all."""
        requests = (
            PushObjectRequest(
                node=self._node,
                run_id=self._run,
                session_id=receipt.session_id,
                object_id=name,
                object_content=self._objects[name].deflate(),
            )
            for name in receipt.objects_to_push
        )
        return all(client.PushObject(request).stored for request in requests)


class Lost(Exception):
    """Raised when the link no longer has a message's objects."""


@dataclass
class Incoming:
    """A message whose envelope has come. Its sender may still be uploading the rest, or have died."""

    metadata: Any
    tree: ObjectTree
    max_bytes: int
    _contents: dict[str, bytes] = field(default_factory=dict)

    def pull(self, client: Any) -> list[bytes] | None:
        """Fetch what has arrived, and return the message's pieces, or None if some are yet to come. It never waits."""
        node, run = Node(node_id=self.metadata.dst_node_id), self.metadata.run_id
        names = [part.object_id for part in iterate_object_tree(self.tree)]
        if len(names) > _MOST_OBJECTS:
            raise Refusal(f"The message has more than {_MOST_OBJECTS:,} parts.")
        for name in names:
            if name not in self._contents:
                found = client.PullObject(PullObjectRequest(node=node, run_id=run, object_id=name))
                if not found.object_found:
                    raise Lost
                if not found.object_available:
                    return None
                self._contents[name] = found.object_content
                self._check_size(sum(map(len, self._contents.values())))
        self.discard(client)
        try:
            message = inflate_object_from_contents(self.tree.object_id, self._contents)
            assert isinstance(message, Message)
            records = message.content.config_records
            pieces: list[Any] = [records[str(place)]["bytes"] for place in range(len(records))]
            size = sum(map(len, pieces))
        except Exception as error:  # whatever the other side sent
            raise Refusal("The message is not one of feduq's.") from error
        self._check_size(size)  # equal pieces travel once
        return pieces

    def discard(self, client: Any) -> None:
        """Tell the link that it may delete the message."""
        node, run = Node(node_id=self.metadata.dst_node_id), self.metadata.run_id
        client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(node=node, run_id=run, message_object_id=self.tree.object_id)
        )

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise Refusal(f"The message is larger than the {self.max_bytes:,} bytes that it may have.")
