"""Choosing the sites that take part in a job, and checking before it starts that they can."""

import json
from collections.abc import Collection
from pathlib import Path

from feduq.checkpoints.folder import Checkpoints
from feduq.config.settings import Settings
from feduq.deploy.coordinator.activity import last_contacts
from feduq.deploy.roster import FILE, Roster
from feduq.deploy.versions import HOW_TO_UPGRADE, PROTOCOL, Release
from feduq.errors import FeduqError, check_known, listing, warn
from feduq.federation.summed_workers import LEAST_WORKERS


def choose_sites(
    folder: Path, settings: Settings, enrolled: Collection[str], checkpoints: Checkpoints | None
) -> tuple[list[str] | None, Roster | None]:
    """Return the names of the job's sites, or None for all that are enrolled, and their roster if it is masked."""
    chosen = sorted(set(settings.sites))
    for name in chosen:
        check_known("site", name, enrolled)
    if chosen and (folder / FILE).exists() and chosen != list(agreed := Roster.read(folder / FILE).sites):
        raise FeduqError(
            f"The roster has {listing(agreed)}, and sites must name just those, since two sums that differ by a site "
            "give that site away. Leave sites out, or agree on a new roster."
        )
    if not settings.secure:
        return chosen or None, None
    if 0 < len(chosen) < LEAST_WORKERS:
        raise FeduqError(
            f"secure needs {LEAST_WORKERS} sites, and sites names {len(chosen)}. Add one, or leave it out."
        )
    keys = {name: key for name, key in Roster.keys_of_federation(folder).items() if name in chosen or not chosen}
    if checkpoints:  # a site that has been enrolled since cannot join the job
        began_with = json.loads(checkpoints.chosen.setdefault("roster", json.dumps(list(keys))))
        keys = {name: key for name, key in keys.items() if name in began_with}
    roster = Roster.of(keys)
    if strangers := sorted(keys.keys() - set(enrolled)):
        raise FeduqError(f"The roster has {listing(strangers)}, which is not enrolled. Agree on a new roster.")
    if (others := sorted(set(enrolled) - keys.keys())) and chosen:
        warn(f"The job leaves out {listing(others)}. Its sums and those of a job with more sites differ by their part.")
    elif others:
        warn(f"{listing(others)} is enrolled but not in the roster, and so takes no part. See feduq deploy roster.")
    return list(roster.sites), roster


def check_protocols(folder: Path, online: Collection[str], may_be_absent: int) -> None:
    """Refuse a job if more of its sites are online with another protocol than it can do without."""
    releases = {name: contact.release for name, contact in last_contacts(folder).items() if name in online}
    others = [f"{name} runs {release}" for name, release in releases.items() if release.protocol != PROTOCOL]
    if len(others) > may_be_absent:
        raise FeduqError(
            f"The job has not started: {listing(others)}, and the coordinator {Release.installed()}. {HOW_TO_UPGRADE}"
        )
