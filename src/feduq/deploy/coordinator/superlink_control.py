"""A client of the running SuperLink's control API, which says which sites may connect and which are online."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
from flwr.proto.control_pb2 import ListNodesRequest, RegisterNodeRequest, UnregisterNodeRequest
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from feduq.deploy.flower_messages import Client, connect
from feduq.deploy.folders import HEADER, Access, FederationFolder


@dataclass(frozen=True)
class Presence:
    """A site's node id at the SuperLink, and the state of its connection."""

    node: int
    online: bool
    since: str  # changes whenever the site connects anew, and so may have lost a message


class Control:
    """A connection to the control API of the folder's SuperLink."""

    def __init__(self, folder: FederationFolder, access: Access) -> None:
        self.folder, self._access = folder, access
        self.client = self.connect(ControlHttpClient)

    def connect(self, kind: type[Client], *interceptors: Any) -> Client:
        """Make a client of that kind for the same SuperLink."""
        address, headers = f"127.0.0.1:{self._access.port}", {HEADER: self._access.password}
        return connect(kind, address, self.folder.invitation.ca, *interceptors, headers=headers)

    def sites(self) -> dict[str, Presence]:
        """Return the presence of each site that may connect, by name."""
        nodes = self.client.ListNodes(ListNodesRequest()).nodes_info
        return {
            node.name: Presence(node.node_id, node.status == "online", node.last_activated_at)
            for node in nodes
            if node.status != "unregistered"
        }

    def online(self) -> set[str]:
        return {name for name, site in self.sites().items() if site.online}

    def admit(self) -> None:
        """Register just the keys that the folder holds, and unregister any other.

        The SuperLink itself forgets everything when it stops.
        """
        nodes = self.client.ListNodes(ListNodesRequest()).nodes_info  # first, since another command may be enrolling
        wanted = {public_key_to_bytes(key): name for name, key in self.folder.enrolled().items()}
        for node in nodes:
            if node.status != "unregistered" and node.public_key not in wanted:
                self.client.UnregisterNode(UnregisterNodeRequest(node_id=node.node_id))
        for key in wanted.keys() - {node.public_key for node in nodes}:
            with suppress(httpx.HTTPStatusError):  # another command has just done it
                self.client.RegisterNode(RegisterNodeRequest(public_key=key, name=wanted[key]))


@contextmanager
def reached(folder: FederationFolder) -> Iterator[Control | None]:
    """Yield a connection to the folder's SuperLink, or None if its coordinator is not running.

    The certificate tells the SuperLink from whatever else may have taken its old port.
    """
    try:
        control = Control(folder, Access.read(folder.path))
    except FileNotFoundError:
        yield None
        return
    with control.client:
        try:
            control.sites()
        except httpx.TransportError:
            yield None
            return
        yield control
