"""What a site with a roster lets one job ask for under masks, and what it says in the clear."""

import shutil
from pathlib import Path
from typing import Any

from feduq.config.settings import Settings
from feduq.data.holdout import SHARE_STEP, on_grid
from feduq.data.rows import Rows
from feduq.data.tables.column_names import category, key
from feduq.deploy import wire
from feduq.deploy.site.kept_state import KeptState
from feduq.deploy.wire import SiteRequest
from feduq.errors import Refusal
from feduq.federation.queries import Query
from feduq.methods.registry import METHODS
from feduq.statistics.counts import LabelNames, SubgroupValues
from feduq.statistics.profiles import PublicFacts
from feduq.statistics.registry import MOST_ASKED, QUERIES

_SPARE = 3  # times, for `on_round`, and for resuming with other settings of calibration
_LEAST_NOISE = 0.5  # times clip, for a private step over fewer than min_rows rows


def check_job(request: SiteRequest, kept: KeptState, rows: int, own: Settings) -> None:
    """Refuse a masked request that an honest job would not make, and count one that it would.

    `rows` is the site's public number of rows, so that a refusal tells nothing new.
    """
    job, setup = request.job.partition("/")[0], request.setup  # one approval covers all that follows the slash
    on_test_rows = request.measure and QUERIES[request.measure.statistic].row_set == "test"
    if setup and not on_test_rows and setup.holdout.share != on_grid(setup.holdout.share):
        raise Refusal(f"It has a roster, and so takes only a calibration_share that is a multiple of {SHARE_STEP}.")
    if setup and request.train and (noise := request.train.plan.noise) and not own.epsilon:
        expected = rows * (1 - setup.holdout.share) * noise.rate
        if expected < own.min_rows and noise.multiplier < _LEAST_NOISE:
            raise Refusal(
                f"A step would have fewer than {own.min_rows} of its rows, and hardly any noise. Raise batch_size, "
                "or lower epsilon."
            )
    asked = kept.home(job) / "asked"
    set_ups = request.terms.repeats * (1 + len(set(request.terms.methods) - {*METHODS, "auto"}))  # one for each variant
    if setup and not (
        _fits(asked / "shares", setup.holdout.share, 1)
        and _fits(asked / "set-ups", [setup.schema, setup.model, setup.private], set_ups)
    ):
        raise Refusal("The job has changed its schema, its model or its held-out share. Start it again.")
    _count(request, asked / ("of a model" if setup else "of the rows"))


def _count(request: SiteRequest, folder: Path) -> None:
    """Note the arguments of a statistic, and refuse new ones past its allowance. The same ones tell nothing new.

    A round makes a new model, which `on_round` may calibrate. So it renews the allowance of statistics with a set-up.
    """
    if (query := request.measure) is None:
        shutil.rmtree(folder, ignore_errors=True)
        return
    terms = request.terms
    methods = len(terms.methods) or (len(METHODS) if terms.command == "compare" else 1)
    models = methods * terms.repeats if query.setup else 0
    if not _fits(folder / query.statistic, query.arguments, MOST_ASKED.get(query.statistic, 1) * (models + _SPARE)):
        raise Refusal(f"The job has asked for {query.statistic} more often than a job needs to. Start it again.")


def _fits(folder: Path, value: Any, most: int) -> bool:
    """Note the value's hash in the folder, and return True, unless the folder has `most` others."""
    folder.mkdir(parents=True, exist_ok=True)
    note = folder / wire.checksum(wire.encode(value)).hex()
    if fits := note.exists() or len(list(folder.iterdir())) < most:
        note.touch()
    return fits


def open_reply(query: Query[Any], reply: Any, rows: Rows, asked: Settings) -> Any:
    """Adapt a public reply to the job's `positive` and `missing`, without another look at the cells.

    Which of the joined labels have enough rows would tell of a rare label among them, so both are always named.
    """
    if asked.positive and isinstance(query, LabelNames):
        return ["0", "1"]
    if asked.positive and isinstance(query, PublicFacts) and query.asks_labels(rows):
        return reply[0], [0, 1]
    if isinstance(query, SubgroupValues):
        marks = {
            (key(entry[:at]), category(entry[at + 1 :].strip()))
            for entry in asked.missing
            for at, letter in enumerate(entry)
            if letter == ":"
        }
        return {name: [word for word in reply[name] if (key(name), category(word)) not in marks] for name in reply}
    return reply
