"""All metrics, in the order of their figures in results.json."""

from feduq.evaluation.metrics.by_class import BY_CLASS
from feduq.evaluation.metrics.by_status import BY_STATUS
from feduq.evaluation.metrics.confusion import CONFUSION
from feduq.evaluation.metrics.detection import DETECTION
from feduq.evaluation.metrics.quality import QUALITY
from feduq.evaluation.metrics.regression_calibration import REGRESSION_CALIBRATION
from feduq.evaluation.metrics.risk_calibration import RISK_CALIBRATION
from feduq.evaluation.metrics.risk_coverage import RISK_COVERAGE
from feduq.evaluation.metrics.uncalibrated_ece import UNCALIBRATED_ECE

METRICS = {
    "quality": QUALITY,
    "detection": DETECTION,
    "by_status": BY_STATUS,
    "by_class": BY_CLASS,
    "uncalibrated_ece": UNCALIBRATED_ECE,
    "risk_calibration": RISK_CALIBRATION,
    "regression_calibration": REGRESSION_CALIBRATION,
    "confusion": CONFUSION,
    "risk_coverage": RISK_COVERAGE,
}
# Those that are also given for each worker and test set.
OF_A_PART = ("quality", "by_status", "by_class", "risk_calibration", "regression_calibration")
