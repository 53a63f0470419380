"""The public functions. docs/reference/api.md is made from their docstrings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from feduq.cohort.description import Description
from feduq.config.keywords import CalibrateKeywords, Keywords
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.arrays import one_each
from feduq.data.rows import Index, Rows, as_given
from feduq.data.splits import deal
from feduq.data.torch_datasets import DatasetRows
from feduq.errors import FeduqError
from feduq.evaluation.external_methods import ExternalMethod, evaluate_external
from feduq.federation.schedules import Participants
from feduq.inference.model_files import load_model
from feduq.inference.predictor import Predictor, unwrap
from feduq.inference.user_scores import Score, check_scores, with_predictor
from feduq.jobs.calibrate import calibrate_at_site
from feduq.jobs.compare import compare_all
from feduq.jobs.describe import describe_all
from feduq.jobs.evaluate import evaluate_at_sites, evaluate_here
from feduq.jobs.fit import fit_one
from feduq.jobs.validate import validate_all
from feduq.locks import sole_use
from feduq.methods.user_method import Method, parts_of
from feduq.methods.user_posterior import TrainedMembers
from feduq.monitoring.monitor import monitor_rows
from feduq.planning.arguments import RoundInfo, check_arguments, check_functions
from feduq.planning.datasets import read_evaluation_sets
from feduq.report.comparison import Comparison, Validation
from feduq.seeds import seeded, stream
from feduq.tasks.prediction import Prediction

__all__ = [
    "Comparison",
    "Description",
    "Method",
    "Participants",
    "Prediction",
    "Predictor",
    "RoundInfo",
    "TrainedMembers",
    "Validation",
    "calibrate",
    "compare",
    "describe",
    "evaluate",
    "fit",
    "load",
    "monitor",
    "partition",
    "validate",
]

Model = str | Callable[..., nn.Module]
Folder = str | PathLike[str]
Start = Folder | Predictor | Mapping[str, Any]


def partition(
    data: Any, workers: int = 10, partition: str = "iid", seed: int = 0, *, group: Any = None, target: str | None = None
) -> list[Any]:
    """Deal one data set out to workers, as `fit` would with the same settings.

    Args:
        data: One data set.
        workers: How many parts to make.
        partition: `iid`, `dirichlet:0.3` (the lower, the more skewed) or `classes:2` (classes for each worker).
        seed: The seed of the split.
        group: A column, an .npz key, or an array with one value for each row. A group goes to one worker whole.
        target: The column of a table that holds the labels.

    Returns:
        A list with one data set for each worker.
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


def describe(data: Any = None, *, federation: Folder | None = None, **settings: Unpack[Keywords]) -> Description:
    """Make the cohort table: the rows, the outcome and each column, for each site and for all. Nothing is trained.

    Args:
        data: A list or dict with one table for each site, or one table.
        federation: A coordinator's folder. Its real sites then take the place of `data`.
        settings: The settings for reading a table, and `worker_column`, `min_rows` and `secure`. `target` is optional.

    Returns:
        The table, without what stands for fewer than `min_rows` rows.
    """
    return Description(describe_all(data, {**settings, "federation": federation}))


def fit(
    model: Model | None,
    data: Any = None,
    *,
    method: str | Method | None = None,
    start_from: Start | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    scores: Mapping[str, Score] | None = None,
    on_round: Callable[[RoundInfo], object] | None = None,
    resume: Folder | None = None,
    federation: Folder | None = None,
    **settings: Unpack[Keywords],
) -> Predictor:
    """Train one method across the workers, and calibrate it.

    Args:
        model: A built-in model's name, `"file.py:factory"`, or a function that returns a new `nn.Module`.
        data: A list or dict with one data set for each worker, or one data set to be split.
        method: A built-in method's name, or a `Method`. The default is `global`.
        start_from: A predictor, a saved model, a `state_dict` or a safetensors file to begin from.
        loss: A function from the outputs `[N, K]` and the targets `[N]` to each row's loss, `[N]`.
        scores: Your own uncertainty scores, by name. Each gives one number for each row, from numpy arrays: its first
            parameter gets the probabilities `[S, N, K]`, and further ones named `logits`, `features` or `predictor`
            get those.
        on_round: A function that gets a `RoundInfo` after each round. If it returns True, training stops there.
        resume: A folder to keep checkpoints in. If it holds any, the run goes on from them.
        federation: A coordinator's folder. Its real sites then take the place of `data`.
        settings: Any other setting, such as `rounds`. Two of them also take a function. `optimizer` may make a torch
            optimiser from a list of parameters. `aggregator` may combine the workers' deltas `[W, P]` and their
            weights `[W]`, which sum to 1, into one delta `[P]`.

    Returns:
        The trained model.
    """
    if "methods" in settings and method is None:
        raise FeduqError("fit trains one method: pass method=, or call compare.")
    named = {"method": method, "start_from": start_from, "loss": loss, "scores": scores, "on_round": on_round}
    with seeded(0):
        arguments = check_arguments(
            "fit", model, data, {**settings, **named, "resume": resume, "federation": federation}
        )
        with sole_use(arguments.checkpoints):
            return fit_one(arguments, data)


def compare(
    model: Model | None,
    data: Any = None,
    test: Any = None,
    ood: Any = None,
    *,
    methods: str | Sequence[str | Method] | None = None,
    others: Mapping[str, ExternalMethod] | None = None,
    start_from: Start | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    scores: Mapping[str, Score] | None = None,
    on_round: Callable[[RoundInfo], object] | None = None,
    resume: Folder | None = None,
    federation: Folder | None = None,
    **settings: Unpack[Keywords],
) -> Comparison:
    """Train several methods, and judge them on the same rows.

    It takes what `fit` takes, and the arguments below. A method that fails, as by diverging, loses only its own run.

    Args:
        test: A data set, or a list or dict of them. Without it, `test_share` of each worker's rows is held back.
            Real sites that all have test files are judged on those.
        ood: Unfamiliar input, in the same forms. It needs no labels.
        methods: Built-in methods' names and `Method`s. The default is every built-in method that applies.
        others: Methods that were trained elsewhere, by name: functions from `x` to probabilities `[S, N, K]`.

    Returns:
        The figures of every method and repeat.
    """
    if "method" in settings and methods is None:
        raise FeduqError("compare takes a list of methods: pass methods=, or call fit.")
    check_functions("others", others or {})
    named = {"methods": methods, "start_from": start_from, "loss": loss, "scores": scores, "on_round": on_round}
    keywords = {**settings, **named, "resume": resume, "federation": federation}
    with seeded(0):
        arguments = check_arguments("compare", model, data, keywords, test=test, ood=ood)
        with sole_use(arguments.checkpoints):
            return Comparison(compare_all(arguments, data, test, ood, others or {}))


def validate(
    model: Model | None,
    data: Any = None,
    *,
    method: str | Method | None = None,
    start_from: Folder | Mapping[str, Any] | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    federation: Folder | None = None,
    **settings: Unpack[Keywords],
) -> Validation:
    """Leave each worker out in turn, and judge the model of the others on all its rows.

    That tells how a model does at a site that did not train it. Beside it stand a model of the worker's own rows alone,
    and the federated one after `calibrate`, both cross-validated within the worker. The arguments are those of `fit`,
    and the setting `folds` says in how many groups the workers are left out.

    Returns:
        The figures of every worker.
    """
    if unused := settings.keys() & {"methods", "resume", "scores", "on_round"}:
        raise FeduqError(
            f"validate judges one method without checkpoints or functions of yours. Leave {min(unused)} out."
        )
    named = {"method": method, "start_from": start_from, "loss": loss, "federation": federation}
    with seeded(0):
        return Validation(validate_all(check_arguments("validate", model, data, {**settings, **named}), data))


def calibrate(predictor: Predictor, data: Any, **settings: Unpack[CalibrateKeywords]) -> Predictor:
    """Adapt a trained model's probabilities, thresholds and false alarms to one site's labelled rows.

    Its promises then hold for rows like these. The weights stay as they are, and no other site is needed.

    Args:
        predictor: The trained model, which is not changed.
        data: One data set of labelled rows. Rows that trained the model are left out, or in a cross-ensemble scored by
            the member that never saw them. `calibration_share=1` says that all rows are new.
        settings: The settings for decisions and for reading a table. The defaults are the model's own.

    Returns:
        A new predictor.
    """
    if not isinstance(predictor, Predictor):
        raise FeduqError("calibrate takes a predictor. Open a saved model with feduq.load.")
    with seeded(0):
        return Predictor(calibrate_at_site(unwrap(predictor), data, settings))


def evaluate(
    predictor: Predictor | ExternalMethod,
    test: Any = None,
    ood: Any = None,
    *,
    scores: Mapping[str, Score] | None = None,
    target: str | None = None,
    federation: Folder | None = None,
    sites: str | Sequence[str] | None = None,
    fgsm: float | None = None,
) -> dict[str, Any]:
    """Judge a trained model on test rows and unfamiliar input.

    Args:
        predictor: A predictor, or any function from `x` to probabilities `[S, N, K]`.
        test: A data set, or a list or dict of them.
        ood: Unfamiliar input, in the same forms. It needs no labels.
        scores: More uncertainty scores, as for `fit`.
        target: A table's column of labels, where it is not the one that the predictor was trained on.
        federation: A coordinator's folder. Its sites' own test rows then take the place of `test`.
        sites: Those of its sites that take part. Default: all.
        fgsm: Also attack the test rows by a step of this size, and judge them as one more unfamiliar set.

    Returns:
        One run of results.json, as a dict.
    """
    scores, given = scores or {}, {"target": target, "fgsm": fgsm}
    check_functions("scores", scores)
    if federation is not None:
        if test is not None or scores or not isinstance(predictor, Predictor):
            raise FeduqError(
                "Sites judge a predictor on their own rows, and run no function of yours. Drop test and scores."
            )
        return evaluate_at_sites(unwrap(predictor), Path(federation), ood, given | {"sites": sites}).runs[0]
    if sites:
        raise FeduqError("sites chooses among real sites. Pass federation, or leave it out.")
    if isinstance(predictor, Predictor):
        model = unwrap(predictor)
        check_scores(scores, model.schema.task.outputs)
        return evaluate_here(
            replace(model, scores={**model.scores, **with_predictor(scores, predictor)}), test, ood, given
        ).runs[0]
    if not callable(predictor):
        raise FeduqError("evaluate takes a predictor or a function. Open a saved model with feduq.load.")
    if fgsm is not None:
        raise FeduqError("fgsm needs gradients, which a function does not give. Pass a predictor.")
    name = getattr(predictor, "__name__", type(predictor).__name__)
    sets = read_evaluation_sets(test, ood, parse_settings({"target": target}), [target] if target else [], {})
    if not sets.tests:
        raise FeduqError("There are no test rows to judge the function on.")
    return evaluate_external(name, predictor, sets, None, 0, scores).run


def monitor(predictor: Predictor, x: Any, by: Any = None) -> dict[str, Any]:
    """Say whether new rows have drifted from those that a model was trained on, or last calibrated on.

    It checks the share of unfamiliar rows, the mix of predictions and each column. A shift is drift only if it is both
    significant and large enough to matter.

    Args:
        predictor: The trained model.
        x: The new rows, in any form that `predict` takes. They need no labels. A table's file is read part by part.
        by: A column, or an array with one value for each row. Each value's rows are then also judged apart, dates by
            day, month or year, and a number by its cut points, as in `"AGE:65:80"`.

    Returns:
        The content of monitor.json, with the verdict as `drift` and the most moved of the `columns` first.
    """
    if not isinstance(predictor, Predictor):
        raise FeduqError("monitor takes a predictor. Open a saved model with feduq.load.")
    model = replace(unwrap(predictor), scores={})
    return monitor_rows(model, x, by, model.reading({}))


def load(
    path: Folder,
    model: Model | None = None,
    *,
    device: str = "auto",
    scores: Mapping[str, Score] | None = None,
    method: Method | None = None,
    backbone: Folder | None = None,
) -> Predictor:
    """Open a saved model. No code is stored with it, so whatever code of yours it needs is passed again.

    Args:
        path: The folder that `Predictor.save` or `feduq fit` wrote.
        model: Your factory, if the model is your own.
        device: A torch device. The default is CUDA where there is one, but not for a small table model.
        scores: Your own uncertainty scores, as for `fit`.
        method: Your `Method`, if it has a `link`.
        backbone: A folder or name that holds the model's backbone, if that is no longer where it was in training.

    Returns:
        The trained model.
    """
    check_functions("scores", scores or {})
    if not isinstance(method, Method | None):
        raise FeduqError("method is the feduq.Method that the model was trained with. A built-in one needs no naming.")
    link, place = parts_of(method)[0].link if method else None, None if backbone is None else str(backbone)
    return Predictor(load_model(Path(path), model, device, scores or {}, link, backbone=place))
