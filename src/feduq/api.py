"""The public functions. Their keyword settings are those of `feduq.config.settings.Settings`."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from feduq.config.settings import Settings, parse_settings
from feduq.data import sources
from feduq.data.arrays import from_arrays
from feduq.data.splits import deal
from feduq.errors import FeduqError
from feduq.evaluation.trials import Rival, try_rival
from feduq.pipeline.arguments import check_arguments, check_functions
from feduq.pipeline.study import compare_all, examine, fit_one, given_exam
from feduq.predictor import storage
from feduq.predictor.prediction import Prediction
from feduq.predictor.predictor import Predictor, restore
from feduq.predictor.scores import Score, check_scores
from feduq.report.comparison import Comparison
from feduq.seeds import seeded, stream

__all__ = ["Comparison", "Prediction", "Predictor", "compare", "evaluate", "fit", "load", "partition"]


def partition(data: Any, workers: int = 10, partition: str = "iid", seed: int = 0, *, group: Any = None) -> list[Any]:
    """Deal one data set out, as `fit` would with the same settings: a list of (x, y), one for each worker.

    `group` is an .npz key or an array with one value for each row. A group goes to one worker whole.
    """
    key = group if isinstance(group, str) else None
    settings = parse_settings({"workers": workers, "partition": partition, "seed": seed, "group": key})
    rows = sources.read(data, "data", settings, labelled=True)
    if key is None and group is not None:
        rows = from_arrays("data", torch.from_numpy(rows.x) if rows.tensors else rows.x, rows.y, group)
    if key is not None and rows.groups is None:
        raise FeduqError(f'{rows.origin} has no "{key}" to group by.')
    parts = [rows.take(index) for index in deal(rows, workers, partition, stream(settings.seed, "partition"))]
    as_tensors = rows.tensors and rows.labels.dtype.kind in "biuf"
    return [(torch.from_numpy(p.x), torch.from_numpy(p.labels)) if as_tensors else (p.x, p.y) for p in parts]


def fit(model: Any, data: Any, **settings: Any) -> Predictor:
    """Train one method across the workers.

    `model` is a built-in's name, or a function that returns a new `nn.Module`. `data` is a list with one
    data set for each worker, or one data set to be split. Beside the settings, such as `method` and
    `rounds`, it takes `start_from`, and your own `loss`, `optimizer` and `scores`.
    """
    with seeded(0):
        return fit_one(check_arguments(model, data, settings), data)


def compare(
    model: Any,
    data: Any,
    test: Any = None,
    ood: Any = None,
    *,
    others: Mapping[str, Rival] | None = None,
    **settings: Any,
) -> Comparison:
    """Train several methods and judge them on the same rows. It takes what `fit` takes.

    `test` and `ood` are each a data set, or several by name. Without `test`, `test_share` of every
    worker's rows is held back. `others` names your own methods: functions from x to [S, N, K].
    """
    check_functions("others", others or {})
    with seeded(0):
        arguments = check_arguments(model, data, settings, test=test, ood=ood)
        return Comparison(compare_all(arguments, data, test, ood, others or {}))


def evaluate(
    predictor: Predictor | Rival, test: Any, ood: Any = None, *, scores: Mapping[str, Score] | None = None
) -> dict[str, Any]:
    """Judge a predictor, or any function from x to probabilities [S, N, K]. Gives one run of results.json."""
    scores = scores or {}
    check_functions("scores", scores)
    if isinstance(predictor, Predictor):
        check_scores(scores, predictor._schema.outputs)
        return examine(predictor, test, ood, scores).runs[0]
    if not callable(predictor):
        raise FeduqError("evaluate takes a predictor or a function. Open a saved model with feduq.load.")
    name = getattr(predictor, "__name__", type(predictor).__name__)
    return try_rival(name, predictor, given_exam(test, ood, Settings()), None, 0, scores).run


def load(
    path: str | PathLike[str],
    model: Any = None,
    *,
    device: str = "auto",
    scores: Mapping[str, Score] | None = None,
) -> Predictor:
    """Open a saved model. No code is stored with it, so your own `model` and `scores` are passed again."""
    check_functions("scores", scores or {})
    return restore(storage.read(Path(path)), model, device, scores or {})
