"""Test quality in the course of training."""

import numpy as np
import torch

from feduq.data.rows import Rows
from feduq.evaluation.exam import Exam
from feduq.federation.rounds import Run
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler

ROWS = 1000
_POINTS = 15


class Curves:
    """Follows the first member of each run. It only looks: nothing is chosen by these figures."""

    def __init__(self, network: Network, exam: Exam) -> None:
        rng, share = np.random.default_rng(0), min(1.0, ROWS / len(exam))
        self._network = network
        self._rows: list[Rows] = [
            rows.take(rng.permutation(len(rows))[: max(1, round(share * len(rows)))]) for rows in exam.tests.values()
        ]
        self.points: dict[str, dict[int, float]] = {}

    def watch(self, run: Run, remaining: int) -> None:
        done = len(run.losses)
        if done > 1 and remaining % -(-(done + remaining) // _POINTS):
            return
        schema = self._network.schema
        sampler = Sampler(self._network, Posterior(run.members[min(run.members)][None]))
        right = []
        for rows in self._rows:
            parts = schema.store(rows.x).to(self._network.device).split(sampler.rows_at_once)
            outputs = torch.cat([sampler(schema.feed(part))[0] for part in parts]).cpu()
            right.append(outputs.argmax(1) == schema.targets(rows.labels))
        self.points.setdefault(run.name, {})[done] = float(torch.cat(right).float().mean())
