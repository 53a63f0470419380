"""What a site with a roster keeps the same across jobs: the secret of its split, and how its rows are read."""

import hmac
import json
import secrets
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from feduq.atomic_write import write_whole
from feduq.config.settings import Settings
from feduq.data.holdout import MOST_PINNED_FOLDS, Holdout
from feduq.data.tables.column_names import key
from feduq.data.times import Clock
from feduq.deploy.folders import FORMAT
from feduq.deploy.site.data_access import asked_settings
from feduq.errors import FeduqError, Refusal, cause, listing
from feduq.federation.summed_workers import LEAST_WORKERS
from feduq.seeds import derive


class PinnedSplit:
    """Keeps split.json, which has a salt and those settings of the first job that decide a row's side or content.

    The secret is the salt under the site's private key, so the file alone gives nothing away. Without the file, the
    next job starts a new one, with an independent split.
    """

    def __init__(self, folder: Path, private_key: bytes, own: Settings) -> None:
        self._path, self._key, self._own = folder / "split.json", private_key, own
        self._stored()

    def check(self, reading: Mapping[str, Any], training: bool, describes: bool = False) -> None:
        """Refuse a job that reads the training rows, or the test rows, otherwise than an earlier job did."""
        _, pinned = self._stored()
        if "missing" in pinned:
            pinned["missing"] = sorted(set(pinned["missing"]) - set(self._own.missing))
        choices = self._choices(reading, training, describes)
        found = pinned.get("chosen group")
        if found and not choices["window"] and choices.get("group") in (None, found):
            choices.pop("group", None)  # a job may name the group or leave it to be found; `pin_unit` compares them
        self._compare(choices, pinned)

    def pin_unit(
        self,
        holdout: Holdout,
        reading: Mapping[str, Any],
        site: str,
        roster: Collection[str],
        folds: int = 0,
        tests: bool = False,
    ) -> Clock | None:
        """Refuse other units or `folds` than an earlier job's, or record them. Return the clock with the first cuts.

        A split of whole sites goes with any other, as long as the same three or more always stay together. With
        `tests` the rule is that of a comparison's test rows, whose share is pinned too.
        """
        if folds > MOST_PINNED_FOLDS:
            raise Refusal(f"It has a roster, and so takes at most {MOST_PINNED_FOLDS} folds. Lower members.")
        salt, pinned = self._stored()
        if holdout.by == "worker":
            choices: dict[str, Any] = {f"fold among {derive(*sorted(roster)):x}": _companions(holdout, site, roster)}
        else:
            group, clock = asked_settings(reading).group or holdout.group, holdout.clock
            self._compare({"group": key(group) or None} if pinned.get("group") else {}, pinned)
            choices = {"holdout_by": "time" if holdout.by == "time" else "group" if group else "row"}
            choices |= {"chosen group": key(group) or None, "time": clock and key(clock.column)}
            choices |= {"members": folds} if folds else {}
            choices |= {"test_share": holdout.share} if tests else {}
        self._compare(choices, pinned)
        choices |= {"clock": asdict(holdout.clock)} if holdout.clock else {}
        self._write(salt, choices, pinned)
        return TypeAdapter(Clock).validate_python((choices | pinned)["clock"]) if holdout.clock else None

    def _compare(self, choices: Mapping[str, Any], pinned: Mapping[str, Any]) -> None:
        for name, value in choices.items():
            if (first := pinned.get(name, value)) != value:
                shown = listing(first) if isinstance(first, list) else first
                itself = " The site can also pass the new words as its own --missing." * (name == "missing")
                raise Refusal(
                    f"It has a roster, and so holds every job to the {name.partition(' among ')[0]} of its first, "
                    f"which was {shown or 'none'}. Pass the same, or let the site delete {self._path.name} in its "
                    f"folder, which also draws a new split.{itself}"
                )

    def _write(self, salt: str, choices: dict[str, Any], pinned: dict[str, Any]) -> None:
        if (now := choices | pinned) != pinned:
            write_whole(self._path, json.dumps({"format": FORMAT, "salt": salt, "reading": now}, indent=1).encode())

    def pin(self, reading: Mapping[str, Any], training: bool, order: str | None = None, describes: bool = False) -> str:
        """Record the choices of a checked reading that has worked, and return the secret of the split.

        `order` is the column by which the rows were cut into windows, which a job may name or leave to be found.
        """
        salt, pinned = self._stored()
        ordered = {f"time among {'windows' if training else 'test windows'}": order} if reading.get("window") else {}
        self._compare(ordered, pinned)
        self._write(salt, self._choices(reading, training, describes) | ordered, pinned)
        # Bundles of another size would move single rows if the lots stayed.
        return hmac.new(self._key, f"split {salt} {self._own.min_rows}".encode(), "sha256").hexdigest()

    def _choices(self, reading: Mapping[str, Any], training: bool, describes: bool) -> dict[str, Any]:
        """Return the settings that a job chooses, and by which two jobs could differ in one row."""
        asked, own = asked_settings(reading), self._own
        choices: dict[str, Any] = {
            "window": asked.window,
            "stride": asked.window and asked.stride,
            "horizon": asked.rows_ahead,
            "event": asked.event and key(asked.event),
            "missing": sorted(set(asked.missing) - set(own.missing)),
        }
        if training or asked.window:  # test rows are not split
            choices["group"] = asked.group and key(asked.group)
        if describes and not asked.window:  # these only decide a row's side, and such a job splits nothing
            choices = {name: value for name, value in choices.items() if name not in ("event", "group")}
        if not own.target:
            choices["target"] = asked.target and key(asked.target)
        # A job may learn only from a refusal that the file needs one of these.
        conventions = (name for name in ("decimal", "date_order") if getattr(asked, name) and not getattr(own, name))
        return choices | {name: getattr(asked, name) for name in conventions}

    def _stored(self) -> tuple[str, dict[str, Any]]:
        """Return the salt and the pinned choices. Without a file the salt is new."""
        if not self._path.exists():
            return secrets.token_hex(16), {}
        try:
            stored = json.loads(self._path.read_text(encoding="utf-8"))
            if stored["format"] != FORMAT:
                raise ValueError(f"it has format {stored['format']}, and this feduq reads {FORMAT}")
            return str(stored["salt"]), dict(stored["reading"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FeduqError(
                f"{self._path} is damaged ({cause(error)}). Restore it, or delete it to draw a new split."
            ) from error


def _companions(holdout: Holdout, site: str, roster: Collection[str]) -> list[str]:
    """Return the sites that share this one's lot, and refuse a deal under which any sum could be of too few sites."""
    lots = [holdout.deal.get(name) for name in roster]
    if None in lots or min(map(lots.count, lots)) < LEAST_WORKERS:
        raise Refusal(f"It has a roster, and so needs {LEAST_WORKERS} sites in each fold of workers. Lower members.")
    return sorted(name for name in roster if holdout.deal[name] == holdout.deal[site])
