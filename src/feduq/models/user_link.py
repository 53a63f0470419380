"""The user's own link from a network's outputs to a predictive distribution."""

from collections.abc import Callable

import torch
from torch import Tensor

from feduq.calibration.temperature import logs
from feduq.errors import FeduqError, calling_user_code
from feduq.tasks.task import Task

Link = Callable[[Tensor], Tensor]  # from outputs [N, K] to probabilities, or in regression a mean and a spread


def standard_outputs(link: Link, outputs: Tensor, task: Task) -> Tensor:
    """The outputs [..., K] that give under the task's link what `outputs` give under the user's, in float64.

    They are log-probabilities, or a mean and a log-variance. So all that follows, from temperature scaling to an
    attack's gradient, needs to know of no other link.
    """
    # An exported graph cannot branch on its values, and onnxruntime has many functions only in float32.
    checked = not torch.compiler.is_exporting()
    rows = (outputs.double() if checked else outputs).flatten(0, -2)
    with calling_user_code(f"The link failed on a tensor {list(rows.shape)}"):
        linked = link(rows.clone())
    if not isinstance(linked, Tensor) or linked.shape != rows.shape:
        given = list(linked.shape) if isinstance(linked, Tensor) else type(linked).__name__
        raise FeduqError(f"The link must give a tensor of the outputs' shape, {list(rows.shape)}, not {given}.")
    linked = linked.double().reshape(outputs.shape)
    if not task.classes:
        if checked and (linked[..., 1] <= 0).any():
            raise FeduqError("In regression the link must give a mean, and a standard deviation above 0.")
        return torch.stack([linked[..., 0], 2 * linked[..., 1].log()], -1)
    if checked and ((linked < 0).any() or ((linked.sum(-1) - 1).abs() > 1e-3).any()):
        raise FeduqError("The link must give probabilities: no value below 0, and a sum of 1 in each row.")
    return logs(linked)
