"""A trained model."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from feduq.atomic_write import check_folder, staged
from feduq.data.rows import Array
from feduq.inference.batch_prediction import sample_batches
from feduq.inference.model_files import write_model
from feduq.inference.trained_model import TrainedModel
from feduq.models.network import RUNNING
from feduq.tasks.prediction import Prediction


class Predictor:
    """What `fit` and `load` return. Its constructor and its names with an underscore are internal."""

    def __init__(self, model: TrainedModel) -> None:
        self._model = model

    @property
    def method(self) -> str:
        return self._model.record.method

    @property
    def classes(self) -> list[Any]:
        """The labels, sorted: the order of the columns of all probabilities. Empty in regression."""
        return list(self._model.schema.classes)

    @property
    def config(self) -> dict[str, Any]:
        """The settings that it was trained with, those that feduq chose included."""
        return dict(self._model.record.config)

    def predict(self, x: Any) -> Prediction:
        """The answer, the uncertainty scores and the status of each row."""
        return self._model.predict(self._model.read(x))

    def sample(self, x: Any) -> Array:
        """[S, N, K]: each member's or draw's probabilities, or in regression its mean and standard deviation."""
        rows = self._model.read(x)
        result, start = np.empty((len(self._model.posterior), len(rows), self._model.schema.task.outputs)), 0
        for _, samples, _ in sample_batches(self._model.sampler, rows):
            result[:, start : start + samples.shape[1]] = samples
            start += samples.shape[1]
        return result

    def state_dicts(self) -> list[dict[str, Tensor]]:
        """One ordinary state_dict for each member, on the CPU."""
        members = self._model.posterior.members
        with RUNNING:
            return [self._model.network.state_dict(members[m]) for m in range(len(members))]

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a folder that `feduq.load` opens."""
        check_folder(Path(path), overwrite, "results.json")
        with staged(Path(path), overwrite) as folder:
            write_model(folder, self._model)

    def __repr__(self) -> str:
        model = self._model
        return f"<Predictor {self.method}, {model.record.setup.model.name}, {len(model.posterior)} predictions a row>"


def unwrap(predictor: Predictor) -> TrainedModel:
    """The record behind a predictor, for feduq's own code."""
    return predictor._model
