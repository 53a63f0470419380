from contextlib import nullcontext

import pytest

from feduq.config.settings import parse_settings
from feduq.deploy.coordinator import superlink_run
from feduq.deploy.coordinator.superlink_control import Presence
from feduq.deploy.folders import FederationFolder, SiteFolder
from feduq.deploy.site.request_handler import Policy, Site


class Nearby:
    """Real sites behind a link that is only a function call. `sent` is every byte that left them."""

    def __init__(self, home):
        self.home, self.members, self.sent = home, {}, b""
        self.off = set()  # the sites that are offline
        self.tamper = lambda name, request, reply: reply  # None for a site that stays silent
        FederationFolder.create(home / "fed", "localhost", 1, False)

    def add(self, name, data, test=None, models=(), backbones=(), **settings):
        folder = SiteFolder.create(self.home / name, self.home / "fed/invitation.toml", True)
        self.members[name] = Site(
            folder, Policy(str(data), test and str(test), models, parse_settings(settings), backbones)
        )

    def sites(self):
        return {name: Presence(node, name not in self.off, "") for node, name in enumerate(self.members)}

    def send(self, pieces, presence, most):
        name = list(self.members)[presence.node]
        reply = self.members[name].respond(pieces)
        self.sent += b"".join(reply)
        assert sum(map(len, reply)) <= most
        return superlink_run.PendingRequest("", presence, most, self.tamper(name, pieces, reply))

    def collect(self, requests):
        return {name: sent.reply for name, sent in requests.items() if sent.reply}


@pytest.fixture
def nearby(tmp_path, monkeypatch):
    made = Nearby(tmp_path)
    monkeypatch.setattr(superlink_run, "linked", lambda path: nullcontext(made))
    return made
