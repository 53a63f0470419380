"""The types of the keyword settings, for editors and type checkers. `make generate` writes it from settings.py."""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Words = str | float | Iterable[str | float]  # a list, or text with commas


class MethodKeywords(TypedDict, total=False):
    """The settings that a `Method` may change."""

    hidden: int | str | Sequence[int] | None
    """The hidden layers of mlp. Default: 128,128."""
    width: int | None
    """Channels in the first convolution, or random features. Default: cnn 16, cnn1d 32, resnet9 64, kernel 1024."""
    dropout: float | None
    """The dropout rate of a built-in model. Default: 0.1."""
    engine: Literal["auto", "loop", "batched"] | None
    """loop trains workers one after another, batched many at once; auto picks the faster."""
    precision: Literal["auto", "float32", "bfloat16"] | None
    """float32 or bfloat16. auto takes bfloat16 for large models on hardware that has it."""
    rounds: int | None
    """Rounds of download, local training and upload. Default: from the data's size."""
    early_stopping: bool | None
    """Keep the round with the lowest held-out loss. Default: on where feduq chooses the rounds."""
    local_epochs: int | None
    """Passes over its rows that a worker makes in a round. Default: 1 if rounds is set."""
    local_steps: int | None
    """Steps that a worker takes in a round, in place of local_epochs."""
    batch_size: int | None
    """Rows in a step. Default: 32, or with epsilon a share of a worker's rows."""
    optimizer: Literal["sgd", "adamw"] | Callable[[Any], Any] | None
    """sgd or adamw. Default: adamw for the mlp on a large table whose workers are alike, and otherwise sgd."""
    lr: float | None
    """The learning rate at its peak. Default: from the optimiser and the model."""
    lr_schedule: Literal["constant", "linear", "cosine"] | None
    """How the rate falls from round to round: constant, linear or cosine."""
    warmup: float | None
    """How long the rate rises at first: a share of the rounds if below 1, else a number of rounds."""
    momentum: float | None
    """The momentum of sgd, and the first beta of adamw."""
    keep_momentum: bool | None
    """Workers keep their optimiser's state from round to round. Default: only where feduq chose the optimiser so."""
    weight_decay: float | None
    """Weight decay, as torch's optimisers define it. Default: 0.0001, or more where feduq chose adamw."""
    class_weight: Literal["balanced"] | None
    """balanced gives every class the same weight in the loss, counted over all workers."""
    augment: bool | str | Sequence[str] | None
    """Random changes to training images: any of crop, flip and cutout. crop:4 and cutout:12 give pixels."""
    participation: float | None
    """The share of workers that train in a round."""
    proximal: float | None
    """FedProx's mu, which pulls a worker toward the weights that it began the round with."""
    weighting: Literal["size", "equal"] | None
    """A worker counts by its number of rows (size), or all count the same (equal)."""
    aggregator: str | Callable[[Any, Any], Any] | None
    """mean, or median or trimmed-mean, which withstand bad workers and count all workers the same."""
    server_optimizer: str | None
    """How the combined update moves the model: sgd, momentum, adam or muon. Default: muon for convolutions."""
    server_lr: float | None
    """The constant rate of the server optimiser. Default: 1 for sgd, 0.3 for momentum, 0.01 for adam, 3 for muon."""
    sync_threshold: float | None
    """A worker uploads only when its squared distance from the last full average passes this."""
    secure: bool | None
    """The coordinator gets only masked sums. Default: on across three or more real sites, where the job allows it."""
    members: int | None
    """Members of an ensemble, or its folds. Default: 5 for cross-ensemble; else 4, or the workers if 2 or 3."""
    samples: int | None
    """Predictions that dropout or a Gaussian over the weights gives for a row."""
    swag_steps: int | None
    """Steps over which a worker collects SWAG's moments."""
    swag_rounds: int | None
    """Rounds over which swag-rounds collects. Default: a quarter of the rounds, from 5 to 20."""
    swag_lr: float | None
    """The constant rate while SWAG collects. Default: from lr."""


class Keywords(MethodKeywords, total=False):
    """The settings that `fit`, `compare` and `validate` take."""

    target: str | None
    """The column of a table to predict."""
    task: str | None
    """classification, regression or survival. Default: from the target's values, and survival with event."""
    event: str | None
    """For survival, the column that says whether the target, a time, ended in an event: 1, yes or true."""
    target_scale: Literal["linear", "log"] | None
    """The scale that a numeric target is learnt on: linear or log. Default: log for a long tail."""
    positive: Words | None
    """Labels that become class 1, while all others become 0, such as 1,2,3,4. In survival, the event's values."""
    ignore: Words | None
    """Columns to leave out."""
    categorical: Words | None
    """Columns whose values are categories, whatever they look like."""
    missing: Words | None
    """More values that stand for missing: chol:0 in one column, or unknown in all."""
    columns: Words | None
    """The names of the columns, for files without a header."""
    decimal: Literal["point", "comma"] | None
    """point or comma: the decimal mark, for a file that does not show what 1,234 means."""
    date_order: Literal["dmy", "mdy"] | None
    """dmy or mdy, for a file that does not show what 01/02/2020 means."""
    numbers: Literal["bins", "standard"] | None
    """How a table's numbers are encoded: bins or standard. Default: bins for a built-in model."""
    text: str | None
    """The column of a table that holds text, which backbone reads."""
    window: int | None
    """Cut a log into windows of this many rows, each with its last row's label."""
    stride: int | None
    """Rows from one training window to the next. Default: 1, and in a long recording a few at random."""
    horizon: float | None
    """How far ahead to look: rows with window, and in survival the time of the risk, by default the median event's."""
    min_rows: int | None
    """The fewest rows that a category, a mean or a covariance in the model may stand for."""
    image_size: int | None
    """The side of the square that image files are resized to. Default: their own size, or 64 if larger."""
    ood_classes: Words | None
    """Classes kept out of training and used as unfamiliar input, such as 8,9."""
    worker_column: str | None
    """A column or .npz key with one value for each worker. It is then no feature."""
    group: str | None
    """A column or .npz key, such as the patient. No split parts a group. Default: an identifier that repeats."""
    time: str | None
    """The column of dates or numbers that gives a row's time. Default: the only date that is not one of birth."""
    workers: int | None
    """How many workers one training set is split among. Default: 10."""
    partition: str | None
    """How it is split: iid (the default), dirichlet:0.3 or classes:2."""
    holdout_by: Literal["row", "group", "worker", "time"] | None
    """The unit of every split, and so what counts as new: row, group, worker or time. Default: from the data."""
    test_share: float | None
    """The share of rows that a comparison holds back when it has no test set."""
    folds: int | None
    """validate leaves the workers out in this many groups. Default: one each, but at most 10."""
    backbone: str | PathLike[str] | None
    """A pretrained text or image encoder, as a Hugging Face name or a folder. The model is then its head."""
    lora: int | None
    """Fine-tune the backbone with low-rank adapters of this rank, such as 8."""
    norm: Literal["batch", "group"] | None
    """The normalisation of convolutions: batch or group. Default: group for cnn1d, or if classes differ much."""
    head: str | None
    """The name of your model's last layer, where feduq cannot find it."""
    seed: int | None
    """The seed of every random choice."""
    repeats: int | None
    """How often a comparison runs, each time with the next seed and its own splits."""
    calibration_share: float | None
    """The share of rows held out for calibration; 0 turns it off. Default: as needed, from 0.05 to 0.25. In calibrate, 1 says that none of the rows trained the model."""
    coverage: float | None
    """How often a set or an interval is to hold the truth."""
    coverage_by: Literal["class", "overall"] | None
    """class promises the coverage for each class, and overall only over all rows."""
    false_alarms: float | None
    """The share of ordinary rows that may be marked unfamiliar."""
    subgroups: str | Sequence[str] | None
    """Columns within whose values the coverage is promised, with cut points for a number: SEX,AGE:65:80."""
    max_error: float | None
    """The most that ok answers of each predicted class may be wrong. It replaces the default rule for ok."""
    sensitivity: float | None
    """The share of the positive class to find, among two classes. It is the one of positive, or else the rarer."""
    epsilon: float | None
    """Train with differential privacy, and spend at most this budget on each row."""
    delta: float | None
    """The chance with which epsilon may fail. Keep it well below 1 / rows. Default: 1e-5."""
    clip: float | None
    """The norm that each row's gradient is clipped to. Alone it guarantees nothing. Default with epsilon: 1."""
    schema: str | PathLike[str] | None
    """A TOML file or a saved model that declares the classes, columns and scaling public."""
    fgsm: float | None
    """Attack the test rows by this much, as one more unfamiliar set. An image's pixels go from 0 to 1."""
    poisoned_workers: int | None
    """How many simulated workers are attackers."""
    poison: Literal["labels", "weights"] | None
    """Attackers train on wrong labels, or reverse their update of the weights and multiply it by ten."""
    device: str | None
    """A torch device, such as cpu or cuda:1. auto takes CUDA where there is one, but not for a small table model."""
    sites: Words | None
    """The real sites that take part, such as north,south,west. Default: all. Under a roster, only all."""
    min_workers: int | None
    """Real sites that must answer before a run goes on. Default: all, or with round_timeout more than half."""
    round_timeout: float | None
    """Seconds after which a round goes on without slow sites, once min_workers have answered."""
    show_images: bool | None
    """Put test images into the report, where all who get it can see them. Default: only in the demo."""


class CalibrateKeywords(TypedDict, total=False):
    """The settings that `calibrate` takes."""

    coverage: float | None
    """How often a set or an interval is to hold the truth."""
    coverage_by: Literal["class", "overall"] | None
    """class promises the coverage for each class, and overall only over all rows."""
    false_alarms: float | None
    """The share of ordinary rows that may be marked unfamiliar."""
    subgroups: str | Sequence[str] | None
    """Columns within whose values the coverage is promised, with cut points for a number: SEX,AGE:65:80."""
    max_error: float | None
    """The most that ok answers of each predicted class may be wrong. It replaces the default rule for ok."""
    sensitivity: float | None
    """The share of the positive class to find, among two classes. It is the one of positive, or else the rarer."""
    calibration_share: float | None
    """The share of rows held out for calibration; 0 turns it off. Default: as needed, from 0.05 to 0.25. In calibrate, 1 says that none of the rows trained the model."""
    target: str | None
    """The column of a table to predict."""
    columns: Words | None
    """The names of the columns, for files without a header."""
    missing: Words | None
    """More values that stand for missing: chol:0 in one column, or unknown in all."""
    decimal: Literal["point", "comma"] | None
    """point or comma: the decimal mark, for a file that does not show what 1,234 means."""
    date_order: Literal["dmy", "mdy"] | None
    """dmy or mdy, for a file that does not show what 01/02/2020 means."""
