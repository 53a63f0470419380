"""The part of an ONNX graph that encodes a table's columns, as `TableEncoder` and `WindowEncoder` do."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_, or_

import numpy as np
import pyarrow as pa

from feduq.calibration.subgroups import Subgrouping
from feduq.data.rows import Array
from feduq.data.tables.column_names import category, key
from feduq.data.tables.number_and_date_parsing import parse_numbers
from feduq.data.tables.table import Table
from feduq.encoders.feature import FARTHEST, DatePart, Feature
from feduq.encoders.window import WindowEncoder
from feduq.inference.export.columns import InputColumn, category_names, check_category_names
from feduq.inference.export.graph import ROWS, Encoded, Graph, Value
from feduq.inference.export.spellings import as_numbers, index_among, is_missing
from feduq.inference.trained_model import TrainedModel

_DAYS_IN_400_YEARS, _MARCH_OF_YEAR_0 = 146097, -719468


class TableInputs:
    """The inputs of a graph for a table's columns. Each is [N], or for `windows` [N, window]."""

    def __init__(
        self, graph: Graph, model: TrainedModel, columns: Mapping[str, InputColumn], windows: WindowEncoder | None
    ) -> None:
        self._graph, self._model, self._columns, self._windows = graph, model, columns, windows
        self._window = windows.window if windows else 0
        self._values = {name: self._input(column) for name, column in columns.items()}

    def encoded(self, table: Table | None) -> Encoded:
        """Return the encoded rows. `table` may have the names of categories that the model knows by a digest."""
        features, parts, gaps, unseen = self._model.schema.features, [], [], []
        check_category_names(features, table)
        if numeric := [feature for feature in features if feature.kind != "category"]:
            x, gap = self._numbers(numeric)
            parts, gaps = [x], [gap]
        for feature in features:
            if feature.kind == "category":
                x, blank, unlisted = self._category(feature, category_names(feature, table))
                parts.append(x)
                gaps.append(blank & (not feature.expects_gaps))
                unseen.append(unlisted & (not feature.expects_unlisted))
        x, never = self._graph.concat(parts, 1), gaps[0] & False
        impossible = [self._impossible(feature) for feature in features if feature.possible]
        novel = reduce(or_, gaps), reduce(or_, unseen, never), reduce(or_, impossible, never)
        return self._in_windows(self._windows, x, *novel[1:]) if self._windows else Encoded(x, novel, self.subgroups())

    def _in_windows(self, encoder: WindowEncoder, x: Value, unseen: Value, impossible: Value) -> Encoded:
        """Return the encoded rows as windows, with what `WindowEncoder` finds novel or unreadable in them."""

        def cut(values: Value) -> Value:
            return values.op("Reshape", [-1, self._window])

        numbers, gappy, dead, at_rest = cut(impossible).any(1), [], [], []
        for feature in encoder.features:
            values, (most_gaps, most_repeats) = self._values[key(feature.name)], encoder.limits(feature)
            marks = self._columns[key(feature.name)].marks
            gaps = cut(is_missing(values, marks) if feature.kind == "category" else values.op("IsNaN")).count(1)
            gappy.append(gaps >= most_gaps + 1.0)
            if feature.kind == "number":
                before, after = (cut(values).take(np.arange(self._window - 1) + shift, 1) for shift in (0, 1))
                numbers = numbers | ((repeats := before.op("Equal", after).count(1)) >= most_repeats + 1.0)
                if feature in encoder.readings:
                    dead.append(gaps + repeats >= self._window - 1.0 if encoder.lively else gaps >= float(self._window))
                    at_rest.append(self._last(values).op("Equal", 0.0))
        x = x.op("Reshape", [-1, *encoder.shape[::-1]]).op("Transpose", perm=[0, 2, 1])
        novel = reduce(or_, gappy), cut(unseen).any(1), numbers
        unreadable = novel[0] | (reduce(and_, dead) & ~reduce(and_, at_rest)) if dead else novel[0]
        return Encoded(x, novel, self.subgroups(), unreadable=unreadable)

    def subgroups(self) -> Value | None:
        """Return the number of each row's subgroup in each column, [N, columns], or None without subgroups."""
        places, first = [], 0
        for own in self._model.calibrated.subgroups:
            places.append(self._last(self._subgroup(own)) + first)
            first += len(own.names)
        return self._graph.stack(places, 1) if places else None

    def _input(self, column: InputColumn) -> Value:
        """Declare a column's input, and return it in one dimension, with NaN for a number that stands for missing."""
        dtype, shape = str if column.kind == "category" else float, [self._window] if self._window else []
        values = self._graph.input(column.input_name, dtype, [ROWS, *shape])
        values = values.op("Reshape", [-1]) if self._window else values
        if column.kind != "number" or column.clock or not column.marks:
            return values
        return values.unsqueeze(1).op("Equal", _numbers_of(column.marks)).any(1).where(np.nan, values)

    def _last(self, values: Value) -> Value:
        """Return the values of the rows that end the windows, or without windows all."""
        return values.op("Reshape", [-1, self._window]).take(-1, 1) if self._window else values

    def _numbers(self, features: Sequence[Feature]) -> tuple[Value, Value]:
        """Return the network's inputs for the numbers and dates, and a mask of the rows with an unseen gap."""
        numbers = [number for feature in features for number in (feature, *feature.parts)]
        columns = [(self._values[key(own.name)], own.part) for own in numbers]
        values = self._graph.stack([_date_part(own, part) if part else own for own, part in columns], 1)
        absent = values.op("IsNaN")
        scaled = (values - [float(own.mean) for own in numbers]) / [float(own.std) for own in numbers]
        both = self._graph.concat([absent.where(0.0, scaled.op("Clip", -FARTHEST, FARTHEST)), absent.cast(float)], 1)
        order, unexpected = list[int](), list[bool]()
        for feature in features:
            start, count = len(unexpected), 1 + len(feature.parts)
            order += [*range(start, start + count), *[len(numbers) + start] * feature.missing]
            unexpected += [not feature.expects_gaps] * count
        return both.take(order, 1).cast(np.float32), (absent & unexpected).any(1)

    def _impossible(self, feature: Feature) -> Value:
        """Return a mask of the rows whose number lies in none of the feature's ranges."""
        values, (lows, highs) = self._values[key(feature.name)], np.array(feature.possible, float).T
        inside = (values.unsqueeze(1) >= lows) & values.unsqueeze(1).op("LessOrEqual", highs)
        return ~(inside.any(1) | values.op("IsNaN"))

    def _category(self, feature: Feature, names: Sequence[str | None]) -> tuple[Value, Value, Value]:
        """Return a column's one-hot inputs, and masks of the rows whose cell is blank and whose value is unlisted."""
        strings = self._values[key(feature.name)]
        blank, slots = is_missing(strings, self._columns[key(feature.name)].marks), index_among(strings, names)
        unlisted = slots.op("Equal", -1) & ~blank
        slots = unlisted.where(len(names), slots) if feature.rare else slots
        slots = blank.where(feature.width - 1 if feature.missing else -1, slots)
        return slots.unsqueeze(1).op("Equal", np.arange(feature.width)).cast(np.float32), blank, unlisted

    def _subgroup(self, own: Subgrouping) -> Value:
        """Return each row's index among the subgroups of one column, as `Subgrouping.places` does."""
        column, values, missing = self._columns[key(own.column)], self._values[key(own.column)], len(own.names) - 1
        blank = is_missing(values, column.marks) if column.kind == "category" else values.op("IsNaN")
        if own.cuts:
            values = as_numbers(values) if column.kind == "category" else values
            passed = (values.unsqueeze(1) >= np.array(own.cuts, float)).count(1)
            return (blank | values.op("IsNaN")).where(missing, passed.cast(np.int64))
        if column.kind == "category":
            places = index_among(values, [*map(category, own.values)])
        else:
            equal = values.unsqueeze(1).op("Equal", _numbers_of([*own.values, "none"])).cast(float)
            places = equal.op("MatMul", np.arange(1.0, len(own.values) + 2)[:, None]).take(0, 1).cast(np.int64) - 1
        return blank.where(missing, (places >= 0).where(places, len(own.values)))


def _numbers_of(words: Sequence[str]) -> Array:
    return parse_numbers(pa.array(list(words))).readings[0]


def _date_part(days: Value, part: DatePart) -> Value:
    """Return the weekday from Monday, the month from January or the hour of each date, counted from 0."""
    hours = _floor(days * 24.0 + 1e-6)
    whole = _floor(hours / 24.0)
    if part != "month":
        return _remainder(hours, 24) if part == "hour" else _remainder(whole + 3.0, 7)  # day 0 was a Thursday
    # Hinnant's civil_from_days, in years that begin in March and so end in the leap day.
    day = _remainder(whole - float(_MARCH_OF_YEAR_0), _DAYS_IN_400_YEARS)
    year = _floor((day - _floor(day / 1460.0) + _floor(day / 36524.0) - _floor(day / 146096.0)) / 365.0)
    of_year = day - (year * 365.0 + _floor(year / 4.0) - _floor(year / 100.0))
    return _remainder(_floor((of_year * 5.0 + 2.0) / 153.0) + 2.0, 12)


def _floor(values: Value) -> Value:
    return values.op("Floor")


def _remainder(values: Value, divisor: int) -> Value:
    return values - _floor(values / float(divisor)) * float(divisor)
