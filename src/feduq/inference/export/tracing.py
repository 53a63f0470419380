"""Tracing torch code once with torch's exporter, and copying the result into a graph as often as it is needed."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.export import Dim

from feduq.errors import FeduqError, cause
from feduq.inference.export.graph import OPSET, Graph, Value, names_read, subgraphs

Tensors = dict[str, Tensor]


class Traced:
    """A function from named tensors to named tensors, as ONNX nodes."""

    def __init__(
        self, graph: Graph, function: Callable[[Tensors], Tensors], example: Tensors, free: Mapping[str, list[int]]
    ) -> None:
        """Trace the function on the example. `free` lists, for an input, the axes that may have any size."""
        self._graph, outputs = graph, list[str]()

        def run(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            results = function(dict(zip(example, tensors, strict=True)))
            outputs[:] = results
            return tuple(results.values())

        shapes = tuple(dict.fromkeys(free.get(name, ()), Dim.DYNAMIC) or None for name in example)
        try:
            with _quiet(), torch.no_grad():
                program = torch.export.export(
                    _Function(run).eval(), (tuple(example.values()),), dynamic_shapes=(shapes,)
                )
                converted = torch.onnx.export(program, opset_version=OPSET, verbose=False)
        except Exception as error:  # of torch's many kinds, or of the user's code
            if "specialized it to be a constant" in str(error):
                raise FeduqError(
                    "The model cannot be exported: its code fixes the number of rows, and the file must take any. "
                    "In your module and your link, write x.shape[0] in place of len(x), and do not loop over the rows "
                    "or branch on their number. The model needs no new training."
                ) from error
            raise FeduqError(
                f"The model cannot be exported: torch cannot convert it ({cause(_first(error))[:300]}). Its code must "
                "be torch operations that ONNX has, with no branch on the values or on the number of rows."
            ) from error
        assert converted is not None
        self._proto = proto = converted.model_proto.graph
        self._inputs = dict(zip(example, (own.name for own in proto.input), strict=True))
        self._outputs = dict(zip(outputs, (own.name for own in proto.output), strict=True))
        self._constants = {own.name: graph.constant(numpy_helper.to_array(own)).name for own in proto.initializer}
        self._copies: dict[tuple[int | str, ...], list[str]] = {}

    def __call__(self, output: str, inputs: Mapping[str, Value]) -> Value:
        """Add the nodes that one output needs to the graph.

        A node that was added before with the same inputs serves again. So the layers that members or draws have in
        common, such as all but the last under `laplace`, run once.
        """
        names = self._constants | {self._inputs[name]: value.name for name, value in inputs.items()}
        for place, node in self._needed(self._outputs[output]):
            key: tuple[int | str, ...] = (place, *(names.get(name, "") for name in names_read(node)))
            if key not in self._copies:
                self._graph.nodes.append(copy := onnx.NodeProto())
                copy.CopyFrom(node)
                self._rename(copy, dict(names))
                self._copies[key] = list(copy.output)
            names |= zip(node.output, self._copies[key], strict=True)
        return Value(self._graph, names[self._outputs[output]])

    def _needed(self, output: str) -> list[tuple[int, onnx.NodeProto]]:
        """Return the nodes that a value depends on, in order, each with its place."""
        wanted, nodes = {output}, []
        for place, node in reversed(list(enumerate(self._proto.node))):
            if wanted.intersection(node.output):
                wanted.update(filter(None, names_read(node)))
                nodes.append((place, node))
        return nodes[::-1]

    def _rename(self, node: onnx.NodeProto, names: dict[str, str]) -> None:
        """Give a node's values their names in the graph, and drop its notes, which hold paths of source files."""

        def renamed(name: str) -> str:
            return name and names.setdefault(name, self._graph.new_name())

        node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
        for field in ("name", "doc_string", "metadata_props"):
            node.ClearField(field)
        for body in subgraphs(node):
            body.ClearField("value_info")
            for value in (*body.input, *body.output, *body.initializer):
                value.name = renamed(value.name)
            for inner in body.node:
                self._rename(inner, names)


class _Function(nn.Module):
    """A function in the form that torch exports, which is a module."""

    def __init__(self, run: Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self._run = run

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._run(tensors)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's logs and warnings, and the partial graph that it prints when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _first(error: BaseException) -> BaseException:
    """Return the error that began a chain. The exporter wraps it in others that name only the step."""
    return _first(error.__cause__) if error.__cause__ else error
