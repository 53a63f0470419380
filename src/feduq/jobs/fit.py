"""One `fit` from start to end."""

from dataclasses import replace
from typing import Any

import pandas as pd

from feduq.data import sources
from feduq.errors import collect_for_card
from feduq.inference.model_files import shared_files
from feduq.inference.predictor import Predictor, unwrap
from feduq.jobs.coefficients import with_coefficients
from feduq.jobs.held_out_check import check_on_held_out
from feduq.jobs.resume_check import open_checkpoints
from feduq.jobs.setup import set_up
from feduq.jobs.startup_log import log_startup
from feduq.jobs.worker_connection import builder, real_sites
from feduq.methods.registry import applicable
from feduq.planning.arguments import Arguments
from feduq.planning.datasets import read_job_datasets, split_rows, with_split


def fit_one(arguments: Arguments, data: Any) -> Predictor:
    """Read the data, set the federation up, and train and calibrate one method."""
    method = arguments.settings.method
    arguments = replace(arguments.variants.get(method, arguments), positive=arguments.positive)
    datasets = read_job_datasets(arguments, data, None, None)
    settings = with_split(replace(arguments.settings, methods=None, fgsm=None), datasets)
    checkpoints = open_checkpoints(arguments, datasets, "fit")
    build = builder(arguments.factory, settings)
    with real_sites(arguments.federation, "fit", settings, build, checkpoints) as sites:
        with collect_for_card() as said:
            workers = sites or split_rows(datasets, settings, False)[0]
            federation = set_up(arguments, settings, workers, checkpoints, build if sites else None)
            method = federation.plan.settings.method
            applicable({method: (arguments.methods[method], federation.coordinator)}, [method])
            log_startup(federation)
            model = unwrap(federation.for_methods([method]).fit(method))
        of_data = said.pop("data", [])
        record = replace(model.record, data_warnings=of_data, promise_warnings=said, target_name=_target_name(data))
        model = replace(model, record=record, scores=arguments.scores)
        model = check_on_held_out(model, federation.coordinator)
        model = with_coefficients(model, federation.coordinator.workers, settings.min_rows)
        if sites:
            sites.deliver(shared_files(model))
        return Predictor(model)


def _target_name(data: Any) -> str | None:
    """Return the name of the labels, if all data sets are pairs (x, y) with a Series of the same name as y."""
    labels = [own[-1] if isinstance(own, tuple) else None for own in sources.named(data, "").values()]
    names = {y.name if isinstance(y, pd.Series) and isinstance(y.name, str) else None for y in labels}
    return names.pop() if len(names) == 1 else None
