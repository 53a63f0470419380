"""What `deploy status` says of the coordinator and of each site, as JSON values and as text."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from feduq.deploy.coordinator.activity import Contact, Job, last_contacts, running_job
from feduq.deploy.coordinator.superlink_control import reached
from feduq.deploy.folders import FederationFolder
from feduq.deploy.keys import fingerprint
from feduq.deploy.versions import HOW_TO_UPGRADE, PROTOCOL, Release


@dataclass(frozen=True, kw_only=True)
class SiteStatus:
    """One enrolled site. `job` is the running job, if the site takes part in it."""

    name: str
    key: str  # its fingerprint
    online: bool
    contact: Contact | None
    job: Job | None

    @property
    def compatible(self) -> bool | None:
        """Whether it had the coordinator's protocol at its last contact."""
        return self.contact.release.protocol == PROTOCOL if self.contact else None

    def to_json(self) -> dict[str, Any]:
        contact, job = self.contact, self.job
        return {
            "name": self.name,
            "online": self.online,
            "version": contact and contact.release.version,
            "protocol": contact and contact.release.protocol,
            "compatible": self.compatible,
            "last_contact": contact and contact.time.isoformat(timespec="seconds"),
            "job": job and {"command": job.command, "started": job.started.isoformat(timespec="seconds")},
            "waits_to_approve": job and job.waiting.get(self.name),
            "fingerprint": self.key,
        }

    def line(self, width: int) -> str:
        """Return the site's lines, with its name padded to that width."""
        contact, job = self.contact, self.job
        facts = [f"{contact.release}, last contact {_local(contact.time)}" if contact else "no contact on record"]
        if job and self.name in job.waiting:
            facts.append(f"waits to approve {job.command}, with: feduq deploy approve SITE {job.waiting[self.name]}")
        elif job:
            facts.append(f"{'runs' if self.online else 'is missing from'} {job.command}, begun {_local(job.started)}")
        head = f"{self.name:{width}}  {'online ' if self.online else 'offline'}  {self.key}"
        return "\n    ".join([head, *facts])


@dataclass(frozen=True, kw_only=True)
class Status:
    """The state of a federation at one moment."""

    address: str
    running: bool
    sites: list[SiteStatus]

    @staticmethod
    def of(folder: FederationFolder) -> "Status":
        """Ask the folder's coordinator, if it runs, and read its notes."""
        with reached(folder) as control:
            online = control.online() if control else set()
        contacts, job = last_contacts(folder.path), running_job(folder.path)
        sites = [
            SiteStatus(
                name=name,
                key=fingerprint(key),
                online=name in online,
                contact=contacts.get(name),
                job=job if job and name in job.sites else None,
            )
            for name, key in folder.enrolled().items()
        ]
        return Status(address=folder.invitation.address, running=control is not None, sites=sites)

    @property
    def ok(self) -> bool:
        """Whether the coordinator runs, and every site is online with its protocol."""
        return self.running and all(site.online and site.compatible for site in self.sites)

    def to_json(self) -> dict[str, Any]:
        coordinator = {"address": self.address, "running": self.running, **vars(Release.installed())}
        return {"ok": self.ok, "coordinator": coordinator, "sites": [site.to_json() for site in self.sites]}

    def text(self) -> str:
        state, own = "running" if self.running else "not running", Release.installed()
        width = max((len(site.name) for site in self.sites), default=0)
        lines = [f"The coordinator at {self.address} is {state}. This is {own}."]
        lines += [site.line(width) for site in self.sites] or ["No site is enrolled."]
        if not self.running:
            lines.append("Start its service, or run feduq deploy coordinator. The sites then connect by themselves.")
        elif down := [site.name for site in self.sites if not site.online]:
            lines.append(f"At {', '.join(down)}, read the worker's log, as docs/reference/operations.md shows.")
        if others := [site.name for site in self.sites if site.compatible is False]:
            lines.append(f"Another protocol than the coordinator's runs at {', '.join(others)}. {HOW_TO_UPGRADE}")
        if any(site.online and not site.contact for site in self.sites):
            lines.append("The coordinator notes no contacts. Restart it if it was upgraded, and check its disk.")
        return "\n".join(lines)


def _local(time: datetime) -> str:
    return time.astimezone().isoformat(timespec="seconds")
