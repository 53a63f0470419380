"""Notes in the coordinator's folder on each site's last contact and on the running job, for `deploy status`.

A note that cannot be written or read is no reason to stop, so it then counts as absent.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from pydantic import TypeAdapter, ValidationError

from feduq.deploy.folders import enrolled_keys
from feduq.deploy.versions import Release
from feduq.locks import is_held

_JOB = "run/job.json"


@dataclass(frozen=True, kw_only=True)
class Contact:
    """When the coordinator last heard from a site, and what the site ran then."""

    time: datetime
    release: Release


@dataclass(frozen=True, kw_only=True)
class Job:
    """The job that runs across the sites."""

    command: str
    started: datetime
    sites: Sequence[str] = ()
    waiting: Mapping[str, str] = field(default_factory=dict)  # the job's name at each site that has yet to approve it


Note = TypeVar("Note", Contact, Job)


def note_contact(home: Path, key: bytes, release: Release) -> None:
    """Note that the site with this key, in Flower's form, has just called."""
    _write(_contact_file(home, key), Contact(time=datetime.now(UTC), release=release))


def last_contacts(home: Path) -> dict[str, Contact]:
    """Return the last contact of each enrolled site that has had one."""
    files = {name: _contact_file(home, public_key_to_bytes(key)) for name, key in enrolled_keys(home).items()}
    return {name: contact for name, file in files.items() if (contact := _read(file, Contact))}


class JobNote:
    """Keeps the note on the running job up to date."""

    def __init__(self, home: Path, command: str) -> None:
        self._file, self._job = home / _JOB, Job(command=command, started=datetime.now(UTC))

    def update(self, sites: Sequence[str] | None = None, waiting: Mapping[str, str] | None = None) -> None:
        """Note who takes part, or who has yet to approve the job."""
        job = replace(self._job, sites=list(sites or self._job.sites), waiting=dict(waiting or {}))
        if job != self._job:
            _write(self._file, job)
        self._job = job

    @contextmanager
    def shown(self, sites: Sequence[str]) -> Iterator[None]:
        """Show the job at these sites for the length of the block."""
        self.update(sites)
        try:
            yield
        finally:
            with suppress(OSError):
                self._file.unlink()


def running_job(home: Path) -> Job | None:
    """Return the job that runs now. One that was killed has left its note, but no longer holds the lock."""
    job = _read(home / _JOB, Job)
    return job if job and is_held(home / "job.lock") else None


def _contact_file(home: Path, key: bytes) -> Path:
    return home / "run" / f"contact-{sha256(key).hexdigest()[:32]}.json"


def _write(file: Path, note: Contact | Job) -> None:
    """Replace a note whole. The SuperLink does this at each heartbeat, and so must not wait for the disk."""
    with suppress(OSError):
        (partial := file.with_suffix(".part")).write_text(json.dumps(asdict(note), default=str), encoding="utf-8")
        partial.replace(file)


def _read(file: Path, kind: type[Note]) -> Note | None:
    try:
        return TypeAdapter(kind).validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None
