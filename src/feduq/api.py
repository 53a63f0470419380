"""The public functions. Their keyword settings are those of `feduq.config.settings.Settings`."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch.utils.data import Subset

from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.arrays import one_each
from feduq.data.rows import Index, Rows, as_given
from feduq.data.splits import deal
from feduq.data.torch_datasets import DatasetRows
from feduq.errors import FeduqError
from feduq.evaluation.external_methods import ExternalMethod, evaluate_external
from feduq.experiment.arguments import check_arguments, check_functions
from feduq.experiment.compare import compare_all, fit_one
from feduq.experiment.datasets import read_evaluation_sets
from feduq.experiment.evaluate import evaluate_at_sites, evaluate_here
from feduq.inference.model_files import load_model
from feduq.inference.predictor import Predictor, unwrap
from feduq.inference.user_scores import Score, check_scores
from feduq.report.comparison import Comparison
from feduq.seeds import seeded, stream
from feduq.tasks.prediction import Prediction

__all__ = ["Comparison", "Prediction", "Predictor", "compare", "evaluate", "fit", "load", "partition"]


def partition(
    data: Any, workers: int = 10, partition: str = "iid", seed: int = 0, *, group: Any = None, target: str | None = None
) -> list[Any]:
    """Deal one data set out, as `fit` would with the same settings: a list with one data set for each worker.

    `group` is a column, an .npz key or an array with one value for each row. A group goes to one worker whole.
    """
    column = group if isinstance(group, str) else None
    given = {"workers": workers, "partition": partition, "seed": seed, "group": column, "target": target}
    settings = parse_settings(given)
    rows = sources.read(data, "data", settings, labelled=True)
    if column is None and group is not None:
        rows = replace(rows, groups=one_each("data", "group", group, len(rows)))
    if column is not None and rows.groups is None:
        raise FeduqError(f'{rows.origin} has no "{column}".')
    return [_part(data, rows, at) for at in deal(rows, workers, partition, stream(settings.seed, "partition"))]


def _part(data: Any, rows: Rows, index: Index) -> Any:
    part = rows.take(index)
    if isinstance(part.x, DatasetRows):
        return Subset(data, index.tolist())
    if isinstance(data, pd.DataFrame):
        return data.iloc[part.x.rows]
    x, y = as_given(part.x), part.labels
    return (torch.from_numpy(x), torch.from_numpy(y)) if rows.tensors and y.dtype.kind in "biuf" else (x, y)


def fit(model: Any, data: Any = None, **settings: Any) -> Predictor:
    """Train one method across the workers.

    `model` is a built-in's name, or a function that returns a new `nn.Module`. `data` is a list with one
    data set for each worker, or one data set to be split. Beside the settings, such as `method` and
    `rounds`, it takes `start_from`, your own `loss`, `optimizer` and `scores`, and `resume`: a folder
    that it keeps checkpoints in, and goes on from if it holds any. With `federation`, a coordinator's
    folder, real sites take the place of `data`.
    """
    if "methods" in settings and "method" not in settings:
        raise FeduqError("fit trains one method: pass method=, or call compare.")
    with seeded(0):
        return Predictor(fit_one(check_arguments(model, data, settings), data))


def compare(
    model: Any,
    data: Any = None,
    test: Any = None,
    ood: Any = None,
    *,
    others: Mapping[str, ExternalMethod] | None = None,
    **settings: Any,
) -> Comparison:
    """Train several methods and judge them on the same rows. It takes what `fit` takes.

    `test` and `ood` are each a data set, or several by name. Without `test`, `test_share` of every
    worker's rows is held back. `others` names your own methods: functions from x to [S, N, K].
    """
    if "method" in settings and "methods" not in settings:
        raise FeduqError("compare takes a list of methods: pass methods=, or call fit.")
    check_functions("others", others or {})
    with seeded(0):
        arguments = check_arguments(model, data, settings, test=test, ood=ood)
        return Comparison(compare_all(arguments, data, test, ood, others or {}))


def evaluate(
    predictor: Predictor | ExternalMethod,
    test: Any = None,
    ood: Any = None,
    *,
    scores: Mapping[str, Score] | None = None,
    target: str | None = None,
    federation: str | PathLike[str] | None = None,
    fgsm: float | None = None,
) -> dict[str, Any]:
    """Judge a predictor, or any function from x to probabilities [S, N, K]. Gives one run of results.json.

    `target` names a table's column of labels, where it is not the one that the predictor was trained on. With
    `federation`, the sites' own test rows take the place of `test`. `fgsm` attacks the test rows by that much.
    """
    scores, given = scores or {}, {"target": target, "fgsm": fgsm}
    check_functions("scores", scores)
    if federation is not None:
        if test is not None or scores or not isinstance(predictor, Predictor):
            raise FeduqError(
                "Sites judge a predictor on their own rows, and run no function of yours. Drop test and scores."
            )
        return evaluate_at_sites(unwrap(predictor), Path(federation), ood, given).runs[0]
    if isinstance(predictor, Predictor):
        model = unwrap(predictor)
        check_scores(scores, model.schema.task.outputs)
        return evaluate_here(replace(model, scores={**model.scores, **scores}), test, ood, given).runs[0]
    if not callable(predictor):
        raise FeduqError("evaluate takes a predictor or a function. Open a saved model with feduq.load.")
    if fgsm is not None:
        raise FeduqError("fgsm needs gradients, which a function does not give. Pass a predictor.")
    name = getattr(predictor, "__name__", type(predictor).__name__)
    sets = read_evaluation_sets(test, ood, parse_settings({"target": target}), [target] if target else [], {})
    if not sets.tests:
        raise FeduqError("There are no test rows to judge the function on.")
    return evaluate_external(name, predictor, sets, None, 0, scores).run


def load(
    path: str | PathLike[str],
    model: Any = None,
    *,
    device: str = "auto",
    scores: Mapping[str, Score] | None = None,
) -> Predictor:
    """Open a saved model. No code is stored with it, so your own `model` and `scores` are passed again."""
    check_functions("scores", scores or {})
    return Predictor(load_model(Path(path), model, device, scores or {}))
