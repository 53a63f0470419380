"""Holding each new job until the site's operator has approved it, and then holding the job to what was approved."""

import json
import time
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path

from feduq.atomic_write import write_whole
from feduq.data.tables.column_names import key
from feduq.deploy.site.data_access import asked_settings
from feduq.deploy.wire import SiteRequest
from feduq.errors import FeduqError, Refusal
from feduq.progress import log

_GIVEN_UP = 90  # seconds. A coordinator that still waits asks again at least twice a minute.
_LASTS = 30 * 86_400  # seconds, for a job that never says that it is done
_MOST_WAITING = 20


class NotApproved(Exception):
    """Raised for a request of a job that waits for approval. Its text is the job's name."""


class Approvals:
    """The jobs in a site's folder that wait and that are approved. Each is a text file that says what it asks for."""

    def __init__(self, site: Path, pinned: bool = False) -> None:
        self._pinned = pinned  # the site has a roster of its own
        self._site, self._waiting, self._approved = site, site / "jobs" / "waiting", site / "jobs" / "approved"

    def check(self, request: SiteRequest, columns: Callable[[], str], spent: Callable[[], str]) -> None:
        """Raise `NotApproved` unless the job is approved with just these terms.

        For the operator, `columns` words what the job could read, and `spent` what is gone of the site's ceiling.
        """
        name = _name(request)
        if (approval := self._approved / f"{name}.txt").exists() and time.time() - approval.stat().st_mtime < _LASTS:
            if request.terms.secure and not (request.masking or request.public or request.model):
                raise Refusal("It approved a job with secure, and so sends only masked sums in it.")
            return
        if name in (waiting := self.waiting()):
            (self._waiting / f"{name}.txt").touch()
        elif len(waiting) >= _MOST_WAITING:
            raise Refusal(f"{_MOST_WAITING} jobs wait for its approval already.")
        else:
            write_whole(
                self._waiting / f"{name}.txt",
                (text := _described(name, request, columns(), spent(), self._pinned)).encode(),
            )
            log.info(f"{text}To approve it: feduq deploy approve {self._site} {name}")
        raise NotApproved(name)

    def waiting(self) -> dict[str, str]:
        """Return what each waiting job asks for, by its name. Those that their coordinator has given up are removed."""
        for path in self._waiting.glob("*.txt"):
            if time.time() - path.stat().st_mtime > _GIVEN_UP:
                path.unlink(missing_ok=True)
        return {path.stem: path.read_text(encoding="utf-8") for path in sorted(self._waiting.glob("*.txt"))}

    def approve(self, name: str) -> str:
        """Approve a waiting job, and return what it asks for."""
        if name not in (waiting := self.waiting()):
            raise FeduqError(f'No job "{name}" waits. To see those that do: feduq deploy approve {self._site}')
        self._approved.mkdir(exist_ok=True)
        (self._waiting / f"{name}.txt").replace(self._approved / f"{name}.txt")
        return waiting[name]

    def end(self, job: str) -> None:
        """Withdraw the approvals of a job that is done. The end of one fold of `validate` is not that."""
        if "/" not in job:
            for path in self._approved.parent.glob(f"*/{_hash(job)}*.txt"):
                path.unlink(missing_ok=True)


def check_columns(request: SiteRequest, columns: Iterable[str]) -> None:
    """Refuse to read a column that an approved job said it would ignore."""
    named = {key(entry[:at]) for entry in request.terms.subgroups for at, c in enumerate(f"{entry}:") if c == ":"}
    ignored = set(map(key, asked_settings(request.reading).ignore)) - named
    if read := [name for name in columns if key(name) in ignored]:
        raise Refusal(f'It approved a job that ignores "{read[0]}".')


def _name(request: SiteRequest) -> str:
    return _hash(request.job.partition("/")[0]) + _hash([vars(request.terms), request.reading])


def _hash(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _described(name: str, request: SiteRequest, columns: str, spent: str, pinned: bool) -> str:
    """Word a job's terms, one to a line. The coordinator's words cannot begin a line of their own."""
    terms, reading = request.terms, request.reading
    budget = f"ε = {terms.epsilon:g} at δ = {terms.delta or 0:g}" if terms.epsilon else "none: no noise is added"
    masks = "only masked sums leave" if pinned else "masked, but over sites that the coordinator picks: pin a --roster"
    others = {setting: value for setting, value in reading.items() if value and setting != "target"}
    lines = {
        "Asked": time.strftime("%Y-%m-%d %H:%M"),
        "Command": terms.command,
        "Target": reading.get("target", "the labels"),
        "Columns": f"at most {columns}",
        "Subgroups": ", ".join(terms.subgroups),
        "Method": ", ".join(terms.methods) or "all that apply",
        "Repeats": terms.repeats > 1 and terms.repeats,
        "Model": terms.model + (f" on {terms.backbone}" if terms.backbone else ""),
        "Budget": budget,
        "Spent": spent,
        "Masking": masks if terms.secure else "none: the coordinator sees this site's own updates",
        "Reading": json.dumps(others, ensure_ascii=False) if others else "",
    }
    shown = {title: "".join(c if c.isprintable() else " " for c in str(text)) for title, text in lines.items() if text}
    return f"Job {name}\n" + "".join(f"  {title + ':':11}{text}\n" for title, text in shown.items())
