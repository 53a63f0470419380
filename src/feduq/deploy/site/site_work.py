"""A site's work on its rows: building the network, training, and computing statistics."""

import hmac
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from torch import Tensor

from feduq.config.settings import Settings
from feduq.data.named_datasets import is_named
from feduq.deploy.frozen_weights import map_states, with_frozen_weights
from feduq.deploy.large_tensors import HeldTensors
from feduq.deploy.site import received_models
from feduq.deploy.site.approvals import check_columns
from feduq.deploy.site.data_access import SiteData, asked_settings
from feduq.deploy.site.epsilon_ceiling import Ceiling
from feduq.deploy.site.kept_state import KeptState
from feduq.deploy.site.opened_rows import Opened, OpenedRows
from feduq.deploy.site.pinned_limits import check_job, open_reply
from feduq.deploy.site.pinned_split import PinnedSplit
from feduq.deploy.site.policy import Policy
from feduq.deploy.site.request_validation import (
    allowed_factory,
    check_backbone,
    check_state,
    check_training,
    decode_query,
)
from feduq.deploy.wire import SiteReply, SiteRequest, Upload
from feduq.errors import FeduqError, Refusal
from feduq.federation.fixed_point import word_count
from feduq.federation.protocol import LARGEST_MESSAGE, Setup, TrainReply, TrainRequest
from feduq.federation.queries import Query, Statistic
from feduq.federation.summed_workers import UpdateSums, member_key
from feduq.models.factories import Factory, function_name, own_factory
from feduq.models.network import Network, choose_device, network_on
from feduq.models.weight_layout import State, checksum
from feduq.pretrained.backbone import open_backbone
from feduq.progress import log
from feduq.statistics.counts import MemberRows
from feduq.statistics.evaluation_sums import TestFileRows
from feduq.statistics.profiles import Profile
from feduq.statistics.second_moments import FoldSums
from feduq.statistics.site_comparison import Differences
from feduq.statistics.window_sums import WindowSums
from feduq.worker.pinned_worker import PinnedWorker
from feduq.worker.site_worker import SiteWorker


class SiteWork:
    """Carries out requests on a site's rows. What it returns has not left the site yet."""

    def __init__(
        self, policy: Policy, secret: bytes, kept: KeptState, ceiling: Ceiling, split: PinnedSplit | None
    ) -> None:
        for source in filter(None, (policy.train, policy.test)):
            if not is_named(source) and not Path(source).exists():
                raise FeduqError(f"{source} does not exist.")
        self._policy, device = policy, choose_device(policy.settings.device)
        self._secret, self._kept, self._ceiling, self._split = secret, kept, ceiling, split
        named = {function_name(model): own_factory(model) for model in policy.models}
        self._allowed: Mapping[str, Factory] = {name: factory for name, factory in named.items() if factory}
        self._backbones = {open_backbone(name, str(device), download=False).checksum for name in policy.backbones}
        self.rows = OpenedRows(policy, secret, kept, split, self._network)
        self._built: tuple[Setup, Network] | None = None
        self._frozen: dict[bytes, Tensor] = {}  # the frozen weights that it has for that network, by checksum
        self._held, self._withheld, self._logged = HeldTensors(), list[str](), set[str]()
        if policy.settings.target:
            self.rows.read({})

    def unmasked(self, request: SiteRequest) -> SiteReply:
        """Return the site's own updates or statistic, without what stands for too few rows."""
        operation: Any = self._operation(request)
        if isinstance(operation, TestFileRows):
            return SiteReply(self.rows.in_test_file(request))
        if (opened := self._open(request, operation)) is None:
            return SiteReply(withheld=_lacking(request))
        data, worker = opened.data, opened.clear
        if len(data.rows) < worker.min_rows and not self._policy.roster:
            return SiteReply(withheld=[f"everything, over fewer than {worker.min_rows} rows"])
        operation = self._checked(request, operation, data, worker)
        if self._policy.roster and request.measure and operation.has_min_rows:
            operation = replace(operation, min_rows=Settings().min_rows)  # rising thresholds would count each name
        worker.withheld.clear()
        if isinstance(operation, TrainRequest):
            content: Any = [
                Upload(
                    assignment.member,
                    reply.loss[place],
                    reply.update and reply.update[place],
                    None if reply.variance is None else reply.variance[place],
                )
                for reply in self._train(request, operation, worker)
                for place, assignment in enumerate(reply.assignments)
            ] or None
        else:
            content = self._measure(request, operation, opened, worker)
            if self._split:
                content = open_reply(operation, content, data.rows, asked_settings(request.reading))
        return SiteReply(content, [] if self._split else list(dict.fromkeys(worker.withheld)))

    def terms_of_sum(self, request: SiteRequest, digest: bytes) -> tuple[Any, Callable[[], Any]]:
        """Check a masked request, and return an example of the reply and the function that computes it."""
        operation = self._operation(request)
        if (
            not isinstance(operation, TrainRequest | Statistic)
            or request.public
            or getattr(operation, "row_set", "") == "left_out"
        ):
            raise Refusal("That query is no sum.")
        if (opened := self._open(request, operation)) is None:
            if (self._split and not request.held_back) or request.setup is None:
                raise Refusal("Its worker has no --test, and a masked sum needs every site of the roster.")
            network = self._network(request.setup)
            nothing = self._with_weights(operation, network, request.frozen).zero(network)
            self._withheld = _lacking(request)
            return nothing, lambda: nothing
        data, worker = opened.data, opened.masked
        self._withheld = worker.withheld
        worker.withheld.clear()
        operation, setup = self._checked(request, operation, data, worker), request.setup
        if isinstance(operation, TrainRequest):
            zero = UpdateSums.zero(operation, self._network(operation.setup))
            like: Any = {member_key(own.member): zero for own in operation.assignments}
            compute = partial(self._weighted_updates, request, operation, worker, like, digest)
        else:
            like = operation.zero(setup and self._network(setup))
            compute = partial(self._measure, request, operation, opened, worker)
        if word_count(like) > LARGEST_MESSAGE // 8:
            raise Refusal(f"Its masked reply would have more than {LARGEST_MESSAGE:,} bytes.")
        if self._split:
            check_job(request, self._kept, len(data.rows), self._policy.settings)
        return like, compute if len(data.rows) >= worker.min_rows else lambda: like

    def withheld_from_sum(self) -> list[str]:
        """Return what the last masked reply has withheld. A site with a roster says so only in its own log."""
        withheld, self._withheld = list(dict.fromkeys(self._withheld)), []
        for what in withheld if self._split else ():
            if what not in self._logged:
                self._logged.add(what)
                log.info(f"Withheld {what}.")
        return [] if self._split else withheld

    def keep_model(self, request: SiteRequest, stage: Path, models: Path) -> None:
        """Move the job's model from `stage` into `models`, with a hash of the rows that trained it.

        It gets none if they are no longer open, nor in a private job, since a hash has no noise.
        """
        rows = lots = None
        opened, setup = self.rows.still_open(request), self._built and self._built[0]
        if opened and setup and not (setup.private or request.terms.epsilon or self._policy.settings.epsilon):
            rows, worker = opened.data.rows, opened.masked
            lots = worker.lots(setup.holdout) if isinstance(worker, PinnedWorker) else None
        received_models.keep(stage, models, self._policy, request.site, rows, lots)

    def drop_tensors(self) -> None:
        """Free the large tensors that queries have brought."""
        self._held.clear()

    def close(self) -> None:
        """Free the rows, the network and the tensors of a job that is done."""
        self.rows.close()
        self._built = None
        self._logged.clear()
        self.drop_tensors()

    def _operation(self, request: SiteRequest) -> TrainRequest | Query[Any]:
        if request.terms.describes and request.setup:
            raise Refusal("A job that describes its rows runs no model on them.")
        if request.train:
            self.drop_tensors()
            return request.train
        assert request.measure
        return decode_query(self._held.completed(request.measure, request.part))

    def _checked(self, request: SiteRequest, operation: Any, data: SiteData, worker: SiteWorker) -> Any:
        """Refuse what the request may not ask for. Return the operation with its weights complete."""
        setup = request.setup
        if isinstance(operation, TrainRequest):
            check_training(operation, request.site)
            columns: tuple[str, ...] = ()
        else:
            if operation.needs_masks and not request.masking:
                raise Refusal("It answers that query only under masks.")
            data.check_open(columns := tuple(operation.reads_columns))
            if isinstance(operation, WindowSums):
                data.check_readable(operation.encoder)
            if setup and setup.private and operation.row_set != "test" and not operation.noisy:
                raise Refusal("A private run measures nothing without noise.")
        if self._policy.approve:
            check_columns(request, (*columns, *(setup.schema.encoder.columns if setup else ())))
        if setup:
            self._ceiling.check_fits(request, _split_name(worker, setup), self._policy.approve)
            data.check_readable(setup.schema.encoder)
            if isinstance(operation, TrainRequest) or operation.row_set != "test":
                self._check_unit(request, setup, data, worker, _folds(operation))
            operation = self._with_weights(operation, self._network(setup), request.frozen)
        return operation

    def _check_unit(self, request: SiteRequest, setup: Setup, data: SiteData, worker: SiteWorker, folds: int) -> None:
        """Refuse a unit of the split that the site does not allow. With a roster, pin it and the `folds`."""
        holdout, roster = setup.holdout, self._policy.roster
        if setup.private and (holdout.by != "row" or holdout.group):
            raise Refusal("A private run holds its rows out at random.")
        if holdout.clock:
            data.check_open([holdout.clock.column])
            check_columns(request, [holdout.clock.column])
        if self._split and roster and isinstance(worker, PinnedWorker) and holdout.share and not setup.private:
            worker.clock = self._split.pin_unit(holdout, request.reading, request.site, roster.sites, folds)

    def _with_weights(self, operation: Any, network: Network, enclosed: list[Tensor]) -> Any:
        """Return the training request or query with each of its states completed, checked and on the device."""
        self._frozen |= {checksum(weights): weights.to(network.device) for weights in enclosed}

        def accept(state: State) -> State:
            state = with_frozen_weights(state, self._frozen)
            check_state(state, network, 1 if isinstance(operation, TrainRequest) else 2)
            return state.to(network.device)

        return map_states(operation, accept)

    def _measure(self, request: SiteRequest, query: Query[Any], opened: Opened, worker: SiteWorker) -> Any:
        setup = request.setup
        if setup and query.row_set == "test":
            setup.schema.check(opened.data.rows, strict=False)
        (reply,) = worker.by_worker(query, setup).values()
        if setup:
            self._ceiling.charge(request, _split_name(worker, setup))
        if isinstance(reply, Differences):
            for found in vars(reply).values():
                for name, what in found.items():
                    where, what = name or "the target", what.removeprefix("it ")
                    log.info(f"This site differs from the others in {where}: it {what}.")
            return Differences({}, {}, {}) if self._split else reply.without_figures()
        if isinstance(reply, Profile):  # a plain hash would confirm a guess at the rows
            # Two hashes that are equal would also tell that no row has the labels in which `positive` differs.
            positive = request.reading.get("positive") if self._policy.roster else None
            hashed = hmac.new(self._secret, f"{opened.name}{positive or ''}".encode(), "sha256")
            return replace(reply, fingerprint=hashed.hexdigest()[:16])
        return reply

    def _train(
        self, request: SiteRequest, train: TrainRequest, worker: SiteWorker, digest: bytes = b""
    ) -> list[TrainReply]:
        """Run the assignments from the state kept before this round, charge their privacy and keep the new state."""
        worker.restore(train.run, self._kept.before(request.job, train, self._network(train.setup).device))
        replies = list(worker.train(train))
        self._ceiling.charge(request, _split_name(worker, train.setup))
        if not train.fetch:
            self._kept.write(request.job, train, worker.kept(train.run), digest)
        return replies

    def _weighted_updates(
        self, request: SiteRequest, train: TrainRequest, worker: SiteWorker, zeros: dict[str, UpdateSums], digest: bytes
    ) -> dict[str, UpdateSums]:
        """Train, and return the site's terms of each member's sums. With too few rows to train on, they are zeros."""
        assert request.masking
        rows = {own: worker.weight(train, own) for own in train.assignments}
        if not (able := tuple(own for own in rows if rows[own] >= self._network(train.setup).least_rows)):
            self._kept.write(request.job, train, {}, digest)
            return zeros
        weights = rows if request.masking.by_size else dict.fromkeys(rows, 1)
        return zeros | {
            member_key(own.member): UpdateSums.of(reply, row, train.starts[own.member], weights[own])
            for reply in self._train(request, replace(train, assignments=able), worker, digest)
            for row, own in enumerate(reply.assignments)
        }

    def _open(self, request: SiteRequest, operation: TrainRequest | Query[Any]) -> Opened | None:
        """Return the rows that a request is about with their workers, or None for test rows that the site lacks."""
        if isinstance(operation, Query) and operation.row_set == "test":
            return self.rows.test(request)
        return self.rows.training(request, anew=isinstance(operation, Query) and operation.begins_job)

    def _network(self, setup: Setup) -> Network:
        if self._built is None or self._built[0] != setup:
            check_backbone(setup, self._backbones)
            factory = allowed_factory(setup, self._allowed)
            network = network_on(self._policy.settings.device, setup.model, factory, setup.schema)
            own = network.sample_state.frozen
            self._built, self._frozen = (setup, network), {checksum(own): own}
        return self._built[1]


def _lacking(request: SiteRequest) -> list[str]:
    """Return what a site without test rows has withheld. Who holds none back, the job knows from the row counts."""
    return [] if request.held_back else ["its figures, since its worker has no --test"]


def _folds(operation: TrainRequest | Query[Any]) -> int:
    """Return the number of folds that the operation deals the rows into, or 0."""
    if isinstance(operation, TrainRequest):
        return operation.plan.cross_folds
    if isinstance(operation, MemberRows):
        return operation.folds
    posterior = getattr(operation, "posterior", None)
    return len(posterior.folds) if posterior is not None and (posterior.cross or isinstance(operation, FoldSums)) else 0


def _split_name(worker: SiteWorker, setup: Setup) -> str:
    """Return a name for the set-up's choice of held-out rows, which does not give them away."""
    return sha256(worker.split_key(setup.holdout).encode()).hexdigest()[:16]
