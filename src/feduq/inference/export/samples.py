"""The part of an ONNX graph that runs the network under each sample of the posterior, and takes the distance.

S counts the samples, N the rows, K the outputs and D the features.
"""

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.func import functional_call

from feduq.calibration.mahalanobis import LARGEST_LOG, Distance
from feduq.calibration.projection import UNPROJECTED
from feduq.errors import FeduqError
from feduq.inference.export.graph import Value
from feduq.inference.export.tracing import Tensors, Traced
from feduq.inference.trained_model import TrainedModel
from feduq.models.fixed_dropout import FixedDropout, Intercept
from feduq.models.last_layer import tapped
from feduq.models.weight_layout import State

_ROWS = 3  # of the example. torch takes a size of 0 or 1 for a fixed one


def samples_and_distances(model: TrainedModel, x: Value) -> tuple[Value, Value | None]:
    """Return the samples [S, N, K] for the network's input, and the distances [N] if the model has any."""
    graph, posterior, masks = x.graph, model.posterior, _dropout_masks(model)
    no_dropout = {name: torch.full_like(mask, name.startswith("scale")) for name, mask in masks[0].items()}
    first = _weights(model, posterior.members[0]) | no_dropout
    traced = _trace(model, x, first)

    def run(output: str, tensors: Tensors) -> Value:
        return traced(output, {"x": x} | {name: graph.constant(own.numpy()) for name, own in tensors.items()})

    if posterior.dropout_samples:
        outputs = [run("outputs", first | own) for own in masks]
    else:
        outputs = [run("outputs", _weights(model, posterior.weights[at])) for at in range(len(posterior))]
    samples, distance = traced("samples", {"stacked": graph.stack(outputs, 0)}), model.calibrated.distance
    return samples, _distances(distance, run("vectors", first)) if distance else None


def _trace(model: TrainedModel, x: Value, tensors: Tensors) -> Traced:
    """Trace the network with its weights and dropout masks as inputs, and beside it the link of all samples."""
    network, schema, module = model.network, model.schema, model.network.copy().cpu().eval()
    twins = dict(zip(network.module.modules(), module.modules(), strict=True))
    head = network.head and replace(network.head, layer=twins[network.head.layer])
    project = (model.calibrated.distance or UNPROJECTED).vectors

    def forward(given: Tensors) -> Tensors:
        weights = {name: given[f"weight {name}"].clone() for name in network.layout.entries}
        scales, shifts = (iter([given[n] for n in given if n.startswith(kind)]) for kind in ("scale", "shift"))
        dropout = Intercept(lambda function, values, p: values * next(scales) + next(shifts), always=True)
        with tapped(head) as taps, dropout if model.posterior.dropout_samples else nullcontext():
            outputs = functional_call(module, weights, given["x"].clone()).reshape(-1, schema.task.outputs)
        vectors = project(taps[-1] if taps else outputs, given["x"], schema.encoder.distance_inputs)
        return {"outputs": outputs, "vectors": vectors, "samples": network.link(given["stacked"])}

    stacked = network.sample_outputs.cpu().expand(len(model.posterior), _ROWS, -1).clone()
    example = {"x": schema.encoder.example(_ROWS), "stacked": stacked} | tensors
    return Traced(x.graph, forward, example, {"x": [0], "stacked": [1]}, module, network.own_link)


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


def _distances(distance: Distance, vectors: Value) -> Value:
    """Return what a `Distance` gives for vectors [N, D]. The square is expanded, so that no [N, classes, D] is made."""
    whitened, means = vectors.op("MatMul", distance.whitening.numpy()), distance.means.numpy()
    beyond = (whitened.op("MatMul", -2 * means.T) + (means**2).sum(1)).reduce("Min", 1)
    squared = (whitened.square().reduce("Sum", 1) + beyond).op("Max", 0.0)
    if distance.overall_whitening is None or distance.overall_mean is None:
        return squared.op("Sqrt")
    width = len(distance.overall_mean)
    centred = vectors.op("Slice", [0], [width], [1]) - distance.overall_mean.numpy()
    overall = centred.op("MatMul", distance.overall_whitening.numpy()).square().reduce("Sum", 1)
    return ((squared - overall) / float(width)).op("Min", LARGEST_LOG).op("Exp")
