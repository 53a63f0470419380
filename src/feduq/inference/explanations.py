"""Each column's part in a row's answer: its Shapley value against a typical row (Štrumbelj and Kononenko 2010).

The columns of the typical row are given the row's values one after another, and each is credited with the change in the
answer. So the parts add up exactly. The orders are fixed, and each is also taken backwards, which is exact for
interactions of two columns.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array
from feduq.data.tables.column_names import tidy
from feduq.data.tables.table import Table
from feduq.errors import FeduqError
from feduq.inference.model_card.inputs import category_shares
from feduq.inference.trained_model import TrainedModel
from feduq.seeds import stream
from feduq.tasks.prediction import Prediction

_MOST_ORDERS, _STEPS = 8, 256  # pairs of orders, and the steps of all of them where the columns are many
_MOST_COLUMNS, _MOST_NAMED = 1000, 5
_VALUES = 2**22  # of input at a time


class Explainer:
    """Explains one model's answers for the rows of a table."""

    def __init__(self, model: TrainedModel) -> None:
        encoder = model.schema.encoder
        if not encoder.inputs_of or encoder.pretrained or len(encoder.shape) > 1:
            raise FeduqError(
                f"Only the answers for plain rows of a table are explained, and the model takes {encoder}."
            )
        if (count := len(encoder.inputs_of)) > _MOST_COLUMNS:
            raise FeduqError(f"Answers are explained for up to {_MOST_COLUMNS:,} columns, and the model has {count:,}.")
        self._model, self.columns = model, [own.name for own in encoder.inputs_of]
        self._typical, shares = torch.zeros(encoder.shape), category_shares(model.record, model.calibrated.distance)
        for own, place in encoder.inputs_of.items():  # a number is at its mean
            if own.kind == "category":
                self._typical[place.start + int(shares.get(own, np.ones(1))[: len(own.categories)].argmax())] = 1
        rng = stream("explanations")
        turns = np.array([rng.permutation(count) for _ in range(np.clip(_STEPS // count, 1, _MOST_ORDERS))])
        self._turns = np.concatenate([turns, count - 1 - turns])  # [orders, columns]: the step at which each changes
        self._widths = [place.stop - place.start for place in encoder.inputs_of.values()]

    def parts(self, x: Table) -> Array:
        """Return each column's part of each row's answer, [N, columns], on the scale of `Task.explained`."""
        return np.concatenate([np.zeros((0, len(self.columns))), *map(self._of_batch, self._batches(x))])

    def texts(self, x: Table, answers: Prediction) -> list[str]:
        """Return each row's largest parts in words, with its values. The last entry sums the others."""
        cells = [map(_shown, x.cells.column(name, optional=True).raw.take(x.rows).to_pylist()) for name in self.columns]
        texts, names = [], self._model.schema.task.explained_names(answers, self._model.record.config)
        for scale, parts, values in zip(names, self.parts(x), zip(*cells, strict=True), strict=True):
            order = np.argsort(-np.abs(parts), kind="stable")
            named = [f"{self.columns[at]} ({values[at]}) {parts[at]:+z.3g}" for at in order[:_MOST_NAMED] if parts[at]]
            rest = [f"others {parts[order[_MOST_NAMED:]].sum():+z.3g}"] * bool(parts[order[_MOST_NAMED:]].any())
            texts.append(f"{scale}: {'; '.join(named + rest) or 'as for the typical row'}")
        return texts

    def _batches(self, x: Table) -> Iterator[Tensor]:
        schema, step = self._model.schema, max(1, _VALUES // (len(self._typical) * (len(self.columns) + 1)))
        return (schema.encoder.feed(schema.store(x[start : start + step])) for start in range(0, len(x), step))

    def _of_batch(self, x: Tensor) -> Array:
        task, count = self._model.schema.task, len(self.columns)
        own, total = self._answers(x), np.zeros((len(x), count))
        for turns in self._turns:
            changed = torch.from_numpy(np.arange(count + 1)[:, None] > turns.repeat(self._widths))  # [steps, inputs]
            answers = self._answers(torch.where(changed, x[:, None], self._typical).flatten(0, 1))
            total += np.diff(task.explained(answers, own).reshape(len(x), count + 1))[:, turns]
        # A column that is as in the typical row has no part, whatever a batch's rounding gives.
        moved = np.add.reduceat((x != self._typical).numpy(), np.cumsum([0, *self._widths[:-1]]), 1)
        return np.where(moved, total / len(self._turns), 0.0)

    def _answers(self, x: Tensor) -> Prediction:
        model, sampler = self._model, self._model.sampler
        outputs = torch.cat([sampler(own.to(model.network.device)) for own in x.split(sampler.rows_at_once)], 1)
        return model.schema.task.predict(model.network.link(outputs).numpy(), model.calibrated)


def _shown(value: object) -> str:
    if value is None or value != value or value == "":
        return "empty"
    return f"{value:.6g}" if isinstance(value, float) else tidy(str(value))[:40]
