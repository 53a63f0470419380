"""The SuperLink's process: Flower's own behind a password. It notes contacts, and holds polls that would find nothing.

A call takes the SuperLink about 10 ms, whether or not it finds anything, so polls that come too early would take most
of its time. Holding only delays a call. Flower still authenticates it and answers it.
"""

import asyncio
import hmac
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.proto.message_pb2 import PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.superlink import extensions
from flwr.superlink.cli import flower_superlink
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from feduq.deploy.coordinator.activity import note_contact
from feduq.deploy.folders import HEADER, Access
from feduq.deploy.versions import VERSION_HEADER, Release

_SITE_WAIT = 5.0  # seconds
_JOB_WAIT = 0.25  # seconds; between its polls, the job sees to sites that have left or come back
_CONTACTS = ("/v1/fleet/activate-node", "/v1/fleet/send-node-heartbeat")
_POLLS: dict[str, Any] = {
    "/v1/fleet/pull-messages": PullMessagesRequest,
    "/v1/fleet/pull-object": PullObjectRequest,
    "/v1/runtime/pull-messages": PullAppMessagesRequest,
}


class PasswordCheck:
    """An ASGI middleware that refuses every call without the password, before any of its body is read."""

    def __init__(self, app: ASGIApp, password: str) -> None:
        self._app, self._password = app, password.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(HEADER.encode(), b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._password):
            await self._app(scope, receive, send)
        else:
            await Response(status_code=403, headers={"connection": "close"})(scope, receive, send)


class NotedContacts:
    """An ASGI middleware that notes a site's release when it connects and at each heartbeat."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noting(message: Message) -> None:
            if message.get("status") == 200:  # so Flower has checked the signature, and that the key is enrolled
                headers = Headers(scope=scope)
                key = b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])
                note_contact(Path(), key, Release.from_header(headers.get(VERSION_HEADER, "")))
            await send(message)

        await self._app(scope, receive, noting if scope.get("path") in _CONTACTS else send)


class HeldPolls:
    """An ASGI middleware that passes a poll on once it would find something, or has waited for a while."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._changed = app, asyncio.Condition()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # Each of Flower's middlewares starts tasks for each chunk of a body, so they get it as one.
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        if scope["path"] not in _POLLS:
            await self._app(scope, again, send)
            async with self._changed:
                self._changed.notify_all()
            return
        current = True
        with suppress(DecodeError):  # Flower refuses it
            current = await self._hold(
                _POLLS[scope["path"]].FromString(body), scope["app"].state.linkstate_factory.state()
            )
        await (self._app if current else Response(status_code=409))(scope, again, send)

    async def _hold(self, poll: Any, state: Any) -> bool:
        """Wait until the poll would find something in Flower's state.

        Return False if its site has connected anew meanwhile, since the old poll would take the new one's request.
        """
        if isinstance(poll, PullAppMessagesRequest):
            await self._until(lambda: all(_has_reply(state, name) for name in poll.message_ids), _JOB_WAIT)
            return True
        if (node := state.nodes.get(poll.node.node_id)) is None:
            return True
        since = node.last_activated_at

        def is_due() -> bool:
            if node.status != "online" or node.last_activated_at != since:
                return True
            if isinstance(poll, PullObjectRequest):
                return bool(state.object_store.get(poll.object_id) != b"")
            return _has_request(state, node.node_id)

        await self._until(is_due, _SITE_WAIT)
        return bool(node.last_activated_at == since)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(condition)


def _has_request(state: Any, node: int) -> bool:
    waiting = list(state.message_ins_store.values())  # other threads add to it
    return any(own.metadata.dst_node_id == node and not own.metadata.delivered_at for own in waiting)


def _has_reply(state: Any, request: str) -> bool:
    return request in state.message_ins_id_to_message_res_id or request not in state.message_ins_store


if __name__ == "__main__":
    check = Middleware(PasswordCheck, Access.read(Path()).password)
    extensions.get_middleware = lambda: (check, Middleware(NotedContacts), Middleware(HeldPolls))
    flower_superlink()
