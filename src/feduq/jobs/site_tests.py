"""The test rows of a comparison that stay at the real sites: their own test files, or rows that they hold back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from feduq.config.settings import Settings
from feduq.errors import FeduqError, listing, warn
from feduq.federation.summed_workers import LEAST_WORKERS
from feduq.inference.trained_model import TrainedModel
from feduq.planning.arguments import Arguments
from feduq.planning.held_back import choose_held_back, profiles_of
from feduq.planning.method_choice import only_folds
from feduq.planning.units import choose_unit, fixed_inputs, with_unit
from feduq.preprocessing.unit_choice import unit_columns
from feduq.progress import log
from feduq.statistics.evaluation_sums import TestFileRows

if TYPE_CHECKING:
    from feduq.deploy.coordinator.masked_workers import MaskedWorkers
    from feduq.deploy.coordinator.remote_workers import RemoteWorkers


def check_judged_at_sites(arguments: Arguments, others: Mapping[str, Any]) -> None:
    """Refuse what needs test rows at the coordinator."""
    settings = arguments.settings
    needs = {
        "The figures of the sites' rows would leave without noise, which epsilon does not allow": settings.epsilon,
        "fgsm attacks test rows that are here": settings.fgsm,
        "A site runs no function of yours, such as those in scores and others": arguments.scores or others,
    }
    for reason in filter(needs.get, needs):
        raise FeduqError(f"{reason}. Pass --test, with rows of the coordinator's own.")


@dataclass(frozen=True)
class SiteTests:
    """The sites' test rows. If `unit` is None, every site has a file of them."""

    sites: "RemoteWorkers | MaskedWorkers"
    seed: int  # of the job
    unit: str | None = None
    chosen: dict[str, Any] = field(default_factory=dict)  # the `group` and `time` that all the rows call for
    sizes: Mapping[str, int] | None = None  # of each site's whole file

    @staticmethod
    def of(arguments: Arguments, sites: "RemoteWorkers | MaskedWorkers") -> "SiteTests":
        """Find out whether the sites have test files, and otherwise in which units they must hold rows back."""
        settings, profiles = arguments.settings, profiles_of(sites)
        lacking = [name for name, rows in sites.by_worker(TestFileRows()).items() if not rows]
        if settings.ood_classes:
            warn("The sites leave the rows of ood_classes out, and do not judge them. For unfamiliar rows, pass --ood.")
        if not lacking:
            log.info("The methods are judged on the sites' own --test rows.")
            return SiteTests(sites, settings.seed)
        if isinstance(arguments.start, TrainedModel):
            raise FeduqError(
                "The model to start from may have trained on the rows that would be held back. Pass --test, or let "
                f"every site give its worker --test, which {listing(lacking)} has not."
            )
        tables, inputs = [own.columns for own in profiles.values()], fixed_inputs(arguments)
        chosen = {} if inputs is None else unit_columns(tables, settings, inputs, groups=not settings.window)
        settings = replace(settings, **chosen)
        if choose_unit(arguments, settings, profiles, only_folds(arguments, settings)) == "worker":
            raise FeduqError(
                "holdout_by is worker, but real sites hold back only some of their rows. To leave whole sites out, run "
                "validate. For new rows at these sites, pass --holdout-by row."
            )
        unit = with_unit(arguments, settings, profiles).holdout_by
        unused = f" No --test file is used, since {listing(lacking)} has none." * (len(lacking) < len(profiles))
        log.info(f"The sites hold back a share of {settings.test_share:g} of their rows, by {unit}.{unused}")
        if "pinned" in sites.remarks and settings.repeats > 1:
            warn("Sites with a roster hold back the same rows in every repeat, so the spread is only that of training.")
        return SiteTests(sites, settings.seed, unit, chosen, {name: own.format.rows for name, own in profiles.items()})

    def hold_back(self, settings: Settings) -> None:
        """Have the sites set one repeat's test rows aside. Every later request is then about the other rows."""
        if self.unit:
            self.sites.hold_back(None)
            seed = self.seed if "pinned" in self.sites.remarks else settings.seed
            self.sites.hold_back(choose_held_back(self.sites, replace(settings, seed=seed), self.unit))

    def check(self, training: Mapping[str, int]) -> None:
        """Refuse, before any training, a split that leaves too few sites with test rows. `training` has the rest."""
        if self.sizes is None:
            return
        judging = [name for name, rows in training.items() if rows < self.sizes[name]]
        why = "A site holds rows back only if both parts have its --min-rows."
        if not judging:
            raise FeduqError(f"No site holds any rows back. {why} Change test_share, or pass --test.")
        if self.sites.roster and len(judging) < LEAST_WORKERS:
            raise FeduqError(
                f"Only {listing(judging)} would hold rows back, and masks hide nothing among fewer than "
                f"{LEAST_WORKERS} sites. {why} Change test_share or holdout_by, or pass --test or --no-secure."
            )
        if idle := [name for name in training if name not in judging]:
            warn(f"The figures have no rows of {listing(idle)}, which holds none back. {why}")


def warn_of_other_rows(runs: Sequence[Mapping[str, Any]]) -> None:
    """Warn if the methods of one repeat were not judged on the same rows."""
    if len({run["rows"] for run in runs}) > 1:
        counts = listing(f"{run['method']} on {run['rows']:,}" for run in runs)
        warn(f"A site was absent, so the methods were judged on different rows: {counts}. Do not rank them by these.")
