"""A site's handling of the coordinator's requests. Everything that leaves a site passes through `Site.respond`."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from feduq.config.settings import Settings
from feduq.data.named_datasets import is_named
from feduq.deploy import wire
from feduq.deploy.folders import SiteFolder
from feduq.deploy.frozen_weights import FrozenWeightsMissing, map_states, with_frozen_weights
from feduq.deploy.site.audit_log import AuditLog
from feduq.deploy.site.connection import Connection
from feduq.deploy.site.data_access import SiteData, read_site_data
from feduq.deploy.site.epsilon_ceiling import Ceiling
from feduq.deploy.site.kept_state import KeptState
from feduq.deploy.site.request_validation import (
    allowed_factory,
    check_backbone,
    check_state,
    check_training,
    decode_query,
)
from feduq.deploy.wire import SiteReply, SiteRequest, Upload
from feduq.errors import FeduqError, Refusal, cause, listing
from feduq.federation.protocol import Setup, TrainRequest
from feduq.federation.queries import Query
from feduq.locks import exclusive
from feduq.models.factories import Factory, function_name, own_factory
from feduq.models.network import Network, choose_device
from feduq.models.weight_layout import State, checksum
from feduq.pretrained.backbone import open_backbone
from feduq.progress import log
from feduq.statistics.data_profile import DataProfile, Profile
from feduq.statistics.input_format import PublicFacts
from feduq.worker.site_worker import SiteWorker


@dataclass(frozen=True)
class Policy:
    """The data, models and settings that a site's own people choose. No request changes them."""

    train: str
    test: str | None
    models: tuple[str, ...]
    settings: Settings  # min_rows, the ceiling on ε, the device, and how the files are read
    backbones: tuple[str, ...] = ()


class Site:
    """A real site, which checks each request against its policy, carries it out and records it in the audit log."""

    def __init__(self, folder: SiteFolder, policy: Policy) -> None:
        for source in filter(None, (policy.train, policy.test)):
            if not is_named(source) and not Path(source).exists():
                raise FeduqError(f"{source} does not exist.")
        self._policy, self._device = policy, choose_device(policy.settings.device)
        named = {function_name(model): own_factory(model) for model in policy.models}
        self._allowed: Mapping[str, Factory] = {name: factory for name, factory in named.items() if factory}
        self._backbones = {open_backbone(name, str(self._device), download=False).checksum for name in policy.backbones}
        self._secret = folder.key.private_numbers().private_value.to_bytes(66)
        self._audit, self._kept = AuditLog(folder.path / "audit.jsonl"), KeptState(folder.path / "kept")
        self._ceiling = Ceiling(folder.path, policy.settings)
        self._opened: tuple[object, SiteData, SiteWorker] | None = None
        self._built: tuple[Setup, Network] | None = None
        self._frozen: dict[bytes, Tensor] = {}  # the frozen weights that it has for that network, by checksum
        if policy.settings.target:
            self._read(policy.train, {})

    def respond(self, received: list[bytes] | Refusal) -> list[bytes]:
        """Return the encoded reply to an encoded request, or to the `Refusal` with which receiving it failed.

        Any error becomes a refusal in the reply. No result leaves unless the audit log has recorded it.
        """
        request = None
        try:
            if isinstance(received, Refusal):
                raise received
            request = wire.decode(received, SiteRequest)
            if replayed := self._ceiling.replayed(request):
                pieces = wire.encode(reply := wire.decode([replayed], SiteReply))
            else:
                self._ceiling.check(request)
                pieces = wire.encode(reply := self._reply_to(request))
                self._ceiling.remember(request, pieces)
        except FrozenWeightsMissing:
            pieces = wire.encode(reply := SiteReply(lacks_frozen=True))
        except Exception as error:  # its text may quote a cell, so it stays here
            log.info(f"Refused a request: {error if isinstance(error, FeduqError) else cause(error)}")
            vague = "It could not do what was asked. The reason may quote its data, and so is only in its worker's log."
            reply = SiteReply(refusal=error.shareable if isinstance(error, Refusal) else vague)
            pieces = wire.encode(reply)
        try:
            self._audit.record(request, reply, pieces)
        except OSError as error:
            log.info(f"Refused a request, since the audit log cannot be written: {error.strerror}.")
            return wire.encode(SiteReply(refusal="It cannot write its audit log."))
        return pieces

    def _reply_to(self, request: SiteRequest) -> SiteReply:
        operation = request.train or request.measure
        if operation is None:
            self._kept.drop(request.job)
            self._opened = self._built = None
            log.info("The job is done.")
            self._ceiling.report()
            return SiteReply()
        query = operation if isinstance(operation, TrainRequest) else decode_query(operation)
        if (opened := self._open(request, query)) is None:
            return SiteReply(withheld=["its figures, since its worker has no --test"])
        data, worker = opened
        if len(data.rows) < worker.min_rows:
            return SiteReply(withheld=[f"everything, over fewer than {worker.min_rows} rows"])
        if operation.setup:
            data.check_readable(operation.setup.schema.encoder)
            query = self._with_weights(query, self._network(operation.setup), request.frozen)
        worker.withheld.clear()
        if isinstance(query, TrainRequest):
            content: Any = self._train(request, query, worker) or None
        else:
            content = self._measure(query, operation.setup, data, worker)
        return SiteReply(content, list(dict.fromkeys(worker.withheld)))

    def _with_weights(self, operation: Any, network: Network, enclosed: list[Tensor]) -> Any:
        """Return the training request or query with each of its states completed, checked and on the device."""
        self._frozen |= {checksum(weights): weights.to(self._device) for weights in enclosed}

        def accept(state: State) -> State:
            state = with_frozen_weights(state, self._frozen)
            check_state(state, network, 1 if isinstance(operation, TrainRequest) else 2)
            return state.to(self._device)

        return map_states(operation, accept)

    def _measure(self, query: Query[Any], setup: Setup | None, data: SiteData, worker: SiteWorker) -> Any:
        data.check_open(query.reads_columns)
        if setup:
            if query.row_set == "test":
                setup.schema.check(data.rows)
            elif setup.private:
                raise Refusal("A private run measures nothing.")
        (reply,) = worker.by_worker(query, setup).values()
        if isinstance(reply, Profile):  # a plain hash would confirm a guess at the rows
            return replace(reply, fingerprint=hmac.new(self._secret, data.digest.encode(), "sha256").hexdigest()[:16])
        return reply

    def _train(self, request: SiteRequest, train: TrainRequest, worker: SiteWorker) -> list[Upload]:
        """Run the assignments from the state kept before this round, charge their privacy and keep the new state."""
        check_training(train, request.site)
        worker.restore(train.run, self._kept.before(request.job, train, self._device))
        parts = [
            Upload(
                assignment.member,
                reply.loss[place],
                reply.update and reply.update[place],
                None if reply.variance is None else reply.variance[place],
            )
            for reply in worker.train(train)
            for place, assignment in enumerate(reply.assignments)
        ]
        self._ceiling.charge(request)
        if not train.fetch:
            self._kept.write(request.job, train, worker.kept(train.run))
        return parts

    def _open(self, request: SiteRequest, operation: TrainRequest | Query[Any]) -> tuple[SiteData, SiteWorker] | None:
        """Return the rows that a request is about and a worker on them, or None for test rows that the site lacks.

        Each job reads the rows anew.
        """

        def opened(source: str) -> tuple[SiteData, SiteWorker]:
            data = self._read(source, request.reading)
            return data, SiteWorker(request.site, data.rows, self._network, self._policy.settings.min_rows, data.closed)

        if isinstance(operation, Query) and operation.row_set == "test":
            return opened(self._policy.test) if self._policy.test else None
        key = request.job, request.site, request.reading
        if self._opened is None or self._opened[0] != key or isinstance(operation, DataProfile | PublicFacts):
            self._opened = None
            data, worker = opened(self._policy.train)
            if not self._kept.begin(request.job, data.digest):
                raise Refusal("Its rows have changed since the job began. Undo that, or start the job again.")
            self._opened = key, data, worker
        return self._opened[1:]

    def _read(self, source: str, reading: Mapping[str, Any]) -> SiteData:
        data = read_site_data(source, reading, self._policy.settings, training=source == self._policy.train)
        closed = listing((f"{name} ({reason})" for name, reason in data.closed.items()), 40)
        log.info(f"Read {len(data.rows):,} rows of {source}." + (f" Closed columns: {closed}." if closed else ""))
        return data

    def _network(self, setup: Setup) -> Network:
        if self._built is None or self._built[0] != setup:
            check_backbone(setup, self._backbones)
            network = Network(setup.model, allowed_factory(setup, self._allowed), setup.schema, self._device)
            own = network.sample_state.frozen
            self._built, self._frozen = (setup, network), {checksum(own): own}
        return self._built[1]


def work(folder: SiteFolder, policy: Policy) -> None:
    """Connect to the coordinator and reply to its requests, until the process is interrupted."""
    with exclusive(folder.path / "worker.lock", f"A worker of {folder.path} runs already."):
        Connection(folder, Site(folder, policy).respond).serve()
