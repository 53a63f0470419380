"""All metrics, in the order of their figures in results.json."""

from feduq.evaluation.metrics.by_class import BY_CLASS
from feduq.evaluation.metrics.by_status import BY_STATUS
from feduq.evaluation.metrics.detection import DETECTION
from feduq.evaluation.metrics.quality import QUALITY
from feduq.evaluation.metrics.uncalibrated_ece import UNCALIBRATED_ECE

METRICS = {
    "quality": QUALITY,
    "detection": DETECTION,
    "by_status": BY_STATUS,
    "by_class": BY_CLASS,
    "uncalibrated_ece": UNCALIBRATED_ECE,
}
