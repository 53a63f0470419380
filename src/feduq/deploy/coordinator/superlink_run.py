"""One job's run on the SuperLink. The job's own process takes the part of Flower's ServerApp."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.control_pb2 import ListRunsRequest, StartRunRequest, StopRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    PushAppMessagesRequest,
    SendTaskHeartbeatRequest,
)
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from feduq.deploy.coordinator.superlink_control import Control, Presence, reached
from feduq.deploy.flower_messages import BUNDLE, Batch, Incoming, Lost, Outgoing
from feduq.deploy.folders import FederationFolder
from feduq.errors import FeduqError, Refusal, cause
from feduq.locks import exclusive

_ENCLOSED = 2**20  # bytes in a request's envelope. The link stores larger pieces once for all sites.


@dataclass
class PendingRequest:
    """A message that was sent to a site, and whose reply has not fully arrived."""

    id: str
    presence: Presence  # of the site, when it was sent
    max_bytes: int  # of the reply
    reply: Incoming | None = None


class FlowerRun:
    """A Flower run on the SuperLink, through which a job sends requests to sites and collects their replies.

    A thread sends heartbeats until `close` is called.
    """

    def __init__(self, control: Control, bundle: bytes = BUNDLE) -> None:
        self._control = control
        self._stop_runs()  # a job that was killed leaves its own
        self._run = control.client.StartRun(StartRunRequest(fab=Fab(content=bundle))).run_id
        with control.connect(RuntimeHttpClient) as client:
            token = client.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])).token
        self._client = control.connect(RuntimeHttpClient, RuntimeTokenHttpInterceptor(token))
        self._client.PullTaskInput(PullTaskInputRequest())
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def sites(self) -> dict[str, Presence]:
        return self._control.sites()

    def send(
        self, batches: Mapping[str, Batch], sites: Mapping[str, Presence], max_bytes: int
    ) -> dict[str, PendingRequest]:
        """Send each named site its encoded requests, without waiting for the replies."""
        outgoing, sent = Outgoing(self._run, SUPERLINK_NODE_ID), {}
        for name, batch in batches.items():
            sent[name] = PendingRequest(outgoing.add(batch, sites[name].node, _ENCLOSED), sites[name], max_bytes)
        if sent:
            request = PushAppMessagesRequest(messages_list=outgoing.envelopes, message_object_trees=outgoing.trees)
            outgoing.push(self._client, self._client.PushMessages(request))
        return sent

    def collect(self, requests: Mapping[str, PendingRequest]) -> dict[str, Batch | Refusal | None]:
        """Return, by site, the outcome of each pending request that has ended. The link waits briefly for them all.

        An outcome is the encoded replies, a `Refusal` if they cannot be accepted, or None if a message was lost.
        """
        names = {sent.id: name for name, sent in requests.items() if sent.reply is None}
        ended: dict[str, Batch | Refusal | None] = {}
        found = self._client.PullMessages(PullAppMessagesRequest(message_ids=names))
        for envelope, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            name = names.get(envelope.metadata.reply_to_message_id)
            reply = Incoming(envelope, tree, requests[name].max_bytes if name else 0)
            if name and not envelope.HasField("error"):
                requests[name].reply = reply
                continue
            reply.discard(self._client)
            if name and envelope.metadata.src_node_id == SUPERLINK_NODE_ID:
                ended[name] = None
            elif name:
                ended[name] = Refusal("It does not run feduq deploy worker.")
        for name, sent in requests.items():
            try:
                if sent.reply and (batch := sent.reply.pull(self._client)) is not None:
                    ended[name] = batch
            except Lost:
                ended[name] = None
            except Refusal as refusal:
                ended[name] = refusal
        return ended

    def close(self) -> None:
        self._closed.set()
        with suppress(httpx.HTTPError):
            self._stop_runs()
        self._client.close()

    def _stop_runs(self) -> None:
        for number, run in self._control.client.ListRuns(ListRunsRequest()).run_dict.items():
            if run.status.status != "finished":
                self._control.client.StopRun(StopRunRequest(run_id=number))

    def _beat(self) -> None:
        while not self._closed.wait(5):
            with suppress(httpx.HTTPError, RuntimeError):  # the job's next call reports a link that is gone
                self._client.SendTaskHeartbeat(SendTaskHeartbeatRequest())


@contextmanager
def linked(path: Path) -> Iterator[FlowerRun]:
    """Yield a `FlowerRun` for one job of the federation whose folder is `path`. Only one job may run at a time."""
    if sys.platform == "win32":
        raise FeduqError("A job across real sites runs at the coordinator, which needs Linux. On Windows, use WSL 2.")
    folder = FederationFolder(path)
    start = f"Start it with: feduq deploy coordinator {path}"
    with exclusive(path / "job.lock", f"Another job is using {path}. A federation runs one at a time.", patient=True):
        try:
            with reached(folder) as control:
                if control is None:
                    raise FeduqError(f"The coordinator of {path} is not running. {start}")
                control.admit()
                with closing(FlowerRun(control)) as link:
                    yield link
        except httpx.HTTPError as error:
            lost = f"The coordinator of {path} has stopped or dropped the job ({cause(error):.80})."
            raise FeduqError(f"{lost} Once it runs again, go on with --resume.") from error
