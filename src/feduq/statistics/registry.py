"""All queries, by the name that they have on the wire and in a site's audit log. A real site answers no other."""

from typing import Any

from feduq.federation.queries import Query
from feduq.statistics.answer_counts import AnswerCounts
from feduq.statistics.batch_norm_sums import BatchNormSums
from feduq.statistics.category_counts import CategoryCounts, CategoryDigests, CategoryNames
from feduq.statistics.curvature import Curvature
from feduq.statistics.data_profile import DataProfile
from feduq.statistics.error_histogram import ErrorHistogram
from feduq.statistics.evaluation_sums import EvaluationSums, HeldOutSums
from feduq.statistics.input_format import PublicFacts
from feduq.statistics.label_counts import LabelCounts, LabelNames
from feduq.statistics.log_loss_derivatives import LogLossDerivatives
from feduq.statistics.moments import InputMoments, TargetMoments
from feduq.statistics.private_release import PrivateRelease
from feduq.statistics.score_histograms import ScoreHistograms
from feduq.statistics.site_comparison import OwnDifferences
from feduq.statistics.split_counts import ThresholdRows, TrainingRows
from feduq.statistics.standardised_errors import StandardisedErrors
from feduq.statistics.subgroup_counts import SubgroupCounts, SubgroupValues
from feduq.statistics.summed_profile import ColumnNames, ProfileCounts
from feduq.statistics.target_spread import TargetSpread
from feduq.statistics.temperature_derivatives import TemperatureDerivatives
from feduq.statistics.validation_sums import ValidationSums
from feduq.statistics.value_histograms import InputHistograms, TargetHistogram
from feduq.statistics.vector_sums import FeatureSums, HeadSums

QUERIES: dict[str, type[Query[Any]]] = {
    "public_facts": PublicFacts,
    "profile": DataProfile,
    "column_names": ColumnNames,
    "profile_counts": ProfileCounts,
    "label_names": LabelNames,
    "category_digests": CategoryDigests,
    "category_names": CategoryNames,
    "category_counts": CategoryCounts,
    "label_counts": LabelCounts,
    "own_differences": OwnDifferences,
    "target_moments": TargetMoments,
    "input_moments": InputMoments,
    "target_histogram": TargetHistogram,
    "target_spread": TargetSpread,
    "input_histograms": InputHistograms,
    "training_rows": TrainingRows,
    "threshold_rows": ThresholdRows,
    "standardised_errors": StandardisedErrors,
    "head_sums": HeadSums,
    "batch_norm": BatchNormSums,
    "class_sums": FeatureSums,
    "curvature": Curvature,
    "temperature": TemperatureDerivatives,
    "scores": ScoreHistograms,
    "errors": ErrorHistogram,
    "evaluation": EvaluationSums,
    "subgroup_values": SubgroupValues,
    "subgroup_counts": SubgroupCounts,
    "log_loss": LogLossDerivatives,
    "answer_counts": AnswerCounts,
    "held_out": HeldOutSums,
    "private_release": PrivateRelease,
    "validation": ValidationSums,
}
NAMES = {query: name for name, query in QUERIES.items()}

# How often a job asks for a statistic to find its schema, or to finish one model, where that is more than once.
# A site with a roster holds it to that.
MOST_ASKED = {"input_moments": 2, "target_moments": 2, "input_histograms": 3, "target_histogram": 3, "log_loss": 41}
