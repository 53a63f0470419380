"""Inferring one schema from the workers' profiles and summed statistics. No row leaves its worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feduq.config.settings import Settings
from feduq.data.checksums import joint_fingerprint
from feduq.data.row_sketch import Sketch
from feduq.data.times import Clock
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.errors import warn_of_data
from feduq.federation.protocol import Workers
from feduq.preprocessing.bin_choice import with_chosen_bins
from feduq.preprocessing.column_types import infer_table_encoder, text_feature
from feduq.preprocessing.encoder_choice import as_signals, shared_encoder
from feduq.preprocessing.number_encoding import HUGE_TABLE
from feduq.preprocessing.possible_values import Caution, caution_for
from feduq.preprocessing.site_difference_warnings import warn_of_differences
from feduq.preprocessing.task_inference import (
    WorkerTargets,
    choose_task,
    robust_task,
    shared_columns,
    target_query,
    with_fit_inputs,
    zeros_count,
)
from feduq.preprocessing.unit_choice import clock_of, order_of, unit_columns
from feduq.preprocessing.wild_values import WildValues
from feduq.schema.schema import Schema
from feduq.statistics.moments import InputMoments, TargetSpread, pooled_moments
from feduq.statistics.profiles import DataProfile, summed_profiles


@dataclass(frozen=True)
class DataSummary:
    """What the coordinator knows of the workers' data before training."""

    schema: Schema
    row_counts: dict[str, int]  # by worker
    fingerprint: int = 0  # of all workers' names and rows
    class_counts: list[int] = field(default_factory=list)  # over all workers, in the order of the schema's classes
    dropped: dict[str, str] = field(default_factory=dict)  # a table's columns, with the reason
    worker_classes: dict[str, list[int]] = field(default_factory=dict)  # each worker's class counts, for the report
    worker_fingerprints: dict[str, str] = field(default_factory=dict)  # in a simulation: see `encoded_fingerprint`
    wild: list[WildValues] = field(default_factory=list)
    text: Feature | None = None  # the column that a backbone is to read
    unit_columns: dict[str, Any] = field(default_factory=dict)  # the settings `group` and `time` that real sites led to
    clock: Clock | None = None  # without its cuts
    order: str | None = None  # the column by which all logs are put in order
    sketch: Sketch = field(default_factory=Sketch)
    caution: Caution | None = None  # with which the columns' possible values are found

    @property
    def unseen_shares(self) -> tuple[float, float, float]:
        """The expected shares of new rows with a gap, a category and a number unlike any in training.

        The schema is learnt from all rows, so no held-out row has one. But a row whose gap or category is the only one
        of its column would have, had it been left out (Good and Turing), and so would a `borderline` one.
        """
        rows, features = sum(self.row_counts.values()), self.schema.features
        categories = sum(f.borderline if f.flags_rare else f.lone_category / rows for f in features if f.categories)
        numbers, window = (
            sum(f.borderline for f in features if f.possible),
            self.schema.encoder.settings.get("window", 1),
        )
        return sum(f.lone_gap for f in features) / rows, categories * window, numbers * window


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """The choices of encoding that follow from the job, and not from the rows."""

    standardise: bool = True  # arrays and images
    signals: bool = False  # floats of the shape C×T are scaled by channel, if T is long enough for `cnn1d`
    binned: bool = False  # a table's numbers
    deep_images: bool = True  # image files keep more than 8 bits
    robust_target: bool = True  # a few wild targets do not set the scale, and their sign is noted
    target_scale: str | None = None  # None lets a long tail decide
    thin_is_rare: bool = False  # see `Rules`
    yes_words: bool = True  # see `Rules`
    all_quantities: bool = True  # see `Rules`
    fixed_inputs: Sequence[str] | None = None  # if given, a group and a time are looked for among all other columns
    possible_values: bool = True  # see `Rules`
    absent_as_gaps: bool = True  # see `Rules`
    huge_tables: bool = True  # see `Rules`


def infer_schema(workers: Workers, settings: Settings, encoding: Encoding, given: Schema | None = None) -> DataSummary:
    """Infer the schema from the workers' data, and warn of sites that differ from the others.

    If a schema is `given`, it is kept and the workers' rows must fit it. That is a declared schema, or that of a model
    that is trained further.
    """
    profiles = summed_profiles(workers) if workers.roster else workers.by_worker(DataProfile())
    tables, chosen = [profile.columns for profile in profiles.values()], {}
    if encoding.fixed_inputs is not None:  # the sites have cut their windows, which a group would now be too late for
        chosen = unit_columns(tables, settings, encoding.fixed_inputs, groups=not settings.window)
        settings = replace(settings, **chosen)
    clock = clock_of(tables, settings.time)
    formats = {name: profile.format for name, profile in profiles.items()}
    encoder, dropped = given.encoder if given else shared_encoder(formats, settings), dict[str, str]()
    if encoder.gives_pixels and not encoding.deep_images:
        encoder = replace(encoder, dtype="uint8")
    typed_by_hand = encoder.reads_table or any(own.resizes for own in formats.values())
    task = choose_task(profiles, settings, given)
    zeros = zeros_count(profiles, settings)
    targets = WorkerTargets(workers, settings, typed_by_hand, encoding.yes_words, zeros, shared_columns(profiles))
    of_targets = target_query(task)
    wild: list[WildValues] = []
    caution = caution_for(settings, profiles) if encoding.possible_values else None
    rows = sum(own.rows for own in formats.values())
    # With fewer rows, the target would choose noise.
    candidates = given is None and encoding.huge_tables and rows >= HUGE_TABLE and not settings.window
    if given is None and encoder.reads_table:
        encoder, dropped, wild = infer_table_encoder(
            workers,
            profiles,
            settings,
            encoding.binned,
            encoding.thin_is_rare,
            encoding.all_quantities,
            of_targets,
            caution,
            encoding.absent_as_gaps,
            candidates,
        )
    elif given is None and encoding.standardise and not encoder.field_names:
        encoder = as_signals(encoder, settings) if encoding.signals else encoder
        workers.ask_ahead([InputMoments(encoder), of_targets])
        _, mean, std = pooled_moments(workers, InputMoments(encoder))
        std = np.where(std > 1e-12 * np.abs(mean), std, 1.0)  # a constant is only centred
        encoder = encoder.standardised(mean.tolist(), std.tolist())
    schema = given or Schema(encoder, task.from_targets(targets))
    if given is None:
        schema, unfit = with_fit_inputs(workers, schema, settings.group)
        dropped |= unfit
    if encoding.robust_target:
        refined, wild_targets = robust_task(workers, schema.task, settings, encoding.target_scale, given is not None)
        schema, wild = replace(schema, task=refined), wild_targets + wild
    if candidates and isinstance(schema.encoder, TableEncoder):
        schema = replace(schema, encoder=with_chosen_bins(schema.encoder, schema.task, workers))
    worker_classes, class_counts = targets.counts_in_order(schema.task.label_classes)
    if workers.roster:  # no worker can be told from another
        worker_classes = {}
        if class_counts and (unnamed := rows - sum(class_counts)):
            warn_of_data(
                f"{unnamed:,} rows have a label of which their site has fewer than its --min-rows. They train only if "
                "another site has enough of it."
            )
    if typed_by_hand and settings.partition is None:
        warn_of_differences(workers, schema, worker_classes, len(profiles), settings, inferred=given is None)
    lacks_text = encoder.reads_table and "text" not in encoder.settings
    text = text_feature(profiles, settings.text) if settings.text and lacks_text else None
    fingerprints = {name: profile.fingerprint for name, profile in profiles.items()}
    row_counts = {name: own.rows for name, own in formats.items()}
    fingerprint = joint_fingerprint(fingerprints)
    summary = DataSummary(schema, row_counts, fingerprint, class_counts, dropped, worker_classes, wild=wild, text=text)
    return replace(summary, unit_columns=chosen, clock=clock, order=settings.time or order_of(tables), caution=caution)


def target_skew(workers: Workers, summary: DataSummary) -> float:
    """Return the share of the targets' variance that lies between the workers, from 0 to 1.

    For classes this is Goodman and Kruskal's tau, and for a quantity the correlation ratio, both without the part that
    chance gives small workers. With ten classes, two for each worker give 0.44, and Dirichlet 0.3 about 0.2.
    """
    sums, counts = workers.total(TargetSpread(summary.schema.task)), np.array(summary.class_counts)
    variance = (
        1 - np.square(counts / counts.sum()).sum() if counts.any() else sums.moments.mean_and_std()[1].item() ** 2
    )
    return max(0.0, 1 - float(sums.within) / sums.freedom / variance) if sums.freedom and variance > 0 else 0.0
