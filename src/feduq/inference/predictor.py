"""`Predictor`, the public face of a trained model."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from feduq.atomic_write import check_folder, staged
from feduq.data.rows import Array
from feduq.inference.batch_prediction import sample_batches
from feduq.inference.coefficients import coefficient_table
from feduq.inference.explanations import Explainer
from feduq.inference.model_files import write_model
from feduq.inference.trained_model import TrainedModel
from feduq.inference.user_scores import with_predictor
from feduq.models.network import RUNNING
from feduq.models.posterior import Posterior, Sampler
from feduq.tasks.prediction import Prediction


class Predictor:
    """A trained model, as `fit` and `load` return it. Its constructor is internal.

    Its methods take `x` in any form that training takes: an array, a tensor, a DataFrame, a Dataset, or the path of a
    file or an image folder. Below, N counts the rows, S the predictions for each row, and K the classes.
    """

    def __init__(self, model: TrainedModel) -> None:
        self._model = replace(model, scores=with_predictor(model.scores, self))

    @property
    def method(self) -> str:
        """The name of the method that trained it."""
        return self._model.record.method

    @property
    def classes(self) -> list[Any]:
        """The labels, sorted: the order of the columns of all probabilities. It is empty in regression."""
        return list(self._model.schema.classes)

    @property
    def config(self) -> dict[str, Any]:
        """The settings that it was trained with, those that feduq chose included."""
        return dict(self._model.record.config)

    def predict(self, x: Any) -> Prediction:
        """Give the answer, the uncertainty scores and the status of each row."""
        return self._model.predict(self._model.read(x), explain=True)

    def explain(self, x: Any) -> pd.DataFrame:
        """Give each column's part in the answer for each row of a table, with a line for each row.

        A line adds up to the row's answer minus that of the typical row, which has each number's mean and the commonest
        categories. The answer is the predicted value, or log-odds: of the second of two classes, of an event by the
        horizon, or with more classes of the predicted one.
        """
        explainer = Explainer(self._model)
        table = self._model.read(x).x
        index = None if table.frame is None else table.frame.index
        return pd.DataFrame(explainer.parts(table), index, explainer.columns)

    def sample(self, x: Any) -> Array:
        """Give each member's or draw's probabilities before calibration, `[S, N, K]`.

        In regression it gives each one's mean and standard deviation, `[S, N, 2]`.
        """
        model, start = self._model, 0
        rows = model.read(x)
        result = np.empty((len(model.posterior), len(rows), model.schema.task.outputs))
        for batch in sample_batches(model.sampler, rows):
            result[:, start : (start := start + len(batch.inputs))] = batch.samples
        return result

    def features(self, x: Any) -> Array:
        """Give what the first member's last layer gets for each row, `[N, D]` in float32.

        The last layer is the last `nn.Linear` to be called, or the one that the setting `head` names. A model that has
        neither gives its outputs.
        """
        model = self._model
        sampler = Sampler(model.network, Posterior(model.posterior.members[:1]))
        no_rows = sampler.with_features(model.network.example(2)).features[0, :0]
        batches = sample_batches(sampler, model.read(x))
        return torch.cat([no_rows, *(own.features[0] for own in batches)]).cpu().numpy()

    def coefficients(self) -> pd.DataFrame:
        """Give a `linear` model's coefficients by term: `estimate`, its 95% interval `lower` to `upper`, and `p_value`.

        They are the maximum-likelihood fit of all rows, in the columns' own units. Odds ratios and hazard ratios are
        `exp(estimate)`. It warns of terms and rows that were left out, and raises `FeduqError` if there are none.
        """
        return coefficient_table(self._model.record)

    def state_dicts(self) -> list[dict[str, Tensor]]:
        """Give one ordinary `state_dict` for each member, on the CPU. For a Gaussian posterior it is the mean."""
        members = self._model.posterior.members
        with RUNNING:
            return [self._model.network.state_dict(members[m]) for m in range(len(members))]

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a folder that `feduq.load` opens. An existing model there is replaced only with `overwrite`."""
        check_folder(Path(path), overwrite, "results.json")
        with staged(Path(path), overwrite) as folder:
            write_model(folder, self._model)

    def export(self, path: str | PathLike[str], overwrite: bool = False, *, data: Any = None) -> None:
        """Write one ONNX file that encodes its input and gives the whole answer. It needs the extra `export`.

        The file is first checked against `predict` on made-up rows, and on the first 2,000 of `data` if you pass any.
        An existing file is replaced only with `overwrite`.
        """
        from feduq.inference.export.onnx_file import write_onnx

        write_onnx(self._model, Path(path), overwrite, data)

    def __repr__(self) -> str:
        model = self._model
        return f"<Predictor {self.method}, {model.record.setup.model.name}, {len(model.posterior)} predictions a row>"


def unwrap(predictor: Predictor) -> TrainedModel:
    """Return the trained model behind a predictor, for feduq's own code."""
    return predictor._model
