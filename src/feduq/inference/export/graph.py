"""A builder of ONNX graphs, whose values can be combined with Python's operators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from feduq.errors import FeduqError

OPSET, _IR_VERSION = 20, 9  # the first that have RegexFullMatch
ROWS = "N"
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less some room for the nodes

Shape = Sequence[int | str]


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. A Python float beside it is a double, and an int is an int64."""

    graph: "Graph"
    name: str

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        """Apply an ONNX operator with this value as its first input."""
        return self.graph.op(kind, self, *others, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __ge__(self, other: Any) -> "Value":
        return self.op("GreaterOrEqual", other)

    def __and__(self, other: Any) -> "Value":
        return self.op("And", other)

    def __or__(self, other: Any) -> "Value":
        return self.op("Or", other)

    def __invert__(self) -> "Value":
        return self.op("Not")

    def cast(self, dtype: DTypeLike) -> "Value":
        return self.op("Cast", to=_element_type(dtype))

    def count(self, axis: int) -> "Value":
        """Count the true entries of this mask along one axis, as a double."""
        return self.cast(float).op("ReduceSum", [axis], keepdims=0)

    def any(self, axis: int) -> "Value":
        return self.count(axis) >= 1.0

    def take(self, indices: Any, axis: int) -> "Value":
        return self.op("Gather", indices, axis=axis)

    def unsqueeze(self, axis: int) -> "Value":
        return self.op("Unsqueeze", [axis])

    def where(self, if_true: Any, if_false: Any) -> "Value":
        """Choose between two values by this mask."""
        return self.op("Where", if_true, if_false)


@dataclass(frozen=True)
class Encoded:
    """What a graph knows of its rows before the network runs, and what a caller must know to give them."""

    x: Value  # the network's input
    novel: tuple[Value, ...] = ()  # [N] each: the row has a gap, a category and a number unlike any in training
    subgroups: Value | None = None  # [N, columns], as `memberships` gives them
    metadata: Mapping[str, str] = field(default_factory=dict)
    advice: str = ""
    unreadable: Value | None = None  # [N]


class Graph:
    """An ONNX graph that is being built. Equal constants are stored once."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[bytes, onnx.TensorProto] = {}
        self._names = self._bytes = 0

    def new_name(self) -> str:
        """Return a name for an inner value. It holds two spaces in a row, as no column's name does."""
        self._names += 1
        return f"v  {self._names}"

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))
        return Value(self, name)

    def output(self, name: str, value: Value, dtype: DTypeLike, shape: Shape) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _element_type(dtype), shape))

    def constant(self, values: Any) -> Value:
        array = np.asarray(values)
        tensor = numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array)
        if (key := sha256(tensor.SerializeToString()).digest()) not in self._constants:
            tensor.name, self._constants[key] = self.new_name(), tensor
            self._bytes += array.nbytes
            if self._bytes > _LARGEST_FILE:
                raise FeduqError(
                    "The model cannot be exported: its weights pass the 2 GB that one ONNX file holds. "
                    "Train fewer members or samples, or a smaller network."
                )
        return Value(self, self._constants[key].name)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node with one output. An input that is no `Value` becomes a constant."""
        names = [(own if isinstance(own, Value) else self.constant(own)).name for own in inputs]
        self.nodes.append(helper.make_node(kind, names, [name := self.new_name()], **attributes))
        return Value(self, name)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        return self.op("Concat", *values, axis=axis)

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        return self.concat([value.unsqueeze(axis) for value in values], axis)

    def to_bytes(self, metadata: Mapping[str, str]) -> bytes:
        """Return the contents of the ONNX file."""
        used = {name for node in self.nodes for name in names_read(node)}
        constants = [tensor for tensor in self._constants.values() if tensor.name in used]
        graph = helper.make_graph(self.nodes, "feduq", self._inputs, self._outputs, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="feduq")
        helper.set_model_props(model, dict(metadata))
        return bytes(model.SerializeToString())


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the branches or the body of a node such as `If` or `Loop`."""
    return [own.g for own in node.attribute if own.type == onnx.AttributeProto.GRAPH]


def names_read(node: onnx.NodeProto) -> list[str]:
    """Return the names of the values that a node and the nodes inside it read."""
    return [*node.input, *(name for body in subgraphs(node) for inner in body.node for name in names_read(inner))]


def _element_type(dtype: DTypeLike) -> int:
    own = np.dtype(dtype)
    return int(onnx.TensorProto.STRING if own.kind in "OU" else helper.np_dtype_to_tensor_dtype(own))
