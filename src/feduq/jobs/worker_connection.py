"""Connecting a job to its workers, which are in this process or at real sites."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from feduq.checkpoints.folder import Checkpoints
from feduq.config.settings import RuntimeSettings, Settings, as_config
from feduq.data.rows import Rows
from feduq.errors import listing, warn_of_withheld
from feduq.federation.protocol import Setup, Workers
from feduq.models.calling_conventions import Link
from feduq.models.factories import Factory
from feduq.models.network import Network, choose_device, network_on
from feduq.models.vmap_check import for_prediction
from feduq.planning.arguments import Arguments
from feduq.planning.protection import warn_of_no_masks
from feduq.progress import log
from feduq.worker.local_workers import LocalWorkers
from feduq.worker.poisoning import PoisonedWorkers
from feduq.worker.simulated_sums import SimulatedSums

if TYPE_CHECKING:
    from feduq.deploy.coordinator.masked_workers import MaskedWorkers
    from feduq.deploy.coordinator.remote_workers import RemoteWorkers


def builder(factory: Factory | None, settings: RuntimeSettings, link: Link | None = None) -> Callable[[Setup], Network]:
    """Return a function that builds the network for a set-up, and reuses it for the same model and schema."""
    choose_device(settings.device)  # one that does not work is refused before the rows are summed
    build = lru_cache(1)(lambda model, schema: network_on(settings.device, model, factory, schema, link))
    return lambda setup: build(setup.model, setup.schema)


def simulated(
    worker_rows: Mapping[str, Rows],
    build: Callable[[Setup], Network],
    arguments: Arguments,
    settings: Settings,
    checkpoints: Checkpoints | None,
) -> Workers:
    """Return workers over rows in this process. With `poisoned_workers`, some of them are attackers."""
    workers = LocalWorkers(worker_rows, build, arguments.user_code)
    if settings.poisoned_workers:
        workers = PoisonedWorkers(worker_rows, build, arguments.user_code, settings)
        log.info(f"Attackers, who poison their {settings.poison}: {listing(workers.poisoned, 20)}.")
    workers.hide_among(settings.min_rows, exact_scales=arguments.rules.exact_scales)
    if checkpoints and settings.epsilon:  # the held-out rows must stay the same for the whole job
        workers.secret = bytes.fromhex(checkpoints.chosen.setdefault("split secret", workers.secret.hex()))
    return SimulatedSums(workers, build, settings.weighting == "size") if settings.secure else workers


@contextmanager
def real_sites(
    path: Path | None,
    command: str,
    settings: Settings,
    build: Callable[[Setup], Network],
    checkpoints: Checkpoints | None = None,
) -> Iterator["RemoteWorkers | MaskedWorkers | None"]:
    """Connect to the federation in `path`, yield its sites as workers, and release them if the block succeeds.

    `command` names the job to the sites' operators. Without a path it yields None, and imports nothing of the
    extra `deploy`, which a simulation does not need.
    """
    if path is None:
        yield None
        return
    from feduq.deploy.coordinator.activity import JobNote
    from feduq.deploy.coordinator.masked_workers import MaskedWorkers
    from feduq.deploy.coordinator.remote_workers import RemoteWorkers
    from feduq.deploy.coordinator.site_choice import check_protocols, choose_sites
    from feduq.deploy.coordinator.site_requests import SiteRequests
    from feduq.deploy.coordinator.superlink_run import linked
    from feduq.deploy.site.data_access import ASKED
    from feduq.deploy.wire import Terms

    def tried(setup: Setup) -> Network:
        """The trial takes several copies of the weights, so it runs before a posterior's draws fill the memory."""
        for_prediction(network := build(setup))
        return network

    with linked(path) as link:
        exchanges = SiteRequests(link, settings.min_workers, settings.round_timeout, JobNote(path, command))
        names, roster = choose_sites(path, settings, exchanges.enrolled, checkpoints)
        reading = {name: value for name, value in as_config(settings).items() if name in ASKED}
        sites = RemoteWorkers(exchanges, reading, Terms.of(command, settings), tried, checkpoints, names)
        online = [name for name, site in link.sites().items() if site.online and name in sites.taking_part]
        check_protocols(path, online, exchanges.may_be_absent(len(sites.taking_part)))
        if roster:
            log.info(f"The job is masked: the coordinator gets only sums over {listing(roster.sites)}.")
        else:
            warn_of_no_masks(settings, path, command)
        try:
            with exchanges.note.shown(sites.taking_part):
                yield MaskedWorkers(sites, roster, tried, settings.weighting == "size") if roster else sites
        finally:  # it may be why the job failed
            warn_of_withheld(exchanges.withheld)
        sites.release()
        if exchanges.absent:
            log.info(f"Exchanges that sites missed: {listing(f'{k} {n:,}' for k, n in exchanges.absent.items())}.")
