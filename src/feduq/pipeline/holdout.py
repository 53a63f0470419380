"""Which rows are held out for calibration, also where training goes on from a finished model."""

import numpy as np

from feduq.calibration.needs import needed_share
from feduq.config.settings import Settings
from feduq.errors import warn
from feduq.federation.agreement import Agreement
from feduq.federation.protocol import Holdout
from feduq.pipeline.arguments import Arguments
from feduq.predictor.predictor import Predictor


def choose_holdout(arguments: Arguments, settings: Settings, agreement: Agreement) -> Holdout:
    start, share = arguments.start, settings.calibration_share
    before = start._record if isinstance(start, Predictor) else None
    if share is None:
        counts = np.sum(list(agreement.class_counts.values()), 0).tolist() if agreement.class_counts else []
        share = (before and before.setup.holdout.share) or needed_share(settings, sum(agreement.sizes.values()), counts)
    if start is None or not share:
        return Holdout(share, settings.seed)
    if before is None:
        doubt = "feduq cannot know what those weights saw"
    elif before.fingerprint != agreement.fingerprint or before.config.get("group") != settings.group:
        doubt = "these are not the same rows at the same workers, so its own held-out split does not apply"
    elif share > before.setup.holdout.share:
        doubt = f"it held out a share of only {before.setup.holdout.share:g} and trained on the rest"
    else:
        return Holdout(share, before.setup.holdout.seed)
    warn(f"The guarantee needs rows that the model to start from never saw, and {doubt}.")
    return Holdout(share, settings.seed)
