"""Secure aggregation at a site: how it masks a reply, and what it refuses once it has a roster.

A mask must never cover two values, or their difference would show. So a request that comes again gets the stored reply,
and is refused if that is gone. Key and record share one file, so the key cannot outlast its record.
"""

from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from torch import Tensor

from feduq.atomic_write import sync, write_whole
from feduq.deploy import masks, wire
from feduq.deploy.roster import Roster
from feduq.deploy.site.kept_state import KeptState
from feduq.deploy.wire import SiteRequest
from feduq.errors import FeduqError, Refusal, cause, listing
from feduq.federation.fixed_point import to_words, word_count
from feduq.federation.protocol import Assignment
from feduq.progress import log

_KEY = 32  # bytes


class JobKey:
    """Keeps the key in the job's folder, followed by the digest of each answered request, and the last reply."""

    def __init__(self, folder: Path) -> None:
        self._path, self._reply = folder / "mask.key", folder / "masked-reply"
        if not self._path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)
            write_whole(self._path, X25519PrivateKey.generate().private_bytes_raw())
        content = self._path.read_bytes()
        self.key, self._answered = X25519PrivateKey.from_private_bytes(content[:_KEY]), content[_KEY:]

    def stored(self, digest: bytes) -> Tensor | None:
        """Return the reply that was sent for the request with this digest, or None if there has been none."""
        if digest not in self._answered:
            return None
        content = self._reply.read_bytes() if self._reply.exists() else b""
        if not content.startswith(digest):
            raise Refusal("It has answered this request before and no longer has that reply. It never answers anew.")
        return torch.frombuffer(bytearray(content), dtype=torch.int64, offset=len(digest))

    def store(self, digest: bytes, reply: Tensor) -> None:
        """Put the reply and its digest on the disk. Call it before the reply leaves."""
        write_whole(self._reply, digest + reply.numpy().tobytes())
        with self._path.open("ab") as file:
            file.write(digest)
            file.flush()
            sync(file.fileno())


# Takes a request with the site's name in it, and the digest to keep beside the state that it leaves. It raises what may
# be refused openly. Else it returns an example of the reply, and the function that computes the reply from the rows.
Prepare = Callable[[SiteRequest, bytes], tuple[Any, Callable[[], Any]]]


class Masker:
    """Masks a site's replies. With a `pinned` roster it takes no other, and lets only public replies go unmasked."""

    def __init__(self, identity: EllipticCurvePrivateKey, pinned: Roster | None, kept: KeptState) -> None:
        self._identity, self._pinned, self._kept = identity, pinned, kept
        self._pairs: tuple[object, dict[str, bytes]] = None, {}  # the secrets, and what they were made from
        self._name = pinned and pinned.name_of(identity.public_key())
        if pinned and not self._name:
            raise FeduqError("The roster does not have this site's key. Ask the coordinator for a new one.")
        if pinned:
            log.info(f"This site is {self._name}, and sends only masked sums over: {', '.join(pinned.sites)}.")
            log.info(f"Fingerprint of the roster: {pinned.fingerprint}\nCompare it with each of the other sites.")

    def check_unmasked(self, request: SiteRequest) -> None:
        """Refuse a request without masks that asks a site with a roster for more than names and row counts."""
        if self._pinned is None or request.masking:
            return
        if not request.public:
            raise Refusal("It has a roster, and so sends only masked sums over all sites in it. Pass --secure.")
        if request.site != self._name:
            raise Refusal(f"In its roster it is named {self._name}.")

    def reply(self, request: SiteRequest, prepare: Prepare) -> masks.SignedKey | Tensor:
        """Return the site's signed key, or its masked words, for a request that has `masking`."""
        assert request.masking
        roster, signed, job = request.masking.roster, request.masking.keys, request.job
        name = self._name_in(roster)
        own = JobKey(self._kept.home(job))
        if not (request.train or request.measure):
            if self._pinned is None:
                log.info(
                    f"Masking over the coordinator's roster, {roster.fingerprint}. To make that binding, see "
                    "docs/secure-aggregation.md."
                )
            return masks.sign(own.key, self._identity, job, roster)
        if self._pairs[0] != (source := (own.key.private_bytes_raw(), signed, job, roster)):
            self._pairs = source, masks.pair_secrets(name, own.key, signed, job, roster)
        # An update also depends on the momentum that earlier rounds have left, and so on their requests.
        before = self._kept.digest_before(job, request.train) if request.train else b""
        digest = sha256(before + wire.digest(request)).digest()
        if (stored := own.stored(digest)) is not None:
            return stored
        like, compute = prepare(_addressed(request, name), digest)
        try:
            words = to_words(compute(), like, len(roster.sites))
        except Exception as error:  # an open refusal would let the coordinator search for the value that causes it
            log.info(f"Sent noise in place of its part: {error if isinstance(error, FeduqError) else cause(error)}")
            words = None
        reply = masks.masked(words, word_count(like), name, self._pairs[1], job, digest)
        own.store(digest, reply)
        return reply

    def _name_in(self, roster: Roster) -> str:
        """Return the site's name in the request's roster, or refuse that roster."""
        if self._pinned and (lacking := sorted(self._pinned.sites.keys() - roster.sites.keys())):
            raise Refusal(
                f"Its roster is {self._pinned.fingerprint}, and the request leaves out {listing(lacking)}. Two sums "
                "that differ by a site give that site away. Take all its sites, or agree on a new roster."
            )
        if self._pinned and roster != self._pinned:
            raise Refusal(
                f"Its roster is {self._pinned.fingerprint}, and the request's is {roster.fingerprint}. Agree on one, "
                "and start every worker with it."
            )
        if not (name := self._name or roster.name_of(self._identity.public_key())):
            raise Refusal("The roster does not have its key.")
        return name


def _addressed(request: SiteRequest, name: str) -> SiteRequest:
    """Return a request that is the same for all sites as one to this site. Only plain averaging can be masked."""
    train = request.train
    if request.site:
        raise Refusal("A masked request names no site.")
    if train:
        plain = all(own == Assignment("", own.member, own.member) for own in train.assignments)
        if not plain or train.fetch or train.plan.sync_threshold is not None:
            raise Refusal("In a masked round, every site trains every member and uploads it.")
        train = replace(train, assignments=tuple(own._replace(worker=name) for own in train.assignments))
    return replace(request, site=name, train=train)
