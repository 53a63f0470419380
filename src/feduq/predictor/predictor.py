"""A trained model."""

import threading
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.rows import Array, Rows
from feduq.errors import FeduqError, cause
from feduq.models.builtin import BUILT_IN
from feduq.models.factories import Factory, bind, own_factory
from feduq.models.network import Network, choose_device
from feduq.models.posterior import Posterior, Sampler
from feduq.output import staged
from feduq.predictor import storage
from feduq.predictor.prediction import Prediction, from_probabilities, joined
from feduq.predictor.scores import Score, check_scores
from feduq.predictor.storage import Record

# A network's module is scratch space, which the predictors of one comparison share.
_RUNNING = threading.RLock()


class Predictor:
    """What `fit` and `load` return. Its constructor and its names with an underscore are internal."""

    def __init__(
        self,
        record: Record,
        network: Network,
        posterior: Posterior,
        factory: Factory | None,
        scores: Mapping[str, Score],
    ) -> None:
        self._record, self._network, self._posterior = record, network, posterior
        self._factory, self._scores = factory, scores
        self._schema = record.setup.schema
        self._sampler = Sampler(network, posterior)

    @property
    def method(self) -> str:
        return self._record.method

    @property
    def classes(self) -> list[Any]:
        """The labels, sorted: the order of the columns of all probabilities."""
        return list(self._schema.classes)

    @property
    def config(self) -> dict[str, Any]:
        """The settings that it was trained with, those that feduq chose included."""
        return dict(self._record.config)

    def predict(self, x: Any) -> Prediction:
        """Probabilities, labels and uncertainty scores for each row."""
        rows = self._read(x)
        return joined(self._predictions(rows, self._scores), len(rows))

    def sample(self, x: Any) -> Array:
        """[S, N, K]: the probabilities of each member or draw."""
        rows = self._read(x)
        result, start = np.empty((len(self._posterior), len(rows), self._schema.outputs)), 0
        for samples in self._samples(rows):
            result[:, start : start + samples.shape[1]] = samples
            start += samples.shape[1]
        return result

    def state_dicts(self) -> list[dict[str, Tensor]]:
        """One ordinary state_dict for each member, on the CPU."""
        members = self._posterior.members
        with _RUNNING:
            return [self._network.state_dict(members[m]) for m in range(len(members))]

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a folder that `feduq.load` opens."""
        with staged(Path(path), overwrite) as folder:
            storage.write(folder, self._record, self._posterior, self._network.layout)

    def __repr__(self) -> str:
        return f"<Predictor {self.method}, {self._record.setup.model.name}, {len(self._posterior)} predictions a row>"

    def _read(self, x: Any) -> Rows:
        return sources.read(x, "The input", Settings(), labelled=False)

    def _predictions(self, rows: Rows, scores: Mapping[str, Score]) -> Iterator[Prediction]:
        classes = np.array(self._schema.classes)
        return (from_probabilities(samples, classes, scores) for samples in self._samples(rows))

    def _samples(self, rows: Rows) -> Iterator[Array]:
        schema, step = self._schema, self._sampler.rows_at_once
        schema.check(rows)
        if not len(rows):
            yield np.empty((len(self._posterior), 0, schema.outputs))
        for start in range(0, len(rows), step):
            x = schema.feed(schema.store(rows.x[start : start + step]).to(self._network.device))
            try:
                with _RUNNING:
                    samples = self._sampler(x).cpu().double().softmax(-1).numpy()
            except (RuntimeError, IndexError) as error:
                raise FeduqError(f"The model failed on {rows.origin} ({cause(error)}).") from error
            if not np.isfinite(samples).all():
                row = start + np.isnan(samples).any((0, 2)).argmax()
                raise FeduqError(
                    f"{rows.origin}: the model's output for row {row} is not finite. Its values are extreme, "
                    "or training diverged and needs a lower lr."
                )
            yield samples


def restore(saved: storage.Saved, model: Any, device: str, scores: Mapping[str, Score]) -> Predictor:
    setup = saved.record.setup
    factory = None if model is None else own_factory(model)
    if factory is None and setup.model.name not in BUILT_IN:
        raise FeduqError(
            f"{saved.path} was trained with your own model ({setup.model.name}), and loading runs no code that "
            "a file names. Pass it again, with model= or --model file.py:factory."
        )
    check_scores(scores, setup.schema.outputs)
    network = Network(bind(setup.model, factory, setup.schema), setup.schema, choose_device(device))
    return Predictor(saved.record, network, saved.posterior(network.layout).to(network.device), factory, scores)
