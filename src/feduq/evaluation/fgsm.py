"""The fast gradient sign method (Goodfellow et al.), against the mean of all of a predictor's samples."""

from torch import Tensor

from feduq.errors import FeduqError
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.inference.batch_prediction import Attack
from feduq.models.posterior import Sampler
from feduq.schema.schema import Schema

FGSM_SET = "fgsm"


def check_attack(schema: Schema, sets: EvaluationSets, size: float) -> None:
    """Refuse an attack whose step is too large, whose name is taken, or that could move no input."""
    if schema.encoder.kind == "image" and size > 1:
        raise FeduqError(f"For fgsm, pixels go from 0 to 1. A step of {size:g} in bytes is {size / 255:.3g}.")
    if FGSM_SET in sets.ood:
        raise FeduqError(f'The attacked rows are the unfamiliar set "{FGSM_SET}". Give yours another name.')
    if schema.encoder.pretrained:
        raise FeduqError("fgsm does not reach through a backbone.")
    if not schema.encoder.attack_step().any():
        raise FeduqError("fgsm moves pixels, floats or a table's numbers, and these rows have none.")


def fgsm_attack(sampler: Sampler, targets: Tensor, size: float) -> Attack:
    """Return an attack: one step on the network's input that makes the true answer less likely, or the error larger."""
    task, encoder = sampler.network.schema.task, sampler.network.schema.encoder

    def attack(x: Tensor, rows: slice) -> Tensor:
        slopes = task.attack_gradient(sampler.network.standard(sampler(x)).double(), targets[rows].to(x.device)).to(
            x.dtype
        )
        direction = sampler.gradient(x, slopes).nan_to_num().sign()
        return encoder.clamp(x + size * encoder.attack_step().to(x.device) * direction)

    return attack
