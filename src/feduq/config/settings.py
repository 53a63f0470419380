"""Every setting, in groups, with its default, its parser and its help.

This file is the one source of the Python keywords, the TOML keys, the flags and their documentation. A function takes
the group that it needs; `Settings` is all groups together.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from feduq.config import parsers
from feduq.config.conflicts import check_together
from feduq.config.parsers import (
    Parser,
    augmentation,
    choice,
    integer,
    number,
    partition,
    path,
    subgroups,
    switch,
    text,
    widths,
    words,
)
from feduq.errors import FeduqError, nearest


def _setting(default: Any, parse: Parser, help: str) -> Any:
    """Declare one setting as a dataclass field that carries its parser and its help."""
    return field(default=default, metadata={"parse": parse, "help": help})


# fmt: off
@dataclass(frozen=True)
class MethodSettings:
    """The settings that say which methods run."""

    method: str = _setting("auto", text,
        "The uncertainty method to fit. auto takes cross-ensemble where one split is too small, and otherwise global.")
    methods: tuple[str, ...] | None = _setting(None, words,
        "The methods to compare, such as global,swag. Default: all that apply.")


@dataclass(frozen=True)
class DataSettings:
    """The settings for how files are read, and which column is what."""

    target: str | None = _setting(None, text,
        "The column of a table to predict.")
    task: str | None = _setting(None, text,
        "classification, regression or survival. Default: from the target's values, and survival with event.")
    event: str | None = _setting(None, text,
        "For survival, the column that says whether the target, a time, ended in an event: 1, yes or true.")
    target_scale: str | None = _setting(None, choice("linear", "log"),
        "The scale that a numeric target is learnt on: linear or log. Default: log for a long tail.")
    positive: tuple[str, ...] = _setting((), words,
        "Labels that become class 1, while all others become 0, such as 1,2,3,4. In survival, the event's values.")
    ignore: tuple[str, ...] = _setting((), words,
        "Columns to leave out.")
    categorical: tuple[str, ...] = _setting((), words,
        "Columns whose values are categories, whatever they look like.")
    missing: tuple[str, ...] = _setting((), words,
        "More values that stand for missing: chol:0 in one column, or unknown in all.")
    columns: tuple[str, ...] = _setting((), words,
        "The names of the columns, for files without a header.")
    decimal: str | None = _setting(None, choice("point", "comma"),
        "point or comma: the decimal mark, for a file that does not show what 1,234 means.")
    date_order: str | None = _setting(None, choice("dmy", "mdy"),
        "dmy or mdy, for a file that does not show what 01/02/2020 means.")
    numbers: str | None = _setting(None, choice("bins", "standard"),
        "How a table's numbers are encoded: bins or standard. Default: bins for a built-in model.")
    text: str | None = _setting(None, parsers.text,
        "The column of a table that holds text, which backbone reads.")
    window: int | None = _setting(None, integer(2, 100_000),
        "Cut a log into windows of this many rows, each with its last row's label.")
    stride: int | None = _setting(None, integer(1),
        "Rows from one training window to the next. Default: 1, and in a long recording a few at random.")
    horizon: float | None = _setting(None, lambda value: int(x) if (x := number("(0, 1e11)")(value)) % 1 == 0 else x,
        "How far ahead to look: rows with window, and in survival the time of the risk, by default the median event's.")
    min_rows: int = _setting(5, integer(1),
        "The fewest rows that a category, a mean or a covariance in the model may stand for.")
    image_size: int | None = _setting(None, integer(1, 1024),
        "The side of the square that image files are resized to. Default: their own size, or 64 if larger.")
    ood_classes: tuple[str, ...] = _setting((), words,
        "Classes kept out of training and used as unfamiliar input, such as 8,9.")
    worker_column: str | None = _setting(None, parsers.text,
        "A column or .npz key with one value for each worker. It is then no feature.")
    group: str | None = _setting(None, parsers.text,
        "A column or .npz key, such as the patient. No split parts a group. Default: an identifier that repeats.")
    time: str | None = _setting(None, parsers.text,
        "The column of dates or numbers that gives a row's time. Default: the only date that is not one of birth.")

    @property
    def rows_ahead(self) -> int:
        """How many rows after a window's last its label lies."""
        return int(self.horizon or 0) if self.window and not self.event else 0

    @property
    def latest_rows_end_early(self) -> bool:
        """Whether the latest rows have been followed least, so that they cannot stand for new ones."""
        return bool(self.event and not self.window)

    @property
    def target_columns(self) -> tuple[str, ...]:
        """The columns that a row's label is read from, unless the target's past is an input."""
        return tuple(filter(None, (None if self.rows_ahead else self.target, self.event)))

    @property
    def joined_labels(self) -> tuple[str, ...]:
        """The labels that become class 1."""
        return () if self.event else self.positive


@dataclass(frozen=True)
class SplitSettings:
    """The settings for how a simulation deals rows out to workers, and holds test rows back."""

    workers: int | None = _setting(None, integer(1, 100_000),
        "How many workers one training set is split among. Default: 10.")
    partition: str | None = _setting(None, partition,
        "How it is split: iid (the default), dirichlet:0.3 or classes:2.")
    holdout_by: str | None = _setting(None, choice("row", "group", "worker", "time"),
        "The unit of every split, and so what counts as new: row, group, worker or time. Default: from the data.")
    test_share: float = _setting(0.2, number("(0, 1)"),
        "The share of rows that a comparison holds back when it has no test set.")
    folds: int | None = _setting(None, integer(2, 1000),
        "validate leaves the workers out in this many groups. Default: one each, but at most 10.")


@dataclass(frozen=True)
class ModelSettings:
    """The settings that choose the network and its size."""

    model: str = _setting("auto", text,
        "auto, linear, kernel, mlp, cnn, cnn1d, resnet9, file.py:factory or package.module:factory.")
    backbone: str | None = _setting(None, parsers.name_or_path,
        "A pretrained text or image encoder, as a Hugging Face name or a folder. The model is then its head.")
    lora: int | None = _setting(None, integer(1, 256),
        "Fine-tune the backbone with low-rank adapters of this rank, such as 8.")
    hidden: tuple[int, ...] | None = _setting(None, widths,
        "The hidden layers of mlp. Default: 128,128.")
    width: int | None = _setting(None, integer(1, 16_384),
        "Channels in the first convolution, or random features. Default: cnn 16, cnn1d 32, resnet9 64, kernel 1024.")
    dropout: float | None = _setting(None, number("[0, 1)"),
        "The dropout rate of a built-in model. Default: 0.1.")
    norm: str | None = _setting(None, choice("batch", "group"),
        "The normalisation of convolutions: batch or group. Default: group for cnn1d, or if classes differ much.")
    head: str | None = _setting(None, text,
        "The name of your model's last layer, where feduq cannot find it.")


@dataclass(frozen=True)
class TrainingSettings:
    """The settings for the rounds, and for a worker's local training in each."""

    rounds: int | None = _setting(None, integer(0, 10_000_000),
        "Rounds of download, local training and upload. Default: from the data's size.")
    early_stopping: bool | None = _setting(None, switch,
        "Keep the round with the lowest held-out loss. Default: on where feduq chooses the rounds.")
    local_epochs: int | None = _setting(None, integer(1, 100_000),
        "Passes over its rows that a worker makes in a round. Default: 1 if rounds is set.")
    local_steps: int | None = _setting(None, integer(1, 1_000_000),
        "Steps that a worker takes in a round, in place of local_epochs.")
    batch_size: int | None = _setting(None, integer(1),
        "Rows in a step. Default: 32, or with epsilon a share of a worker's rows.")
    optimizer: str | None = _setting(None, choice("sgd", "adamw"),
        "sgd or adamw. Default: adamw for the mlp on a large table whose workers are alike, and otherwise sgd.")
    lr: float | None = _setting(None, number("(0, inf)"),
        "The learning rate at its peak. Default: from the optimiser and the model.")
    lr_schedule: str = _setting("cosine", choice("constant", "linear", "cosine"),
        "How the rate falls from round to round: constant, linear or cosine.")
    warmup: float = _setting(0.0, number("[0, inf)"),
        "How long the rate rises at first: a share of the rounds if below 1, else a number of rounds.")
    momentum: float = _setting(0.9, number("[0, 1)"),
        "The momentum of sgd, and the first beta of adamw.")
    keep_momentum: bool | None = _setting(None, switch,
        "Workers keep their optimiser's state from round to round. Default: only where feduq chose the optimiser so.")
    weight_decay: float | None = _setting(None, number("[0, inf)"),
        "Weight decay, as torch's optimisers define it. Default: 0.0001, or more where feduq chose adamw.")
    class_weight: str | None = _setting(None, choice("balanced"),
        "balanced gives every class the same weight in the loss, counted over all workers.")
    augment: tuple[str, ...] = _setting((), augmentation,
        "Random changes to training images: any of crop, flip and cutout. crop:4 and cutout:12 give pixels.")
    participation: float = _setting(1.0, number("(0, 1]"),
        "The share of workers that train in a round.")
    proximal: float = _setting(0.0, number("[0, inf)"),
        "FedProx's mu, which pulls a worker toward the weights that it began the round with.")
    seed: int = _setting(0, integer(0),
        "The seed of every random choice.")
    repeats: int = _setting(1, integer(1, 1000),
        "How often a comparison runs, each time with the next seed and its own splits.")


@dataclass(frozen=True)
class AveragingSettings:
    """The settings for how the coordinator combines the workers' updates."""

    weighting: str = _setting("size", choice("size", "equal"),
        "A worker counts by its number of rows (size), or all count the same (equal).")
    aggregator: str = _setting("mean", text,
        "mean, or median or trimmed-mean, which withstand bad workers and count all workers the same.")
    server_optimizer: str | None = _setting(None, text,
        "How the combined update moves the model: sgd, momentum, adam or muon. Default: muon for convolutions.")
    server_lr: float | None = _setting(None, number("(0, inf)"),
        "The constant rate of the server optimiser. Default: 1 for sgd, 0.3 for momentum, 0.01 for adam, 3 for muon.")
    sync_threshold: float | None = _setting(None, number("[0, inf)"),
        "A worker uploads only when its squared distance from the last full average passes this.")
    secure: bool | None = _setting(None, switch,
        "The coordinator gets only masked sums. Default: on across three or more real sites, where the job allows it.")


@dataclass(frozen=True)
class UncertaintySettings:
    """The settings for the size of ensembles and posteriors."""

    members: int | None = _setting(None, integer(1, 1000),
        "Members of an ensemble, or its folds. Default: 5 for cross-ensemble; else 4, or the workers if 2 or 3.")
    samples: int = _setting(10, integer(2, 1000),
        "Predictions that dropout or a Gaussian over the weights gives for a row.")
    swag_steps: int = _setting(30, integer(2, 1_000_000),
        "Steps over which a worker collects SWAG's moments.")
    swag_rounds: int | None = _setting(None, integer(2, 100_000),
        "Rounds over which swag-rounds collects. Default: a quarter of the rounds, from 5 to 20.")
    swag_lr: float | None = _setting(None, number("(0, inf)"),
        "The constant rate while SWAG collects. Default: from lr.")


@dataclass(frozen=True)
class DecisionSettings:
    """The settings for what calibration promises of sets, intervals and statuses."""

    calibration_share: float | None = _setting(None, number("[0, 1)"),
        "The share of rows held out for calibration; 0 turns it off. Default: as needed, from 0.05 to 0.25. "
        "In calibrate, 1 says that none of the rows trained the model.")
    coverage: float = _setting(0.9, number("(0, 1)"),
        "How often a set or an interval is to hold the truth.")
    coverage_by: str = _setting("class", choice("class", "overall"),
        "class promises the coverage for each class, and overall only over all rows.")
    false_alarms: float = _setting(0.05, number("(0, 1)"),
        "The share of ordinary rows that may be marked unfamiliar.")
    subgroups: tuple[str, ...] = _setting((), subgroups,
        "Columns within whose values the coverage is promised, with cut points for a number: SEX,AGE:65:80.")
    max_error: float | None = _setting(None, number("[1e-4, 1)"),
        "The most that ok answers of each predicted class may be wrong. It replaces the default rule for ok.")
    sensitivity: float | None = _setting(None, number("(0, 1)"),
        "The share of the positive class to find, among two classes. It is the one of positive, or else the rarer.")


@dataclass(frozen=True)
class PrivacySettings:
    """The settings for differential privacy and for simulated attacks."""

    epsilon: float | None = _setting(None, number("[0.01, 1000]"),
        "Train with differential privacy, and spend at most this budget on each row.")
    delta: float | None = _setting(None, number("[1e-12, 0.1]"),
        "The chance with which epsilon may fail. Keep it well below 1 / rows. Default: 1e-5.")
    clip: float | None = _setting(None, number("[1e-6, 1e6]"),
        "The norm that each row's gradient is clipped to. Alone it guarantees nothing. Default with epsilon: 1.")
    schema: str | None = _setting(None, path,
        "A TOML file or a saved model that declares the classes, columns and scaling public.")
    fgsm: float | None = _setting(None, number("(0, inf)"),
        "Attack the test rows by this much, as one more unfamiliar set. An image's pixels go from 0 to 1.")
    poisoned_workers: int = _setting(0, integer(0, 100_000),
        "How many simulated workers are attackers.")
    poison: str = _setting("labels", choice("labels", "weights"),
        "Attackers train on wrong labels, or reverse their update of the weights and multiply it by ten.")


@dataclass(frozen=True)
class RuntimeSettings:
    """The settings for where and how the work runs."""

    engine: str = _setting("auto", choice("auto", "loop", "batched"),
        "loop trains workers one after another, batched many at once; auto picks the faster.")
    device: str = _setting("auto", text,
        "A torch device, such as cpu or cuda:1. auto takes CUDA where there is one, but not for a small table model.")
    precision: str = _setting("auto", choice("auto", "float32", "bfloat16"),
        "float32 or bfloat16. auto takes bfloat16 for large models on hardware that has it.")
    sites: tuple[str, ...] = _setting((), words,
        "The real sites that take part, such as north,south,west. Default: all. Under a roster, only all.")
    min_workers: int | None = _setting(None, integer(1, 100_000),
        "Real sites that must answer before a run goes on. Default: all, or with round_timeout more than half.")
    round_timeout: float | None = _setting(None, number("(0, inf)"),
        "Seconds after which a round goes on without slow sites, once min_workers have answered.")
    show_images: bool | None = _setting(None, switch,
        "Put test images into the report, where all who get it can see them. Default: only in the demo.")


@dataclass(frozen=True)
class Settings(
    MethodSettings, DataSettings, SplitSettings, ModelSettings, TrainingSettings,
    AveragingSettings, UncertaintySettings, DecisionSettings, PrivacySettings, RuntimeSettings,
):
    """The settings as the user asked for them. Where feduq is to choose a value from the data, it is None."""
# fmt: on


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings(Settings):
    """The settings of a job that is ready to train: `planning/defaults.py` has made every open choice."""

    rounds: int = field()
    batch_size: int = field()
    optimizer: str = field()
    lr: float = field()
    keep_momentum: bool = field()
    weight_decay: float = field()
    server_optimizer: str = field()
    server_lr: float = field()
    members: int = field()
    swag_rounds: int = field()
    swag_lr: float = field()


# The groups of settings, by their headings in the help and the manual.
GROUPS: dict[str, Any] = {
    "Basics": MethodSettings,
    "Data": DataSettings,
    "Splits": SplitSettings,
    "Model": ModelSettings,
    "Training": TrainingSettings,
    "Averaging": AveragingSettings,
    "Uncertainty": UncertaintySettings,
    "Decisions": DecisionSettings,
    "Privacy, attacks": PrivacySettings,
    "Running": RuntimeSettings,
}


# The settings for reading files. A saved model reads new files as it read those that it was trained on.
READING = (
    *("target", "positive", "ignore", "categorical", "missing", "columns", "decimal", "date_order", "image_size"),
    *("ood_classes", "event"),
)
# Those that say what a row is, which no later reading may change.
SHAPING = ("text", "window", "stride", "horizon")
# The settings for what calibration promises. A model brings them along to `start_from` and to `calibrate`.
DECISIONS = tuple(setting.name for setting in fields(DecisionSettings) if setting.name != "calibration_share")
CALIBRATE_SETTINGS = (*DECISIONS, "calibration_share", "target", "columns", "missing", "decimal", "date_order")
DESCRIBE_SETTINGS = (
    *(name for name in READING if name not in ("image_size", "ood_classes")),
    *("task", "worker_column", "min_rows", "secure", "sites", "min_workers", "round_timeout"),
)
# The settings in which the methods of one comparison may differ. All are judged on the same rows and splits.
_OF_A_METHOD = (*fields(TrainingSettings), *fields(AveragingSettings), *fields(UncertaintySettings))
METHOD_SETTINGS = (
    *("hidden", "width", "dropout", "engine", "precision"),
    *(setting.name for setting in _OF_A_METHOD if setting.name not in ("seed", "repeats")),
)
# How a job trains unless feduq knows better for its data.
PLAIN_TRAINING: dict[str, Any] = {
    "optimizer": "sgd",
    "keep_momentum": False,
    "weight_decay": 1e-4,
    "server_optimizer": "sgd",
}
DELTA, CLIP = 1e-5, 1.0  # the defaults of a job with epsilon
_OTHER_KEYWORDS = ("loss", "scores", "on_round", "start_from", "resume", "federation")  # keywords that are no settings
OWN = "own"  # stands in a config for a function of the user's

FIELDS = {setting.name: setting for group in GROUPS.values() for setting in fields(group)}


def parse_settings(given: Mapping[str, Any], whole: bool = False) -> Settings:
    """Check the values that the user gave, alone and together, and return the settings. None leaves the default.

    If they are the `whole` of a job's, a setting that needs another is refused without it.
    """
    values = {}
    for name, value in given.items():
        if name not in FIELDS:
            raise FeduqError(f'There is no setting "{name}". {nearest(name, [*FIELDS, *_OTHER_KEYWORDS])}')
        if value is not None:
            try:
                values[name] = FIELDS[name].metadata["parse"](value)
            except ValueError as error:
                raise FeduqError(f"{name} cannot be {value!r}. {error}") from None
    if "local_epochs" in values and "local_steps" in values:
        raise FeduqError("Give local_epochs or local_steps, not both.")
    if "event" in values or values.get("task") == "survival":
        values = {"task": "survival", "event": "event"} | values
        if values["task"] != "survival":
            raise FeduqError(f"event is for survival, but task is {values['task']}. Leave one of them out.")
    settings = Settings(**values)
    check_together(settings, whole)
    return settings


def as_config(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON and TOML hold them: with lists for tuples, and no entry for what is unset."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name in FIELDS
        if (value := getattr(settings, name)) is not None and value != ()
    }
