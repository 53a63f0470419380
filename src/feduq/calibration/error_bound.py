"""A cap on the error of `ok` answers, by Learn then Test (Angelopoulos et al. 2021).

For each predicted class and each confidence threshold of a fixed grid, an exact binomial test asks whether the error
of the answers above the threshold exceeds the cap. The lowest threshold at which that is rejected is taken, with
Bonferroni's correction for the grid. Workers send only counts.
"""

import math

import torch
from scipy.stats import binom
from torch import Tensor

RISK = 0.1  # the chance that the held-out rows mislead: promises hold with 90% confidence
_OFFSETS = torch.linspace(-3.5, 2.5, 19, dtype=torch.float64)
THRESHOLDS = 1 + len(_OFFSETS)


def grid(max_error: float) -> Tensor:
    """Return the thresholds on the log-odds of the predicted class, [THRESHOLDS]. The first lets every answer pass.

    The others lie around the confidence at which a calibrated answer is wrong as often as the cap allows.
    """
    return torch.cat([_OFFSETS.new_tensor([-math.inf]), _OFFSETS + math.log((1 - max_error) / max_error)])


def count_answers(log_odds: Tensor, labels: Tensor, wrong: Tensor, classes: int, max_error: float) -> Tensor:
    """Count the answers that reach each threshold, and the wrong ones among them: [2, classes, THRESHOLDS].

    `labels` [N] holds the predicted classes, and `log_odds` [N] how sure the model is of them.
    """
    reached = (log_odds[:, None] >= grid(max_error)).long()
    zeros = reached.new_zeros(classes, THRESHOLDS)
    return torch.stack([zeros.index_add(0, labels, part) for part in (reached, reached * wrong[:, None])])


def least_log_odds(counts: Tensor, max_error: float) -> Tensor:
    """Return the lowest threshold that passes for each class, [classes], or infinity where none does."""
    answers, wrong = counts.numpy()
    passes = torch.from_numpy(binom.cdf(wrong, answers, max_error) <= RISK / THRESHOLDS)
    return torch.where(passes, grid(max_error), math.inf).amin(1)


def fewest_answers(max_error: float) -> int:
    """Return the smallest number of answers of a class that can pass, which they do if none is wrong."""
    return math.ceil(math.log(RISK / THRESHOLDS) / math.log1p(-max_error))
