"""Answering the coordinator's requests. Everything that leaves a site passes through `Site.respond`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feduq.calibration.calibrate import Calibrated
from feduq.config.settings import Settings
from feduq.data.labels import positions
from feduq.data.named import is_named
from feduq.deploy import wire
from feduq.deploy.folders import SiteFolder, alone
from feduq.deploy.site import checks
from feduq.deploy.site.ceiling import Ceiling
from feduq.deploy.site.holdings import Holding, read_holding
from feduq.deploy.site.records import Audit, Kept
from feduq.deploy.site.uplink import Uplink
from feduq.deploy.wire import Answer, Ask
from feduq.errors import FeduqError, Refusal, cause, listing
from feduq.evaluation.tallies import tally
from feduq.federation.protocol import MeasureRequest, Setup, Statistic, TrainRequest
from feduq.federation.traffic import Cost
from feduq.models.factories import Factory, bind, own_factory
from feduq.models.network import Network, choose_device
from feduq.models.posterior import Posterior
from feduq.predictor.prediction import joined
from feduq.predictor.predictor import Predictor
from feduq.predictor.storage import Record
from feduq.progress import log
from feduq.worker.profiles import RAW_STATISTICS
from feduq.worker.statistics import STATISTICS
from feduq.worker.withholding import WithholdingWorker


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
        named = {checks.function_name(model): own_factory(model) for model in policy.models}
        self._allowed: Mapping[str, Factory] = {name: factory for name, factory in named.items() if factory}
        self._secret = folder.key.private_numbers().private_value.to_bytes(66)
        self._audit, self._kept = Audit(folder.path / "audit.jsonl"), Kept(folder.path / "kept")
        self._ceiling = Ceiling(folder.path, policy.settings)
        self._opened: tuple[object, Holding, WithholdingWorker] | None = None
        self._built: tuple[Setup, Network] | None = None
        if policy.settings.target:
            self._read(policy.train, {})

    def respond(self, request: list[bytes] | Refusal) -> list[bytes]:
        ask = None
        try:
            if isinstance(request, Refusal):
                raise request
            ask = wire.decode(request, Ask)
            if replayed := self._ceiling.replayed(ask):
                pieces = wire.encode(answer := wire.decode([replayed], Answer))
            else:
                self._ceiling.check(ask)
                pieces = wire.encode(answer := self._answer(ask))
                self._ceiling.remember(ask, pieces)
        except Exception as error:  # its text may quote a cell, so it stays here
            log.info(f"Refused a request: {error if isinstance(error, FeduqError) else cause(error)}")
            vague = "It could not do what was asked. The reason may quote its data, and so is only in its worker's log."
            answer = Answer(refusal=error.shareable if isinstance(error, Refusal) else vague)
            pieces = wire.encode(answer)
        try:
            self._audit.record(ask, answer, pieces)
        except OSError as error:
            log.info(f"Refused a request, since the audit log cannot be written: {error.strerror}.")
            return wire.encode(Answer(refusal="It cannot write its audit log."))
        return pieces

    def _answer(self, ask: Ask) -> Answer:
        request = ask.train or ask.measure
        if request is None:
            self._kept.drop(ask.job)
            self._opened = self._built = None
            log.info("The job is done.")
            self._ceiling.report()
            return Answer()
        if isinstance(request, MeasureRequest) and request.statistic == "exam":
            return self._examine(ask, request)
        holding, worker = self._open(ask)
        if withheld := self._too_few(holding):
            return withheld
        if request.setup:
            holding.check_open(feature.name for feature in request.setup.schema.features)
        if isinstance(request, MeasureRequest) and request.setup and request.setup.private:
            raise Refusal("A private run measures nothing.")
        worker.withheld.clear()
        if isinstance(request, TrainRequest):
            content: Any = self._train(ask, request, worker)
        else:
            content = self._measure(request, holding, worker)
        return Answer(content or None, list(dict.fromkeys(worker.withheld)))

    def _train(self, ask: Ask, request: TrainRequest, worker: WithholdingWorker) -> list[Statistic]:
        checks.check_training(request, ask.site, self._network(request.setup))
        request = checks.moved(request, self._device)
        worker.restore(request.run, self._kept.before(ask.job, request, self._device))
        parts = [
            {
                "member": job.member,
                "loss": reply.loss[place],
                "state": None if reply.state is None else reply.state[place],
                "variance": None if reply.variance is None else reply.variance[place],
            }
            for reply in worker.train(request)
            for place, job in enumerate(reply.jobs)
        ]
        self._ceiling.charge(ask)
        if not request.fetch:
            self._kept.write(ask.job, request, worker.kept(request.run))
        return parts

    def _measure(self, request: MeasureRequest, holding: Holding, worker: WithholdingWorker) -> Statistic:
        known: Mapping[str, Any] = STATISTICS if request.setup else RAW_STATISTICS
        if request.statistic not in known:
            raise Refusal("It knows no such statistic.")
        arguments = checks.checked_arguments(known[request.statistic], request.arguments, 2 if request.setup else 1)
        holding.check_open(arguments.get("kinds", ()))
        if request.setup:
            checks.check_weights(arguments, self._network(request.setup), 2)
        ((_, statistic),) = worker.measure(replace(request, arguments=checks.moved(arguments, self._device)))
        if request.statistic == "profile":
            holding.seal(statistic, self._secret)
        return statistic

    def _examine(self, ask: Ask, request: MeasureRequest) -> Answer:
        if self._policy.test is None or request.setup is None:
            return Answer(withheld=["its figures, since its worker has no --test"])
        holding, network = self._read(self._policy.test, ask.reading), self._network(request.setup)
        holding.check_open(feature.name for feature in request.setup.schema.features)
        arguments = checks.checked_arguments(_exam, request.arguments, 3)
        checks.check_weights(arguments, network, 2)
        return self._too_few(holding) or Answer(
            _exam(request.setup, network, holding, **checks.moved(arguments, self._device))
        )

    def _too_few(self, holding: Holding) -> Answer | None:
        least = self._policy.settings.min_rows
        return Answer(withheld=[f"everything, over fewer than {least} rows"]) if len(holding.rows) < least else None

    def _open(self, ask: Ask) -> tuple[Holding, WithholdingWorker]:
        """Each job reads the files anew, and so does one that is resumed."""
        key = ask.job, ask.site, ask.reading
        if (
            self._opened is None
            or self._opened[0] != key
            or (ask.measure and ask.measure.statistic in ("outline", "profile"))
        ):
            self._opened = None
            holding = self._read(self._policy.train, ask.reading)
            if not self._kept.begin(ask.job, holding.digest):
                raise Refusal("Its rows have changed since the job began. Undo that, or start the job again.")
            self._opened = (
                key,
                holding,
                WithholdingWorker(ask.site, holding.rows, self._network, self._policy.settings.min_rows),
            )
        return self._opened[1:]

    def _read(self, source: str, reading: Mapping[str, Any]) -> Holding:
        holding = read_holding(source, reading, self._policy.settings)
        closed = listing((f"{name} ({reason})" for name, reason in holding.closed.items()), 40)
        log.info(f"Read {len(holding.rows):,} rows of {source}." + (f" Closed columns: {closed}." if closed else ""))
        return holding

    def _network(self, setup: Setup) -> Network:
        if self._built is None or self._built[0] != setup:
            factory = bind(setup.model, checks.allowed_factory(setup, self._allowed), setup.schema)
            self._built = setup, Network(factory, setup.schema, self._device, setup.model.head)
        return self._built[1]


def _exam(
    setup: Setup, network: Network, holding: Holding, posterior: Posterior, calibrated: Calibrated, largest: float
) -> Statistic:
    rows, schema = holding.rows, setup.schema
    schema.check(rows)
    predictor = Predictor(Record("", setup, {}, {}, 0, Cost()), network, posterior, calibrated, None, {})
    truth = rows.labels.astype(float) if schema.regression else positions(rows.labels, schema.classes)
    return tally(joined(predictor._predictions(rows, {}), len(rows)), truth, schema, calibrated.calibration, largest)


def work(folder: SiteFolder, policy: Policy) -> None:
    """Until it is interrupted."""
    with alone(folder.path / "worker.lock", f"A worker of {folder.path} runs already."):
        Uplink(folder, Site(folder, policy).respond).serve()
