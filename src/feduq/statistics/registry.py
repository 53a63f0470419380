"""All queries, by the name that they have on the wire and in a site's audit log. A real site answers no other."""

from typing import Any

from feduq.federation.queries import Query
from feduq.statistics.bin_sums import BinSums
from feduq.statistics.coefficient_sums import NewtonSums, TermCounts
from feduq.statistics.counts import (
    CategoryCounts,
    CategoryDigests,
    CategoryNames,
    GroupSpread,
    LabelCounts,
    LabelNames,
    MemberRows,
    RowSketch,
    SubgroupCounts,
    SubgroupValues,
    ThresholdRows,
    TrainingRows,
)
from feduq.statistics.evaluation_sums import ErrorHistogram, EvaluationSums, HeldOutSums, TestFileRows
from feduq.statistics.held_out import (
    AnswerCounts,
    HeldOutLoss,
    LatestScores,
    LogLossDerivatives,
    PartHistograms,
    ScoreHistograms,
    SlopeDerivatives,
    StandardisedErrors,
    TrainingPartHistograms,
)
from feduq.statistics.input_findings import InputFindings
from feduq.statistics.moments import InputHistograms, InputMoments, TargetHistogram, TargetMoments, TargetSpread
from feduq.statistics.private_release import PrivateRelease
from feduq.statistics.profiles import ColumnNames, DataProfile, ProfileCounts, PublicFacts
from feduq.statistics.second_moments import BatchNormSums, Curvature, FeatureSums, FoldSums, HeadSums
from feduq.statistics.site_coding import CodingVotes, OwnCoding
from feduq.statistics.site_comparison import OwnDifferences
from feduq.statistics.validation_sums import ValidationSums
from feduq.statistics.window_sums import WindowSums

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
    "coding_votes": CodingVotes,
    "own_coding": OwnCoding,
    "target_moments": TargetMoments,
    "input_moments": InputMoments,
    "target_histogram": TargetHistogram,
    "target_spread": TargetSpread,
    "input_histograms": InputHistograms,
    "input_findings": InputFindings,
    "bin_sums": BinSums,
    "window_sums": WindowSums,
    "group_spread": GroupSpread,
    "training_rows": TrainingRows,
    "row_sketch": RowSketch,
    "member_rows": MemberRows,
    "held_out_loss": HeldOutLoss,
    "fold_sums": FoldSums,
    "threshold_rows": ThresholdRows,
    "standardised_errors": StandardisedErrors,
    "head_sums": HeadSums,
    "batch_norm": BatchNormSums,
    "class_sums": FeatureSums,
    "curvature": Curvature,
    "temperature": SlopeDerivatives,
    "score_parts": PartHistograms,
    "training_score_parts": TrainingPartHistograms,
    "scores": ScoreHistograms,
    "latest_scores": LatestScores,
    "test_rows": TestFileRows,
    "errors": ErrorHistogram,
    "evaluation": EvaluationSums,
    "subgroup_values": SubgroupValues,
    "subgroup_counts": SubgroupCounts,
    "log_loss": LogLossDerivatives,
    "answer_counts": AnswerCounts,
    "held_out": HeldOutSums,
    "term_counts": TermCounts,
    "newton_sums": NewtonSums,
    "private_release": PrivateRelease,
    "validation": ValidationSums,
}
NAMES = {query: name for name, query in QUERIES.items()}

# How often a job asks for a statistic to find its schema, or to finish one model, where that is more than once.
# A site with a roster holds it to that.
MOST_ASKED = {"input_moments": 4, "target_moments": 2, "input_histograms": 6, "target_histogram": 3, "log_loss": 42}
MOST_ASKED["newton_sums"] = 50
