"""The description of a backbone, and the backbones that this process has opened.

A schema holds only the description. Its model is looked up among the opened ones by its checksum, and never loaded by
the name in it. So a request from a coordinator cannot make a site load or download anything.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple

from feduq.errors import FeduqError
from feduq.pretrained.hugging_face import PretrainedModel, load_pretrained
from feduq.pretrained.text_reading import TextReading


class _Opened(NamedTuple):
    model: PretrainedModel
    name: str
    device: str


_OPENED: dict[str, _Opened] = {}  # by checksum


@dataclass(frozen=True)
class Backbone:
    """A pretrained encoder, as a schema and a saved model name it."""

    name: str  # on the Hugging Face hub, or a folder
    checksum: str  # of its weights, its architecture and its preprocessing
    width: int  # of its features
    lora: int = 0  # the rank of its adapters, or 0 if it is frozen
    revision: str | None = None  # its commit on the hub
    reading: TextReading = field(default_factory=TextReading)

    @property
    def identity(self) -> str:
        """A text that differs between backbones whose features differ."""
        return self.checksum + ("" if self.reading == TextReading() else repr(self.reading))

    @property
    def model(self) -> PretrainedModel:
        """The model, which must have been opened."""
        return _OPENED[self.checksum].model.with_reading(self.reading)

    def open(self, name: str | None, device: str) -> None:
        """Open this backbone, from its own name or from another place that holds it. Any other model is refused.

        The hub is called only if the cache does not hold it.
        """
        opened = _OPENED.get(self.checksum)
        if opened and opened.device == device and name in (None, self.name, opened.name):
            return
        revisions = [self.revision, None] if self.revision and name in (None, self.name) else [None]
        places = [] if Path(name or self.name).is_dir() else list(product((False, True), revisions))[:-1]
        for download, revision in places:
            with suppress(FeduqError):  # the last try, below, says what is wrong
                if open_backbone(name or self.name, device, download, revision).checksum == self.checksum:
                    return
        if open_backbone(name or self.name, device).checksum != self.checksum:
            raise FeduqError(
                f"{name or self.name} is not the backbone that the model was trained on, which was {self.name} with "
                f"the checksum {self.checksum[:12]}. Pass a name or folder that holds that one as backbone."
            )


def open_backbone(name: str, device: str, download: bool = True, revision: str | None = None) -> Backbone:
    """Load a backbone by its name or folder, and return its description. Without `download`, it must be on disk."""
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise FeduqError(f"The backbone {name} cannot be opened: it is no folder. Pass its present place as backbone.")
    model = load_pretrained(name, device, download, revision)
    _OPENED[model.checksum] = _Opened(model, name, device)
    place = str(Path(name).absolute()) if Path(name).is_dir() else name
    return Backbone(place, model.checksum, model.width, revision=model.revision, reading=model.reading)
