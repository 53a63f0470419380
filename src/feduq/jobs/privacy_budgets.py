"""The budgets of a job with epsilon, and what its results say of them."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from feduq.calibration.promises import Promises
from feduq.calibrators.private import PrivateCalibrator
from feduq.checkpoints.runs import SHARED_BUDGET, RunCheckpoints
from feduq.config.settings import DELTA
from feduq.federation.coordinator import Coordinator
from feduq.federation.rounds import RoundHook
from feduq.methods.method_spec import MethodSpec
from feduq.privacy.accounting import Split, spent_on_splits
from feduq.privacy.budget import Budget
from feduq.privacy.dry_run import remaining_steps
from feduq.progress import log


class Budgets:
    """The privacy budgets of one repeat.

    In a simulation each method has a budget of its own, and so runs of its own. Real sites have one for all methods.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        store: RunCheckpoints | None,
        methods: Mapping[str, MethodSpec],
        promises: Promises,
    ) -> None:
        self._coordinator, self._store, self._methods = coordinator, store, methods
        self._opened: dict[str, tuple[Coordinator, Budget]] = {}
        self._allotted: set[str] = set()
        self.held_out = (
            PrivateCalibrator(coordinator, store, len(methods), promises) if coordinator.setup.holdout.share else None
        )

    def coordinator(self, method: str) -> Coordinator:
        """Return the coordinator whose workers are charged to the method's budget."""
        return self._open(self._account(method))[0]

    def allot(self, method: str, on_round: RoundHook | None = None) -> None:
        """Choose the noise of the method's budget, from the steps that a dry run counts."""
        if (account := self._account(method)) in self._allotted:
            return
        (coordinator, budget), plan = self._open(account), self._coordinator.plan
        assert plan.noise is not None
        fits = [spec.fit for name, spec in self._methods.items() if self._account(name) == account]
        noise = budget.allot(plan.noise.rate, remaining_steps(replace(coordinator, on_round=on_round), fits))
        self._allotted.add(account)
        if noise:
            log.info(
                f"Privacy of {account}: ε = {budget.epsilon:g} at δ = {budget.delta:g} for one row, over "
                f"{noise.steps:,} steps on {noise.rate:.1%} of the rows, with noise multiplier {noise.multiplier:.3g}."
            )

    def remarks(self, method: str) -> dict[str, Any]:
        """Return the ε, δ and noise of the method's budget so far, under their keys in results.json."""
        budget = self._open(self._account(method))[1]
        split = Split(budget.history, self.held_out.history(method) if self.held_out else ())
        remarks = {"epsilon": spent_on_splits([split], budget.delta), "delta": budget.delta}
        return remarks | {
            "noise": list(map(asdict, split.training)),
            "held_out_noise": list(map(asdict, split.held_out)),
        }

    @property
    def history(self) -> Split:
        """The private steps and releases of all the methods together."""
        accounts = dict.fromkeys(map(self._account, self._methods))
        steps = [noise for account in accounts for noise in self._open(account)[1].history]
        return Split(steps, self.held_out.history() if self.held_out else ())

    def _account(self, method: str) -> str:
        """Return the name of the budget that a method is charged to."""
        if not self._coordinator.simulated:
            return SHARED_BUDGET
        return "global" if method == "mc-dropout" else method  # it trains as `global` does

    def _open(self, account: str) -> tuple[Coordinator, Budget]:
        """Return a budget and the coordinator that charges it. The first call reads its ledger from the checkpoint."""
        if account not in self._opened:
            coordinator, settings = self._coordinator, self._coordinator.settings
            store = self._store and self._store.of(account)
            ledger = store.recall_ledger() if store else []
            write = store.record_ledger if store else lambda ledger: None
            budget = Budget(coordinator.workers, settings.epsilon or 0.0, settings.delta or DELTA, ledger, write)
            self._opened[account] = replace(coordinator, workers=budget, store=store, runs={}), budget
        return self._opened[account]
