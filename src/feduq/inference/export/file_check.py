"""Checking an ONNX file in onnxruntime against the model that it was made from."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnxruntime

from feduq.data.rows import Array, Rows
from feduq.errors import FeduqError, cause
from feduq.inference.export.columns import InputColumn
from feduq.inference.export.inputs import input_values, usable_rows
from feduq.inference.export.outputs import arrays_of, output_keys
from feduq.inference.trained_model import TrainedModel

_TOLERANCE = 1e-3  # of a value's size plus its unit. The two runtimes add float32 up in different orders
_ON_THE_EDGE = 0.01  # the share of rows that such rounding may move past a threshold
_BATCH, _SINGLE_ROWS = 64, 2
_ONLY_FATAL = 4


class FileCheck:
    """An ONNX file that is open in onnxruntime, beside its model."""

    def __init__(self, content: bytes, model: TrainedModel, columns: Mapping[str, InputColumn]) -> None:
        self._model, self._columns = replace(model, scores={}), columns
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no common class
            raise _cannot_run(error) from error

    def compare(self, rows: Rows) -> int:
        """Refuse the file unless it answers as the model does, in batches and row by row. Return the rows compared."""
        if not len(rows := usable_rows(self._model, rows)):
            return 0
        expected = arrays_of(self._model.predict(rows))
        inputs = input_values(self._model, self._columns, rows)
        starts = sorted({*range(min(_SINGLE_ROWS + 1, len(rows))), *range(0, len(rows), _BATCH)})
        parts = [self._run(inputs, slice(*ends)) for ends in zip(starts, [*starts[1:], len(rows)], strict=True)]
        for name, key in output_keys(expected).items():
            got = np.concatenate([part[name] for part in parts])
            if got.shape != expected[key].shape or self._differs(key, got, expected[key]):
                raise FeduqError(
                    f'The model cannot be exported: on {rows.origin}, the file\'s "{name}" differs from that of '
                    "predict. The network must draw no random numbers, and answer each row without regard to others."
                )
        return len(rows)

    def _run(self, inputs: Mapping[str, Array], rows: slice) -> dict[str, Array]:
        try:
            values = self._session.run(None, {name: own[rows] for name, own in inputs.items()})
        except Exception as error:
            raise _cannot_run(error) from error
        return dict(zip((own.name for own in self._session.get_outputs()), values, strict=True))

    def _differs(self, key: str, got: Array, wanted: Array) -> bool:
        task = self._model.schema.task
        if key in task.words or wanted.dtype == bool:
            return bool((got != wanted).reshape(len(got), -1).any(1).sum() > max(1, _ON_THE_EDGE * len(got)))
        origin, unit = task.unit(key)
        return not np.allclose(got - origin, wanted - origin, _TOLERANCE, _TOLERANCE * unit)


def _cannot_run(error: Exception) -> FeduqError:
    return FeduqError(
        f"The model cannot be exported: onnxruntime cannot run it ({cause(error)[:300]}). "
        "Replace that operation in your module, and train again."
    )
