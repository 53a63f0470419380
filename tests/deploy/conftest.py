from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest

from feduq.config.settings import parse_settings
from feduq.deploy.coordinator import superlink_run
from feduq.deploy.coordinator.superlink_control import Presence
from feduq.deploy.folders import FederationFolder, SiteFolder
from feduq.deploy.roster import Roster
from feduq.deploy.site.policy import Policy
from feduq.deploy.site.request_handler import Site


class Nearby:
    """Real sites behind a link that is only a function call. `sent` is every byte that left them."""

    def __init__(self, home):
        self.home, self.members, self.sent = home, {}, bytearray()
        self.policies, self.messages = {}, 0  # to all sites at once
        self.restarts = Counter()
        self.off = set()  # the sites that are offline
        self.tamper = lambda name, request, reply: reply  # None for a site that stays silent
        FederationFolder.create(home / "fed", "localhost", 1, False)

    def add(self, name, data, test=None, models=(), backbones=(), approve=False, **settings):
        folder = SiteFolder.create(self.home / name, self.home / "fed/invitation.toml", True)
        self.policies[name] = Policy(
            str(data), test and str(test), models, parse_settings(settings), backbones, None, approve
        )
        self.members[name] = Site(folder, self.policies[name])

    def restart(self, name, **changes):
        self.restarts[name] += 1
        self.policies[name] = replace(self.policies[name], **changes)
        self.members[name] = Site(SiteFolder(self.home / name), self.policies[name])

    def agree_on_roster(self, pin=True):
        roster = Roster.of({name: SiteFolder(self.home / name).key.public_key() for name in self.members})
        (self.home / "fed/roster.toml").write_bytes(roster.text())
        for name in list(self.members) if pin else ():
            self.restart(name, roster=roster)
        return roster

    def sites(self):
        return {
            name: Presence(node, name not in self.off, str(self.restarts[name]))
            for node, name in enumerate(self.members)
        }

    def send(self, batches, sites, most):
        self.messages += bool(batches)
        return {
            name: superlink_run.PendingRequest("", sites[name], most, self.answer(name, batch, most))
            for name, batch in batches.items()
        }

    def answer(self, name, batch, most):
        replies = []
        for pieces in batch:
            reply = self.members[name].respond(pieces)
            self.sent += b"".join(reply)
            assert sum(map(len, reply)) <= most
            replies.append(self.tamper(name, pieces, reply))
        return replies if all(replies) else None

    def collect(self, requests):
        return {name: sent.reply for name, sent in requests.items() if sent.reply}


@pytest.fixture
def nearby(tmp_path, monkeypatch):
    made = Nearby(tmp_path)
    monkeypatch.setattr(superlink_run, "linked", lambda path: nullcontext(made))
    return made
