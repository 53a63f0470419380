"""A trained model."""

from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.atomic_write import check_folder, staged
from feduq.calibration.mahalanobis import as_vectors
from feduq.config.settings import READING, Settings, parse_settings
from feduq.data import sources
from feduq.data.rows import Array, Rows
from feduq.encoders.table import warn_of_shifts
from feduq.errors import FeduqError, cause, warn
from feduq.experiment.calibrate import Calibrated
from feduq.inference import model_files
from feduq.inference.model_files import Record
from feduq.inference.prediction import Prediction, from_samples, joined
from feduq.inference.scores import Score, check_scores
from feduq.models.architectures import BUILT_IN
from feduq.models.factories import Factory, bind, own_factory
from feduq.models.network import RUNNING, Network, choose_device
from feduq.models.objective import as_samples
from feduq.models.posterior import Posterior, Sampler

Change = Callable[[Tensor, slice], Tensor]  # of the network's input for a stretch of the rows


class Predictor:
    """What `fit` and `load` return. Its constructor and its names with an underscore are internal."""

    def __init__(
        self,
        record: Record,
        network: Network,
        posterior: Posterior,
        calibrated: Calibrated,
        factory: Factory | None,
        scores: Mapping[str, Score],
    ) -> None:
        self._record, self._network, self._posterior = record, network, posterior
        self._calibrated, self._factory, self._scores = calibrated, factory, scores
        self._schema = record.setup.schema
        self._sampler = Sampler(network, posterior)

    @property
    def method(self) -> str:
        return self._record.method

    @property
    def classes(self) -> list[Any]:
        """The labels, sorted: the order of the columns of all probabilities. Empty in regression."""
        return list(self._schema.classes)

    @property
    def config(self) -> dict[str, Any]:
        """The settings that it was trained with, those that feduq chose included."""
        return dict(self._record.config)

    def predict(self, x: Any) -> Prediction:
        """The answer, the uncertainty scores and the status of each row."""
        rows = self._read(x)
        return joined(self._predictions(rows, self._scores), len(rows))

    def sample(self, x: Any) -> Array:
        """[S, N, K]: each member's or draw's probabilities, or in regression its mean and standard deviation."""
        rows = self._read(x)
        result, start = np.empty((len(self._posterior), len(rows), self._schema.outputs)), 0
        for samples, _ in self._samples(rows):
            result[:, start : start + samples.shape[1]] = samples
            start += samples.shape[1]
        return result

    def state_dicts(self) -> list[dict[str, Tensor]]:
        """One ordinary state_dict for each member, on the CPU."""
        members = self._posterior.members
        with RUNNING:
            return [self._network.state_dict(members[m]) for m in range(len(members))]

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a folder that `feduq.load` opens."""
        check_folder(Path(path), overwrite, "results.json")
        with staged(Path(path), overwrite) as folder:
            model_files.write(folder, self._record, self._posterior, self._calibrated, self._network.layout)

    def __repr__(self) -> str:
        return f"<Predictor {self.method}, {self._record.setup.model.name}, {len(self._posterior)} predictions a row>"

    def _reading(self, changes: Mapping[str, Any]) -> Settings:
        """Files are read as in training, but for the changes."""
        saved = {name: self._record.config.get(name) for name in READING}
        return parse_settings(saved | {name: value for name, value in changes.items() if value is not None})

    def _read(self, x: Any) -> Rows:
        rows = sources.read(
            x, "The input", self._reading({}), False, [feature.name for feature in self._schema.features]
        )
        self._check(rows)
        return rows

    def _check(self, rows: Rows) -> None:
        self._schema.check(rows)
        warn_of_shifts(self._schema.features, rows.x)

    def _predictions(
        self, rows: Rows, scores: Mapping[str, Score], change: Change | None = None
    ) -> Iterator[Prediction]:
        novel = self._schema.novel(rows.x)
        for samples, distance in self._samples(rows, change):
            part = from_samples(samples, self._schema, scores, distance, self._calibrated.calibration)
            if part.status is not None:
                part.status[novel[: len(part)]] = "unfamiliar"
            novel = novel[len(part) :]
            yield part

    def _samples(self, rows: Rows, change: Change | None = None) -> Iterator[tuple[Array, Tensor | None]]:
        """With each row's distance, for rows that the schema has checked."""
        distance = self._calibrated.distance
        if not len(rows):
            nothing = np.ones((len(self._posterior), 0, self._schema.outputs))
            yield nothing, torch.zeros(0, dtype=torch.float64) if distance else None
        start = 0
        try:
            for x in self._sampler.batches(rows.x):
                x = change(x, slice(start, start + len(x))) if change else x
                outputs, features = self._sampler.with_features(x)
                samples = as_samples(outputs.cpu(), self._schema).numpy()
                if not np.isfinite(samples).all():
                    row = start + np.isfinite(samples).all((0, 2)).argmin()
                    raise FeduqError(
                        f"{rows.origin}: the model's output for row {row} is not finite. "
                        "Its values are extreme, or training diverged and needs a lower lr."
                    )
                start += samples.shape[1]
                yield samples, distance(as_vectors(features, x, self._schema)) if distance else None
        except (RuntimeError, IndexError) as error:
            raise FeduqError(f"The model failed on {rows.origin} ({cause(error)}).") from error


def restore(saved: model_files.Saved, model: Any, device: str, scores: Mapping[str, Score]) -> Predictor:
    setup = saved.record.setup
    factory = None if model is None else own_factory(model)
    if factory is None and setup.model.name not in BUILT_IN:
        raise FeduqError(
            f"{saved.path} was trained with your own model ({setup.model.name}), and loading runs no code that "
            "a file names. Pass it again, with model= or --model file.py:factory."
        )
    old, new = setup.model.name.rpartition(":")[2].rpartition(".")[2], getattr(factory, "__name__", "")
    if old != new and old.isidentifier() and new.isidentifier():
        warn(f"{saved.path} was trained with {old}, and is now opened with {new}. Is that the same network?")
    check_scores(scores, setup.schema.outputs)
    network = Network(bind(setup.model, factory, setup.schema), setup.schema, choose_device(device), setup.model.head)
    posterior = saved.posterior(network.layout).to(network.device)
    return Predictor(saved.record, network, posterior, saved.calibrated, factory, scores)
