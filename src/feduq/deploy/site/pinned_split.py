"""What a site with a roster keeps the same across jobs: the secret of its split, and how its rows are read."""

import hmac
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feduq.atomic_write import write_whole
from feduq.config.settings import Settings
from feduq.data.tables.column_names import key
from feduq.deploy.folders import FORMAT
from feduq.deploy.site.data_access import asked_settings
from feduq.errors import FeduqError, Refusal, cause, listing


class PinnedSplit:
    """Keeps split.json, which has a salt and those settings of the first job that decide a row's side or content.

    The secret is the salt under the site's private key, so the file alone gives nothing away. Without the file, the
    next job starts a new one, with an independent split.
    """

    def __init__(self, folder: Path, private_key: bytes, own: Settings) -> None:
        self._path, self._key, self._own = folder / "split.json", private_key, own
        self._stored()

    def check(self, reading: Mapping[str, Any], training: bool) -> None:
        """Refuse a job that reads the training rows, or the test rows, otherwise than an earlier job did."""
        _, pinned = self._stored()
        if "missing" in pinned:
            pinned["missing"] = sorted(set(pinned["missing"]) - set(self._own.missing))
        for name, value in self._choices(reading, training).items():
            if (first := pinned.get(name, value)) != value:
                shown = listing(first) if isinstance(first, list) else first
                itself = " The site can also pass the new words as its own --missing." * (name == "missing")
                raise Refusal(
                    f"It has a roster, and so holds every job to the {name} of its first, which was {shown or 'none'}. "
                    f"Pass the same, or let the site delete {self._path.name} in its folder, which also draws a new "
                    f"split.{itself}"
                )

    def pin(self, reading: Mapping[str, Any], training: bool) -> str:
        """Record the choices of a checked reading that has worked, and return the secret of the split."""
        salt, pinned = self._stored()
        if (now := self._choices(reading, training) | pinned) != pinned:
            write_whole(self._path, json.dumps({"format": FORMAT, "salt": salt, "reading": now}, indent=1).encode())
        # Bundles of another size would move single rows if the lots stayed.
        return hmac.new(self._key, f"split {salt} {self._own.min_rows}".encode(), "sha256").hexdigest()

    def _choices(self, reading: Mapping[str, Any], training: bool) -> dict[str, Any]:
        """Return the settings that a job chooses, and by which two jobs could differ in one row."""
        asked, own = asked_settings(reading), self._own
        choices: dict[str, Any] = {
            "window": asked.window,
            "stride": asked.window and (asked.stride or max(1, asked.window // 2)),
            "missing": sorted(set(asked.missing) - set(own.missing)),
        }
        if training or asked.window:  # test rows are not split
            choices["group"] = asked.group and key(asked.group)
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
