"""A folder from which a killed job goes on, to end as an unbroken one would.

checkpoint.json holds what was asked and the plans. Beside it lies one safetensors file for each training run, with
the workers' kept state, and one for each method that a comparison has judged. Each file is replaced atomically.
"""

import json
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from feduq.atomic_write import write_whole
from feduq.checkpoints.migrations import FORMAT, FORMATS, stored_plans
from feduq.errors import JobError, cause, listing, warn
from feduq.progress import log

RESULT = "-trial-"  # in the name of the file of a method that a comparison has judged
# From a checkpoint's settings and plans to the names of the settings on which its training does not depend.
UnusedSettings = Callable[[Mapping[str, Any], Mapping[str, Any]], Collection[str]]


class Checkpoints:
    """A job's checkpoint folder, whose files each hold tensors, facts in JSON and a checksum."""

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        digests: Mapping[str, str],
        unused: UnusedSettings | None = None,
    ) -> None:
        """Open the folder, and refuse one that belongs to other settings or data.

        The `unused` settings may differ. The folder's results are then outdated, and the first write removes them.
        Until then the folder stays as it was, so a job that is still refused loses nothing.
        """
        self.folder, self._manifest = folder, {"format": FORMAT, "settings": settings, "data": digests}
        self.plans: dict[str, Any] = {}  # of each repeat and variant, as JSON
        self.chosen: dict[str, str] = {}  # what else must stay for the whole job, such as the roster
        self.changed: list[str] = []  # in words
        self._written = dict[str, Any]()
        if not (folder / "checkpoint.json").exists():
            if folder.exists() and (not folder.is_dir() or any(not f.name.endswith(".part") for f in folder.iterdir())):
                raise JobError(f"{folder} exists and holds no checkpoint. Choose another place.")
            return
        try:
            old = json.loads((folder / "checkpoint.json").read_text(encoding="utf-8"))
            if (number := old["format"]) not in FORMATS:
                raise JobError(f"{folder} has format {number}, and this feduq reads {listing(FORMATS)}. Upgrade feduq.")
            before, data, self.chosen, self.plans = old["settings"], old["data"], old["chosen"], stored_plans(old)
            self._manifest["format"] = number
        except (OSError, UnicodeError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise JobError(f"The checkpoint {folder} is damaged ({cause(error)}). Remove it.") from error
        differing = {
            name: f"{name} was {before.get(name, 'the default')} and is now {settings.get(name, 'the default')}"
            for name in before | dict(settings)
            if before.get(name) != settings.get(name)
        }
        free = unused(before, self.plans) if unused else ()
        self.changed = [change for name, change in differing.items() if name in free]
        changes = [change for name, change in differing.items() if name not in free]
        changes += [f"{name} has changed" for name in data | dict(digests) if data.get(name) != digests.get(name)]
        if changes:
            private = " A private job keeps all its settings, and a new one spends ε again." * ("epsilon" in before)
            raise JobError(
                f"Cannot resume from {folder}: {listing(changes, 4)}. Undo that, or remove the folder.{private}"
            )
        kept = f" {listing(self.changed, 4)}. The training so far is kept if it did not depend on that."
        log.info(f"Resuming from {folder}.{kept if self.changed else ''}")

    def write(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, Any], vital: bool = False) -> None:
        """Replace the file of that name atomically. A failure is a warning, unless the file is `vital`."""
        own = {
            key: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()
        }
        try:
            self._write_manifest()
            text = json.dumps(facts)
            write_whole(self.folder / f"{name}.safetensors", save(own, {"facts": text, "crc32": _checksum(own, text)}))
        except OSError as error:
            problem = f"Cannot write the checkpoint {self.folder}: {error.strerror}."
            if vital:
                raise JobError(f"{problem} A private run stops, so that no step goes uncharged.") from error
            warn(f"{problem} Training goes on without it.")

    def read(self, name: str, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """Return a file's tensors on the device and its facts, or None if it does not exist. Damage is an error."""
        path = self.folder / f"{name}.safetensors"
        if not path.exists() or (self.changed and RESULT in name):
            return None
        try:
            with safe_open(path, "pt") as file:
                names, header = file.keys(), file.metadata()
                tensors = {key: file.get_tensor(key) for key in names}
            if header["crc32"] != _checksum(tensors, header["facts"]):
                raise ValueError("its checksum is wrong")
        except (SafetensorError, OSError, KeyError, ValueError) as error:
            raise JobError(f"{path} is damaged ({cause(error)}). Remove it to do that part again.") from error
        return {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}, json.loads(header["facts"])

    def _write_manifest(self) -> None:
        content = self._manifest | {"chosen": dict(self.chosen), "plans": dict(self.plans)}
        if content != self._written or not (self.folder / "checkpoint.json").exists():
            for path in self.folder.glob(f"*{RESULT}*.safetensors") if self.changed else ():
                path.unlink()
            write_whole(self.folder / "checkpoint.json", json.dumps(content).encode())
            self._written, self.changed = content, []


def _checksum(tensors: Mapping[str, Tensor], facts: str) -> str:
    """Return the CRC-32 of a file's facts and tensors."""
    checksum = zlib.crc32(facts.encode())
    for _, tensor in sorted(tensors.items()):
        if tensor.numel():
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)
