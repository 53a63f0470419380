"""What a site's reply must look like: its keys, its tensors' shapes and types, and finite values."""

import math
from types import GenericAlias
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Field, StrictBool, StrictStr
from torch import Tensor
from typing_extensions import TypedDict

from feduq.calibration.conformal import EDGES
from feduq.calibration.mahalanobis import as_vectors
from feduq.calibration.statuses import STATUSES
from feduq.calibration.temperature import GRID
from feduq.data.labels import Label
from feduq.data.limits import LIMITS
from feduq.evaluation.tallies import BINS, SUMS
from feduq.experiment.calibrate import Calibrated
from feduq.federation.protocol import MeasureRequest, TrainRequest
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler

Count = Annotated[int, Field(strict=True, ge=0, le=10 * LIMITS["rows"])]
Positive = Annotated[Count, Field(ge=1)]
Text = Annotated[StrictStr, Field(max_length=10_000)]
_TYPES = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


class Form:
    """`kind` is the type that a reply is checked against, and `size` the most bytes that it can take."""

    def __init__(self, request: TrainRequest | MeasureRequest, network: Network | None) -> None:
        self.size = 2**16
        if isinstance(request, TrainRequest):
            assert network is not None
            self.kind = self._trained(request, network)
        elif network is None:
            self.size += 2**26  # of names
            self.kind = getattr(self, f"_{request.statistic}")(**request.arguments)
        else:
            self.kind = getattr(self, f"_{request.statistic}")(network, **request.arguments)

    def _trained(self, request: TrainRequest, network: Network) -> Any:
        """Weights that are not finite pass here. Averaging names their worker, and leaves them out."""
        layout, head = network.layout, self.size
        variance = (
            self._tensor(layout.trainable, dtype=torch.float32, least=0, finite=False) if request.plan.moments else None
        )
        floats = self._tensor(layout.moving, dtype=torch.float32, finite=False)
        integers = self._tensor(len(network.sample_state.integers), dtype=torch.int64)
        loss = self._tensor(dtype=torch.float32, finite=False)
        assignments = (
            len({assignment.member for assignment in request.assignments})
            if len(request.assignments) > len({assignment.worker for assignment in request.assignments})
            else 1
        )
        self.size = head + assignments * (self.size - head)
        state = _keys(floats=floats, integers=integers)
        return GenericAlias(
            list, _keys(member=int, loss=loss, state=state | None, variance=variance and variance | None)
        )

    def _outline(self, classes: bool) -> Any:
        return _keys(**_FORM, labels=Annotated[list[Label], Field(max_length=LIMITS["classes"] * classes)])

    def _profile(self) -> Any:
        counts = dict.fromkeys(("filled", "numbers", "dates"), Count)
        known = _keys(name=Text, declared=StrictBool, repeats=StrictBool, private=Text | None, **counts)
        return _keys(
            **_FORM,
            labels=Count,
            fingerprint=Text,
            columns=GenericAlias(dict, (Text, known | _keys(name=Text))),
            **dict.fromkeys(("fractions", "words", "many", "declared"), StrictBool),
        )

    def _summary(self, regression: bool, shape: list[int] | None, kinds: dict[str, str], min_rows: int) -> Any:
        keys: dict[str, Any] = (
            {"target": self._moments(1)} if regression else {"labels": list[Label], "counts": list[Count]}
        )
        if kinds:
            column = _keys(counts=dict[Text, Count], names=dict[Text, Text], withheld=Count)
            categories = {name: column for name, kind in kinds.items() if kind == "category"}
            keys |= {
                "moments": self._moments(len(kinds) - len(categories)),
                "categories": _keys(**categories),
            }
        elif shape:
            keys["moments"] = self._moments(shape[0] if len(shape) in (1, 3) else 1)
        return Annotated[_keys(**keys), AfterValidator(_paired)]

    def _split(self, network: Network) -> Any:
        classes = max(1, len(network.schema.classes))
        self.size += 16 * classes
        return _keys(training=Count, thresholds=Annotated[list[Count], Field(min_length=classes, max_length=classes)])

    def _batch_norm(self, network: Network, states: Any, **_: Any) -> Any:
        layers = {name: self._tensor(len(states), 3, layer.num_features) for name, layer in network.batch_norms.items()}
        return _keys(**layers)

    def _class_sums(self, network: Network, member: Any) -> Any:
        x, classes = network.example(1), max(1, len(network.schema.classes))
        width = as_vectors(Sampler(network, Posterior(member)).with_features(x)[1], x, network.schema).shape[1]
        counts = self._tensor(classes, dtype=torch.int64, least=0)
        return _keys(counts=counts, sums=self._tensor(classes, width), gram=self._tensor(width, width))

    def _curvature(self, network: Network, member: Any) -> Any:
        outputs, inputs = network.head_entries[0].shape
        inputs += len(network.head_entries) - 1
        return _keys(rows=Positive, inputs=self._tensor(inputs, inputs), outputs=self._tensor(outputs, outputs))

    def _temperature(self, network: Network, **_: Any) -> Any:
        return _keys(sums=self._tensor(2, len(GRID)))

    def _scores(self, network: Network, by_class: bool, **_: Any) -> Any:
        return _keys(scores=self._histogram(network.schema.outputs if by_class else 1), distances=self._histogram(1))

    def _exam(self, network: Network, posterior: Posterior, calibrated: Calibrated, **_: Any) -> Any:
        names = ["entropy", *(("variance", "mutual_information") if len(posterior) > 1 else ())]
        names += ["distance"] if calibrated.distance else []
        classes, sums = len(network.schema.classes), Annotated[self._tensor(len(SUMS)), AfterValidator(_has_rows)]
        keys = {"sums": sums, "status": self._tensor(len(STATUSES), 2, least=0)}
        keys["scores"] = _keys(**{name: self._histogram(2) for name in names})
        if not classes:
            return _keys(**keys, sizes=self._histogram(1))
        counts, odds = self._tensor(4, classes, least=0), self._histogram(2 * classes)
        return _keys(**keys, bins=self._tensor(2, BINS), classes=counts, probabilities=odds)

    def _moments(self, columns: int) -> Any:
        def check(moments: Tensor) -> Tensor:
            _require(bool((moments[[0, 2]] >= 0).all()), "a count or a spread is negative")
            return moments

        return Annotated[self._tensor(3, columns), AfterValidator(check)]

    def _histogram(self, groups: int) -> Any:
        bins = groups * len(EDGES)
        self.size += 16 * bins

        def check(tensor: Tensor) -> Tensor:
            _require(tensor.dtype == torch.int64 and tensor.ndim == 2 and len(tensor) == 2, "it is no histogram")
            _require(bool((tensor >= 0).all() and (tensor[0] < bins).all()), "a bin or a count is out of range")
            _require(float(tensor[1].double().sum()) <= 10 * LIMITS["rows"], "it counts too many rows")
            return tensor

        return Annotated[Tensor, AfterValidator(check)]

    def _tensor(
        self, *shape: int, dtype: torch.dtype = torch.float64, least: float = -math.inf, finite: bool = True
    ) -> Any:
        self.size += 512 + math.prod(shape) * dtype.itemsize

        def check(tensor: Tensor) -> Tensor:
            found = f"{tensor.dtype} of shape {list(tensor.shape)}"
            _require((tensor.shape, tensor.dtype) == (shape, dtype), f"it is {found}, not {dtype} of {list(shape)}")
            _require(not finite or bool(tensor.isfinite().all()), "it holds NaN or infinity")
            _require(least == -math.inf or not (tensor < least).any(), "it holds a negative value")
            return tensor

        return Annotated[Tensor, AfterValidator(check)]


def _keys(**kinds: Any) -> Any:
    return TypedDict("Reply", kinds)  # type: ignore[operator]


def _modest(shape: list[int]) -> list[int]:
    _require(math.prod(shape) <= LIMITS["pixels"], "a row is too large")
    return shape


def _paired(summary: dict[str, Any]) -> dict[str, Any]:
    _require(len(summary.get("labels", ())) == len(summary.get("counts", ())), "labels and counts differ in number")
    return summary


def _has_rows(sums: Tensor) -> Tensor:
    _require(bool(sums[0] >= 1 and sums[SUMS.index("squared")] >= 0), "its sums are out of range")
    return sums


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


_FORM = {
    "rows": Positive,
    "kind": Literal["image", "float", "integer", "table"],
    "shape": Annotated[list[Positive], Field(max_length=8), AfterValidator(_modest)],
    "dtype": Literal[_TYPES],
    "resizes": StrictBool,
}
