"""Answering the coordinator's requests. Everything that leaves a site passes through `Site.respond`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feduq.config.settings import Settings
from feduq.data.labels import positions
from feduq.data.named_datasets import is_named
from feduq.deploy import wire
from feduq.deploy.folders import SiteFolder, alone
from feduq.deploy.site import request_validation
from feduq.deploy.site.audit_log import Audit, Kept
from feduq.deploy.site.connection import Connection
from feduq.deploy.site.data_access import SiteData, read_site_data
from feduq.deploy.site.epsilon_ceiling import Ceiling
from feduq.deploy.wire import SiteReply, SiteRequest
from feduq.errors import FeduqError, Refusal, cause, listing
from feduq.evaluation.tallies import tally
from feduq.experiment.calibrate import Calibrated
from feduq.federation.protocol import MeasureRequest, Setup, Statistic, TrainRequest
from feduq.federation.traffic import Cost
from feduq.inference.model_files import Record
from feduq.inference.prediction import joined
from feduq.inference.predictor import Predictor
from feduq.models.factories import Factory, bind, own_factory
from feduq.models.network import Network, choose_device
from feduq.models.posterior import Posterior
from feduq.progress import log
from feduq.worker.min_rows import SiteWorker
from feduq.worker.profiles import RAW_STATISTICS
from feduq.worker.statistics import STATISTICS


@dataclass(frozen=True)
class Policy:
    """What the site's own people decide. No request changes it."""

    train: str
    test: str | None
    models: tuple[str, ...]
    settings: Settings  # min_rows, the ceiling on ε, the device, and how the files are read


class Site:
    def __init__(self, folder: SiteFolder, policy: Policy) -> None:
        for source in filter(None, (policy.train, policy.test)):
            if not is_named(source) and not Path(source).exists():
                raise FeduqError(f"{source} does not exist.")
        self._policy, self._device = policy, choose_device(policy.settings.device)
        named = {request_validation.function_name(model): own_factory(model) for model in policy.models}
        self._allowed: Mapping[str, Factory] = {name: factory for name, factory in named.items() if factory}
        self._secret = folder.key.private_numbers().private_value.to_bytes(66)
        self._audit, self._kept = Audit(folder.path / "audit.jsonl"), Kept(folder.path / "kept")
        self._ceiling = Ceiling(folder.path, policy.settings)
        self._opened: tuple[object, SiteData, SiteWorker] | None = None
        self._built: tuple[Setup, Network] | None = None
        if policy.settings.target:
            self._read(policy.train, {})

    def respond(self, request: list[bytes] | Refusal) -> list[bytes]:
        ask = None
        try:
            if isinstance(request, Refusal):
                raise request
            ask = wire.decode(request, SiteRequest)
            if replayed := self._ceiling.replayed(ask):
                pieces = wire.encode(answer := wire.decode([replayed], SiteReply))
            else:
                self._ceiling.check(ask)
                pieces = wire.encode(answer := self._answer(ask))
                self._ceiling.remember(ask, pieces)
        except Exception as error:  # its text may quote a cell, so it stays here
            log.info(f"Refused a request: {error if isinstance(error, FeduqError) else cause(error)}")
            vague = "It could not do what was asked. The reason may quote its data, and so is only in its worker's log."
            answer = SiteReply(refusal=error.shareable if isinstance(error, Refusal) else vague)
            pieces = wire.encode(answer)
        try:
            self._audit.record(ask, answer, pieces)
        except OSError as error:
            log.info(f"Refused a request, since the audit log cannot be written: {error.strerror}.")
            return wire.encode(SiteReply(refusal="It cannot write its audit log."))
        return pieces

    def _answer(self, ask: SiteRequest) -> SiteReply:
        request = ask.train or ask.measure
        if request is None:
            self._kept.drop(ask.job)
            self._opened = self._built = None
            log.info("The job is done.")
            self._ceiling.report()
            return SiteReply()
        if isinstance(request, MeasureRequest) and request.statistic == "exam":
            return self._examine(ask, request)
        data, worker = self._open(ask)
        if withheld := self._too_few(data):
            return withheld
        if request.setup:
            data.check_open(feature.name for feature in request.setup.schema.features)
        if isinstance(request, MeasureRequest) and request.setup and request.setup.private:
            raise Refusal("A private run measures nothing.")
        worker.withheld.clear()
        if isinstance(request, TrainRequest):
            content: Any = self._train(ask, request, worker)
        else:
            content = self._measure(request, data, worker)
        return SiteReply(content or None, list(dict.fromkeys(worker.withheld)))

    def _train(self, ask: SiteRequest, request: TrainRequest, worker: SiteWorker) -> list[Statistic]:
        request_validation.check_training(request, ask.site, self._network(request.setup))
        request = request_validation.moved(request, self._device)
        worker.restore(request.run, self._kept.before(ask.job, request, self._device))
        parts = [
            {
                "member": job.member,
                "loss": reply.loss[place],
                "state": None if reply.state is None else reply.state[place],
                "variance": None if reply.variance is None else reply.variance[place],
            }
            for reply in worker.train(request)
            for place, job in enumerate(reply.assignments)
        ]
        self._ceiling.charge(ask)
        if not request.fetch:
            self._kept.write(ask.job, request, worker.kept(request.run))
        return parts

    def _measure(self, request: MeasureRequest, data: SiteData, worker: SiteWorker) -> Statistic:
        known: Mapping[str, Any] = STATISTICS if request.setup else RAW_STATISTICS
        if request.statistic not in known:
            raise Refusal("It knows no such statistic.")
        arguments = request_validation.checked_arguments(
            known[request.statistic], request.arguments, 2 if request.setup else 1
        )
        data.check_open(arguments.get("kinds", ()))
        if request.setup:
            request_validation.check_weights(arguments, self._network(request.setup), 2)
        ((_, statistic),) = worker.measure(
            replace(request, arguments=request_validation.moved(arguments, self._device))
        )
        if request.statistic == "profile":
            data.seal(statistic, self._secret)
        return statistic

    def _examine(self, ask: SiteRequest, request: MeasureRequest) -> SiteReply:
        if self._policy.test is None or request.setup is None:
            return SiteReply(withheld=["its figures, since its worker has no --test"])
        data, network = self._read(self._policy.test, ask.reading), self._network(request.setup)
        data.check_open(feature.name for feature in request.setup.schema.features)
        arguments = request_validation.checked_arguments(_exam, request.arguments, 3)
        request_validation.check_weights(arguments, network, 2)
        return self._too_few(data) or SiteReply(
            _exam(request.setup, network, data, **request_validation.moved(arguments, self._device))
        )

    def _too_few(self, data: SiteData) -> SiteReply | None:
        least = self._policy.settings.min_rows
        return SiteReply(withheld=[f"everything, over fewer than {least} rows"]) if len(data.rows) < least else None

    def _open(self, ask: SiteRequest) -> tuple[SiteData, SiteWorker]:
        """Each job reads the files anew, and so does one that is resumed."""
        key = ask.job, ask.site, ask.reading
        if (
            self._opened is None
            or self._opened[0] != key
            or (ask.measure and ask.measure.statistic in ("outline", "profile"))
        ):
            self._opened = None
            data = self._read(self._policy.train, ask.reading)
            if not self._kept.begin(ask.job, data.digest):
                raise Refusal("Its rows have changed since the job began. Undo that, or start the job again.")
            self._opened = (
                key,
                data,
                SiteWorker(ask.site, data.rows, self._network, self._policy.settings.min_rows),
            )
        return self._opened[1:]

    def _read(self, source: str, reading: Mapping[str, Any]) -> SiteData:
        data = read_site_data(source, reading, self._policy.settings)
        closed = listing((f"{name} ({reason})" for name, reason in data.closed.items()), 40)
        log.info(f"Read {len(data.rows):,} rows of {source}." + (f" Closed columns: {closed}." if closed else ""))
        return data

    def _network(self, setup: Setup) -> Network:
        if self._built is None or self._built[0] != setup:
            factory = bind(setup.model, request_validation.allowed_factory(setup, self._allowed), setup.schema)
            self._built = setup, Network(factory, setup.schema, self._device, setup.model.head)
        return self._built[1]


def _exam(
    setup: Setup, network: Network, data: SiteData, posterior: Posterior, calibrated: Calibrated, largest: float
) -> Statistic:
    rows, schema = data.rows, setup.schema
    schema.check(rows)
    predictor = Predictor(Record("", setup, {}, {}, 0, Cost()), network, posterior, calibrated, None, {})
    truth = rows.labels.astype(float) if schema.regression else positions(rows.labels, schema.classes)
    return tally(joined(predictor._predictions(rows, {}), len(rows)), truth, schema, calibrated.calibration, largest)


def work(folder: SiteFolder, policy: Policy) -> None:
    """Until it is interrupted."""
    with alone(folder.path / "worker.lock", f"A worker of {folder.path} runs already."):
        Connection(folder, Site(folder, policy).respond).serve()
