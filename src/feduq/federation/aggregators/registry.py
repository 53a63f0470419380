"""All aggregators, by the name that the setting `aggregator` gives them."""

from collections.abc import Callable
from functools import partial

from feduq.federation.aggregators.aggregator import Aggregator
from feduq.federation.aggregators.mean import Mean
from feduq.federation.aggregators.trimmed_mean import TrimmedMean

AGGREGATORS: dict[str, Callable[[], Aggregator]] = {
    "mean": Mean,
    "median": partial(TrimmedMean, 0.5),
    "trimmed-mean": partial(TrimmedMean, 0.25),
}
