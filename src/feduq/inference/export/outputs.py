"""The part of an ONNX graph that runs the network under each sample of the posterior, and gives the answer.

All of it is traced from the torch code that `predict` runs. S counts the samples, N the rows and K the outputs.
"""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from feduq.data.rows import Array
from feduq.errors import FeduqError
from feduq.inference.batch_prediction import no_outputs
from feduq.inference.export.graph import ROWS, Encoded, Value
from feduq.inference.export.tracing import Tensors, Traced
from feduq.inference.model_outputs import whole_answer
from feduq.inference.trained_model import TrainedModel
from feduq.inference.user_scores import BUILT_IN_SCORES
from feduq.models.fixed_dropout import FixedDropout, Intercept
from feduq.models.inner_layers import joined_summaries, watching
from feduq.models.last_layer import tapped
from feduq.models.weight_layout import State
from feduq.tasks.prediction import Prediction, by_row

# The outputs in the file's order. Any others that a task has follow them.
OUTPUTS = ("prediction", "probabilities", "set", "mean", "std", "lower", "upper", "status", *BUILT_IN_SCORES)
_RENAMED = {"labels": "prediction", "sets": "set"}
_ROWS = 3  # of the example. torch takes a size of 0 or 1 for a fixed one


def output_keys(keys: Collection[str]) -> dict[str, str]:
    """Return the key of an answer that each of the file's outputs holds. The prediction is the label, or the mean."""
    named = {"prediction": "mean"} | {_RENAMED.get(key, key): key for key in keys}
    return {name: named[name] for name in (*OUTPUTS, *named) if named.get(name) in keys}


def arrays_of(prediction: Prediction) -> dict[str, Array]:
    """Return a prediction's arrays under the keys of an answer."""
    return {key: own for key, own in by_row(prediction).items() if not key.startswith("_")} | prediction.scores


def empty_answer(model: TrainedModel) -> dict[str, Array]:
    """Return the model's answer for no rows, which shows the keys, the types and the shapes."""
    outputs = no_outputs(model.sampler, model.calibrated.detector, model.calibrated.subgroups)
    return arrays_of(outputs.answers(model.schema.task, model.calibrated))


def add_outputs(model: TrainedModel, rows: Encoded) -> None:
    """Add the network, and the outputs for the answer, to the graph of the encoded rows."""
    graph, posterior, masks = rows.x.graph, model.posterior, _dropout_masks(model)
    no_dropout = {name: torch.full_like(mask, name.startswith("scale")) for name, mask in masks[0].items()}
    first = _weights(model, posterior.members[0]) | no_dropout
    traced = _trace(model, rows, first)
    # Some layers cannot reshape a batch without rows, so the network then runs on one of zeros.
    count = rows.x.op("Shape", end=1)
    zeros = graph.constant(torch.zeros_like(model.schema.encoder.example(1)).numpy())
    filled = graph.concat([rows.x, zeros.op("Slice", [0], count.op("Equal", 0).cast(np.int64), [0])], 0)

    def run(part: str, tensors: Tensors) -> Value:
        inputs = {"x": filled} | {name: graph.constant(own.numpy()) for name, own in tensors.items()}
        return traced(f"network {part}", inputs).op("Slice", [0], count, [0])

    if posterior.dropout_samples:
        outputs = [run("outputs", first | own) for own in masks]
    else:
        states = (posterior.weights[at] for at in range(len(posterior)))
        outputs = [run("outputs", _weights(model, state)) for state in states]
    members = [_weights(model, posterior.members[at]) | no_dropout for at in range(len(posterior.folds) or 1)]
    given = {"x": rows.x, "stacked": graph.stack(outputs, 0)}
    given |= {part: graph.stack([run(part, own) for own in members], 0) for part in _seen(model)}
    given |= {"novel": graph.stack(rows.novel, 1)} if rows.novel else {}
    given |= {"subgroups": rows.subgroups} if rows.subgroups else {}
    given |= {"unreadable": rows.unreadable} if rows.unreadable else {}
    empty, words = empty_answer(model), model.schema.task.words
    for name, key in output_keys(empty).items():
        value = graph.constant(words[key]).take(traced(key, given), 0) if key in words else traced(key, given)
        graph.output(name, value, empty[key].dtype, [ROWS, *empty[key].shape[1:]])


def _seen(model: TrainedModel) -> list[str]:
    """Return the fields of a `Pass` that the model's detector reads."""
    detector = model.calibrated.detector
    return ["features"] * bool(detector) + ["layers"] * bool(detector and detector.layers)


def _trace(model: TrainedModel, rows: Encoded, tensors: Tensors) -> Traced:
    """Trace the network with its weights and dropout masks as inputs, and the answer from its outputs [S, N, K].

    They share one trace, since each takes torch's exporter about a second to begin.
    """
    network, schema, module = model.network, model.schema, model.network.copy().cpu().eval()
    twins = dict(zip(network.module.modules(), module.modules(), strict=True))
    head = network.head and replace(network.head, layer=twins[network.head.layer])
    detector, x = model.calibrated.detector, schema.encoder.example(_ROWS)
    watched = "layers" in _seen(model)
    inner = [replace(own, layer=twins[own.layer]) for own in network.inner_layers] if watched else []
    seen, inputs = model.sampler.with_features(x.to(network.device), watched), schema.encoder.distance_inputs
    if detector:  # its matrices are made at the first call, and the trace would keep them without their values
        detector(seen.features, seen.layers, x, inputs)

    def forward(given: Tensors) -> Tensors:
        x, weights = given["x"], {name: given[f"weight {name}"].clone() for name in network.layout.entries}
        scales, shifts = (iter([given[n] for n in given if n.startswith(kind)]) for kind in ("scale", "shift"))
        dropout = Intercept(lambda function, values, p: values * next(scales) + next(shifts), always=True)
        with tapped(head) as taps, watching(inner, taps), dropout if model.posterior.dropout_samples else nullcontext():
            outputs = functional_call(module, weights, x.clone()).reshape(-1, schema.task.outputs)
        novel = given.get("novel", torch.zeros(x.shape[0], 3, dtype=torch.bool))
        subgroups = given.get("subgroups", torch.zeros(x.shape[0], 1, dtype=torch.int64))
        unreadable = given.get("unreadable", torch.zeros(x.shape[0], dtype=torch.bool))
        distances = detector(given["features"], given.get("layers", x), x, inputs) if detector else None
        samples = network.link(given["stacked"])
        answer = whole_answer(schema.task, model.calibrated, samples, distances, novel, subgroups, unreadable)
        answer |= {"network layers": joined_summaries(inner, taps, x.shape[0])} if inner else {}
        features = taps[-1] if len(taps) > len(inner) else outputs.clone()
        return {"network outputs": outputs, "network features": features} | answer

    stacked = network.sample_outputs.cpu().expand(len(model.posterior), _ROWS, -1).clone()
    example = {"x": x, "stacked": stacked} | {part: getattr(seen, part).cpu() for part in _seen(model)} | tensors
    if rows.novel:
        example["novel"] = torch.zeros(_ROWS, 3, dtype=torch.bool)
    if rows.subgroups:
        example["subgroups"] = torch.zeros(_ROWS, len(model.calibrated.subgroups), dtype=torch.int64)
    if rows.unreadable:
        example["unreadable"] = torch.zeros(_ROWS, dtype=torch.bool)
    free = {name: [0] for name in ("x", "novel", "subgroups", "unreadable")}
    free |= {name: [1] for name in ("stacked", "features", "layers")}
    return Traced(rows.x.graph, forward, example, free)


def _weights(model: TrainedModel, state: State) -> Tensors:
    return {f"weight {name}": own.detach().cpu().clone() for name, own in model.network.layout.views(state).items()}


def _dropout_masks(model: TrainedModel) -> list[dict[str, Tensor]]:
    """Return each sample's scales and shifts, one for each call of dropout. Other methods give one empty dict."""
    if not (samples := model.posterior.dropout_samples):
        return [{}]
    if not (dropout := FixedDropout(model.network)).has_masks:
        raise FeduqError(
            "The model cannot be exported: its only dropout is inside recurrent or attention layers, whose masks "
            "cannot be fixed. Add an nn.Dropout, or train with another method than mc-dropout."
        )
    return [
        {
            f"{kind} {call}": mask
            for call, pair in enumerate(dropout.affine_masks(model.posterior.seed, sample))
            for kind, mask in zip(("scale", "shift"), pair, strict=True)
        }
        for sample in range(samples)
    ]
