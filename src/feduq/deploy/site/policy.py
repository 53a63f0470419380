"""What a site's own people choose when they start its worker."""

from dataclasses import dataclass

from feduq.config.settings import Settings
from feduq.deploy.roster import Roster


@dataclass(frozen=True)
class Policy:
    """The data, models and settings that a site's own people choose. No request changes them."""

    train: str
    test: str | None
    models: tuple[str, ...]
    settings: Settings  # min_rows, the ceiling on ε, the device, and how the files are read
    backbones: tuple[str, ...] = ()
    roster: Roster | None = None  # with it, only masked sums over these sites leave
    approve: bool = False  # each new job waits for the operator

    @property
    def guarded(self) -> bool:
        """Whether the site has a ceiling or a roster, so that only its number of rows may leave as it is."""
        return bool(self.roster or self.settings.epsilon)
