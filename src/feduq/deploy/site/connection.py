"""A site's connection to the coordinator. It speaks Flower's Fleet API itself, in place of a SuperNode.

So the site is one process that listens on no port, gets a request as soon as there is one, and has no way to fetch or
run an app.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest, PullMessagesRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from feduq.atomic_write import write_whole
from feduq.deploy import keys, wire
from feduq.deploy.flower_messages import BUNDLE_HASH, Batch, Incoming, Lost, Outgoing, connect
from feduq.deploy.folders import Invitation, SiteFolder
from feduq.deploy.versions import VERSION_HEADER, Release
from feduq.errors import FeduqError, Refusal, cause
from feduq.federation.protocol import LARGEST_MESSAGE
from feduq.progress import log


def proxy_for(coordinator: Invitation) -> str | None:
    """Return the URL of the proxy, or None. A proxy would take a loopback address for its own, so that gets none."""
    proxies, number = getproxies(), keys.as_number(coordinator.host)
    local = number.is_loopback if number else coordinator.host.lower() == "localhost"
    proxy = proxies.get("https") or proxies.get("all")
    if not proxy or local or proxy_bypass(coordinator.address) or proxy_bypass(coordinator.host):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    try:
        httpx.Proxy(proxy)
    except (ValueError, httpx.InvalidURL):  # their text would show the proxy's password
        raise FeduqError(
            "HTTPS_PROXY or ALL_PROXY names no http, https or socks5 proxy. Correct it, or add "
            f"{coordinator.host} to NO_PROXY."
        ) from None
    return proxy


Respond = Callable[[wire.Pieces | Refusal], wire.Pieces]

_RETRY = 2.0  # seconds
_UPLOAD = 600.0  # seconds for which a request's objects may be under way
_ENCLOSED = 9 * 2**19  # bytes in a reply's envelope, which nginx limits to 5 MiB


class Connection:
    """Polls the coordinator for requests, hands each to `respond`, and sends back what that returns."""

    def __init__(self, folder: SiteFolder, respond: Respond) -> None:
        self._folder, self._respond, self._address = folder, respond, folder.invitation.address
        signature = NodeAuthHttpInterceptor(folder.key, folder.key.public_key())
        proxy, headers = proxy_for(folder.invitation), {VERSION_HEADER: Release.installed().header}
        client = partial(
            connect, FleetHttpClient, self._address, folder.invitation.ca, signature, proxy=proxy, headers=headers
        )
        # The link takes a site for offline after two intervals without a heartbeat. So those have a connection of
        # their own, on which no upload stands before them, and one that stalls is given up in time for the next.
        self._client, self._heart = client(), client(timeout=HEARTBEAT_MIN_INTERVAL / 2)
        self._known_run: int | None = None

    def serve(self) -> None:
        """Reply to requests until the process is interrupted.

        After any fault it connects anew, which makes the coordinator send its request again.
        """
        said = None
        while True:
            try:
                with self._activated() as node:
                    log.info(f"Connected to {self._address}.")
                    said = None
                    self._poll(node)
            except (httpx.HTTPError, Lost, ValueError) as error:
                if (problem := self._explained(error)) != said:
                    log.info(f"{problem} Trying again every {_RETRY:g} s.")
                said = problem
                time.sleep(_RETRY)

    @contextmanager
    def _activated(self) -> Iterator[Node]:
        """Put the site online for the length of the block, with a thread that sends heartbeats. Yields its node."""
        # After a kill, the link takes the site for online and would refuse it for a while.
        note = self._folder.path / "node"
        with suppress(httpx.HTTPStatusError, FileNotFoundError, ValueError):
            self._client.DeactivateNode(DeactivateNodeRequest(node_id=int(note.read_bytes())))
        key = public_key_to_bytes(self._folder.key.public_key())
        number = self._client.ActivateNode(
            ActivateNodeRequest(public_key=key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        ).node_id
        write_whole(note, str(number).encode())
        node, ended = Node(node_id=number), threading.Event()
        threading.Thread(target=self._beat, args=(node, ended), daemon=True).start()
        try:
            yield node
        except KeyboardInterrupt:
            self._client._client.timeout = httpx.Timeout(_RETRY)  # a stalled connection must not hold up a stop
            raise
        finally:
            ended.set()
            with suppress(httpx.HTTPError):
                self._client.DeactivateNode(DeactivateNodeRequest(node_id=number))

    def _beat(self, node: Node, ended: threading.Event) -> None:
        while not ended.wait(HEARTBEAT_MIN_INTERVAL / 3):
            with suppress(httpx.HTTPError, ValueError):
                self._heart.SendNodeHeartbeat(
                    SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
                )

    def _poll(self, node: Node) -> None:
        while True:
            asked = time.monotonic()
            found = self._client.PullMessages(PullMessagesRequest(node=node))
            for envelope, tree in zip(found.messages_list, found.message_object_trees, strict=True):
                try:
                    self._reply_to(node, Incoming(envelope, tree, LARGEST_MESSAGE))
                except httpx.HTTPStatusError as error:
                    if error.response.status_code != httpx.codes.FORBIDDEN:  # its job has ended meanwhile
                        raise
            if not found.messages_list:  # the link holds a poll for some seconds, but only while the site is online
                time.sleep(max(0.0, asked + 1 - time.monotonic()))

    def _reply_to(self, node: Node, message: Incoming) -> None:
        requests: Sequence[wire.Pieces | Refusal]
        try:
            requests = self._received(node, message)
        except Refusal as refusal:
            requests = [refusal]
        replies = [self._respond(request) for request in requests]
        reply = Outgoing(message.metadata.run_id, node.node_id)
        reply.add(replies, SUPERLINK_NODE_ID, _ENCLOSED, message.metadata)
        push = PushMessagesRequest(node=node, messages_list=reply.envelopes, message_object_trees=reply.trees)
        if not reply.push(self._client, self._client.PushMessages(push)):
            raise Lost

    def _received(self, node: Node, message: Incoming) -> Batch:
        """Wait for all pieces of a message. One from a run that is not feduq's is refused."""
        if (run := message.metadata.run_id) != self._known_run:
            if self._client.GetRun(GetRunRequest(node=node, run_id=run)).run.fab_hash != BUNDLE_HASH:
                raise Refusal("The request belongs to a foreign app bundle. This site runs only its installed feduq.")
            self._known_run = run
        began = time.monotonic()
        while (batch := message.pull(self._client)) is None:
            if (waited := time.monotonic() - began) > _UPLOAD:
                raise Lost
            time.sleep(min(1.0, 0.02 + waited / 4))
        return batch

    def _explained(self, error: Any) -> str:
        """Say in one sentence, for the site's log, what a failure of the connection means."""
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status == httpx.codes.PRECONDITION_FAILED:
            return (
                "Refused: key.pub is not enrolled at the coordinator yet, is revoked, or is in use by another worker."
            )
        if status == httpx.codes.UNAUTHORIZED:
            return "Refused: this site's key is no longer enrolled, or its clock is 5 s ahead or 5 minutes behind."
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return f"Refused: the certificate of {self._address} is not from the invitation's CA, or not for that host."
        if isinstance(error, Lost):
            return "A message was lost on its way."
        return f"Cannot reach the coordinator at {self._address} ({f'HTTP {status}' if status else cause(error)})."
