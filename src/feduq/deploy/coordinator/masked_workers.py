"""Secure aggregation at the coordinator, which sends all sites the same request and adds their masked replies."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feduq.data.held_back import HeldBack
from feduq.deploy import wire
from feduq.deploy.coordinator.remote_workers import RemoteWorkers
from feduq.deploy.coordinator.reply_validation import check_reply
from feduq.deploy.masks import HEADER, SignedKey, SiteFailed, unmasked_sum
from feduq.deploy.roster import Roster
from feduq.deploy.wire import Masking, QueryRequest
from feduq.errors import Diverged, FeduqError, listing
from feduq.federation.fixed_point import word_count
from feduq.federation.protocol import Assignment, Setup, TrainRequest
from feduq.federation.queries import Reply, Statistic
from feduq.federation.summed_workers import SummedWorkers, UpdateSums
from feduq.models.network import Network
from feduq.statistics.registry import NAMES


class MaskedWorkers(SummedWorkers):
    """The real sites of a roster, of which the coordinator gets only sums. `by_size` weights them by their rows."""

    def __init__(self, sites: RemoteWorkers, roster: Roster, build: Callable[[Setup], Network], by_size: bool) -> None:
        super().__init__(sites, list(roster.sites), build)
        self._sites, self._masking = sites, Masking(roster, by_size=by_size)

    def deliver(self, files: Iterable[Path]) -> None:
        """Send the files of the finished model to the sites."""
        self._sites.deliver(files)

    def hold_back(self, rule: HeldBack | None) -> None:
        """Have the sites set test rows aside. The sums that are known so far were of other rows."""
        self._sites.hold_back(rule)
        self._of_rows.clear()

    def _sum_updates(self, request: TrainRequest, like: dict[str, UpdateSums]) -> Tensor:
        members = sorted({assignment.member for assignment in request.assignments})
        assignments = tuple(Assignment("", member, member) for member in members)
        starts = {member: request.starts[member] for member in members}
        try:
            return self._sum(replace(request, assignments=assignments, starts=starts), like)
        except SiteFailed as error:
            raise Diverged(
                f"Round {request.round + 1} failed. {error} If training diverged, try a lower lr."
            ) from error

    def _sum_statistic(self, statistic: Statistic[Reply], setup: Setup | None, like: Reply) -> Tensor:
        return self._sum(QueryRequest(NAMES[type(statistic)], vars(statistic), setup), like)

    def _sum(self, operation: TrainRequest | QueryRequest, like: Any) -> Tensor:
        example = torch.zeros((), dtype=torch.int64).expand(HEADER + word_count(like))

        def check(name: str, content: Any) -> Any:
            check_reply(content, example, finite=False)
            return content

        masking = replace(self._masking, keys=self._keys, exchange=secrets.token_hex(8))
        return unmasked_sum(self._ask(operation, masking, check, example.nbytes).values())

    @cached_property
    def _keys(self) -> dict[str, SignedKey]:
        """Each site's signed key for this job. The sites check the signatures."""
        return self._ask(None, self._masking, lambda name, content: wire.checked(content, SignedKey), 0)

    def _ask(
        self,
        operation: TrainRequest | QueryRequest | None,
        masking: Masking,
        check: Callable[[str, Any], Any],
        size: int,
    ) -> dict[str, Any]:
        replies = self._sites.ask_alike(operation, masking, check, size)
        if silent := [name for name, reply in replies.items() if reply is None]:
            raise FeduqError(f"{listing(silent)} gave no part, and a masked sum needs every site of the roster.")
        return replies
