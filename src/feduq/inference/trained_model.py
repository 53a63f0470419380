"""The record of a trained model, which the rest of feduq works with. `Predictor` is its public face."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from feduq.calibration.statuses import Calibrated
from feduq.config.settings import READING, SHAPING, Settings, parse_settings
from feduq.data import sources
from feduq.data.arrays import as_input
from feduq.data.row_sketch import Sketch
from feduq.data.rows import Rows
from feduq.data.tables.cells import no_column
from feduq.data.tables.table import Table
from feduq.data.tensor_fields import has_fields
from feduq.errors import FeduqError
from feduq.federation.protocol import Setup
from feduq.federation.traffic import Cost
from feduq.inference.batch_prediction import Attack, predict_batches
from feduq.inference.coefficients import Coefficients
from feduq.inference.user_scores import Score
from feduq.models.factories import Factory
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.schema.schema import Schema
from feduq.tasks.prediction import Prediction, joined


@dataclass(frozen=True, kw_only=True)
class Ancestor:
    """An earlier training that a model's weights come from. Of weights that came without a record, nothing is known."""

    workers: dict[str, int] = field(default_factory=dict)
    date: str | None = None
    sketch: Sketch = field(default_factory=Sketch)


@dataclass(frozen=True, kw_only=True)
class Record:
    """The record of how a model was trained: its method, settings, workers and cost."""

    method: str
    setup: Setup
    config: dict[str, Any]
    workers: dict[str, int]  # who took part, with how many rows
    fingerprint: int  # of their targets, by which the held-out split is known to apply again
    cost: Cost
    remarks: dict[str, Any] = field(default_factory=dict)  # on the training, under their keys in results.json
    worker_fingerprints: dict[str, str] = field(default_factory=dict)  # each of all rows of a simulated worker
    class_counts: list[int] = field(default_factory=list)  # over all workers
    held_out: dict[str, Any] = field(default_factory=dict)  # figures on the held-out rows, for the card and `monitor`
    omitted_paths: tuple[str, ...] = ()  # the settings whose paths a saved model.json left out
    data_warnings: list[str] = field(default_factory=list)  # of `fit`, without paths or cells, for the card
    promise_warnings: dict[str, list[str]] = field(default_factory=dict)  # of the last calibration, by `Topic`
    site_columns: dict[str, Any] = field(default_factory=dict)  # figures on the rows of `calibrate`, for `monitor`
    exposed: list[str] = field(default_factory=list)  # the columns and classes through which rows may show
    target_name: str | None = None  # of the Series that held the labels
    sealed_split: str = ""  # in a pinned site's own copy: its held-out rows, which only its rows open
    date: str | None = None  # the day of training; models before format 4 have none
    sketch: Sketch = field(default_factory=Sketch)  # of its rows, where their lots follow from their content
    ancestors: tuple[Ancestor, ...] = ()  # the latest first
    coefficients: Coefficients | None = None  # of a `linear` model that `fit` has finished

    @property
    def lineage(self) -> tuple[Ancestor, ...]:
        """This training and all earlier ones, the latest first. Before format 4, a start left only its path."""
        unknown = (Ancestor(),) * self.names_path("start_from")
        return Ancestor(workers=self.workers, date=self.date, sketch=self.sketch), *(self.ancestors or unknown)

    @property
    def lots_stay(self) -> bool:
        """Whether any row's lot can be drawn again from that row alone, whatever other rows come with it."""
        holdout = self.setup.holdout
        known = holdout.share > 0 and not holdout.secret and "pinned" not in self.remarks
        if holdout.by == "time":  # a position or a block of windows moves as its recording grows
            return known and holdout.clock is not None and "window" not in self.config
        return known and (holdout.content is not None or "group" in self.config or holdout.by == "worker")

    @property
    def target(self) -> str | None:
        """The name of what the model predicts, if it has one."""
        return self.config.get("target", self.target_name)

    def names_path(self, setting: str) -> bool:
        """Return whether training was given a path such as `federation`, even if the config no longer holds it."""
        return setting in self.config or setting in self.omitted_paths


@dataclass(frozen=True)
class TrainedModel:
    """All that prediction needs: the network, its posterior and its calibration, with the record of training."""

    record: Record
    network: Network
    posterior: Posterior
    calibrated: Calibrated
    factory: Factory | None  # the user's own, or None for a built-in network
    scores: Mapping[str, Score]  # the user's own

    @property
    def schema(self) -> Schema:
        return self.record.setup.schema

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.network, self.posterior)

    def reading(self, changes: Mapping[str, Any]) -> Settings:
        """Return the settings for reading new files: those of training, but for the changes.

        Words for `missing` add to those of training, since the model has never seen one of those as a value.
        """
        series = ("group", "worker_column") if "window" in self.record.config else ()
        saved = {name: self.record.config.get(name) for name in (*READING, *SHAPING, *series, "time")}
        given = {name: value for name, value in changes.items() if value is not None}
        missing = (*parse_settings(saved).missing, *parse_settings({"missing": given.get("missing", ())}).missing)
        return replace(parse_settings(saved | given), missing=tuple(dict.fromkeys(missing)))

    def read(self, x: Any, strict: bool = True) -> Rows:
        """Read and check the rows that the user wants answers for. See `Schema.check` for `strict`."""
        if (names := self.schema.encoder.field_names) and has_fields(x) and len(x) == len(names):
            x = as_input("The input", x)  # two tensors would pass for x and y
        rows = sources.read(x, "The input", self.reading({}), False, self.schema.encoder.columns)
        self.check(rows, strict)
        return rows

    def check(self, rows: Rows, strict: bool = True) -> None:
        """Refuse rows that do not fit the schema, and warn of values that have shifted from those of training."""
        self.check_no_column_is_forgotten(rows)
        self.schema.check(rows, strict)
        self.schema.encoder.warn_of_shifts(rows.x)

    def check_no_column_is_forgotten(self, rows: Rows) -> None:
        """Refuse a table without a column that only some workers had, unless `missing` has "NAME:".

        Its gaps would pass for those of such a worker, and the answers for that worker's rows would be `ok`.
        """
        if not isinstance(rows.x, Table):
            return
        cells = rows.x.cells
        for name in self.schema.absent_from(rows.x):
            if "" not in cells.column(name, optional=True).missing_marks():
                hint = "If it is not recorded for these rows, as at some workers, add it as an empty column."
                raise FeduqError(
                    f"{no_column(cells.origin, name, [own.name for own in cells.columns.values()])} {hint}"
                )

    def predict(self, rows: Rows, attack: Attack | None = None, explain: bool = False) -> Prediction:
        """Return the prediction for rows that have been checked. `explain` adds the reasons of unfamiliar ones."""
        return joined(predict_batches(self.sampler, self.calibrated, rows, self.scores, attack, explain), len(rows))
