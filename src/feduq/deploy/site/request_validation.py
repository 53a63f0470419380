"""What a site asks of a request before it acts on it."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from feduq.config.settings import parse_settings
from feduq.data.limits import LIMITS
from feduq.deploy import wire
from feduq.deploy.wire import QueryRequest
from feduq.errors import FeduqError, Refusal
from feduq.federation.protocol import Setup, TrainRequest
from feduq.federation.queries import Query
from feduq.models.architectures import BUILT_IN
from feduq.models.factories import Factory, bind, function_name
from feduq.models.network import Network
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.statistics.registry import QUERIES

_MOST_WEIGHTS = wire.LARGEST // 4
_MOST_JOBS = 1000


def allowed_factory(setup: Setup, allowed: Mapping[str, Factory]) -> Factory | None:
    """None for a built-in model. A name from the coordinator is only ever looked up, and never imported."""
    spec, schema = setup.model, setup.schema
    if not 0 < math.prod(schema.encoder.shape) <= LIMITS["pixels"] or len(schema.classes) > LIMITS["classes"]:
        raise Refusal("The schema is past feduq's limits.")
    _as_settings(
        calibration_share=setup.holdout.share,
        hidden=spec.hidden or None,
        width=spec.width or None,
        dropout=spec.dropout,
    )
    if spec.name not in BUILT_IN:
        if (name := function_name(spec.name)) not in allowed:
            raise Refusal(
                f'It does not allow the model "{name:.60}". The site allows one with --model file.py:factory.'
            )
        return allowed[name]
    with torch.device("meta"):
        weights = (
            sum(weight.numel() for weight in bind(spec, None, schema)().parameters())
            if len(spec.hidden) <= 100
            else math.inf
        )
    if weights > _MOST_WEIGHTS:
        raise Refusal(f"The model has more than 100 layers or {_MOST_WEIGHTS:,} weights.")
    return None


def check_training(request: TrainRequest, site: str, network: Network) -> None:
    plan, members = request.plan, [assignment.member for assignment in request.assignments]
    same = ("batch_size", "optimizer", "lr", "momentum", "weight_decay", "proximal", "augment", "engine", "precision")
    _as_settings(sync_threshold=plan.sync_threshold, clip=plan.clip)
    _as_settings(local_epochs=plan.epochs, local_steps=plan.steps, **{name: getattr(plan, name) for name in same})
    if (
        plan.engine == "auto"
        or request.setup.private != (plan.noise is not None)
        or request.round < 0
        or len(set(members)) < len(members)
        or len(members) > _MOST_JOBS
        or any(
            assignment.worker != site or not (assignment.from_kept or assignment.member in request.starts)
            for assignment in request.assignments
        )
    ):
        raise Refusal("The jobs are malformed, or meant for another site.")
    check_weights(request.starts, network, 1)


def decode_query(request: QueryRequest) -> Query[Any]:
    """The query that a request names, with its arguments held to their annotations."""
    if (kind := QUERIES.get(request.statistic)) is None or (request.setup is None) != (kind.row_set == "all"):
        raise Refusal("It knows no such statistic.")
    query: Query[Any] = wire.checked(request.arguments, kind)
    return query


def check_weights(value: Any, network: Network, dimensions: int) -> None:
    """Every state in a request must be one of this network."""
    if isinstance(value, State):
        for got, own in ((value.floats, network.sample_state.floats), (value.integers, network.sample_state.integers)):
            if got.ndim != dimensions or (got.shape[-1], got.dtype) != (len(own), own.dtype):
                raise Refusal("The weights do not fit the model as the site has it. Is its model file the same?")
    elif isinstance(value, Posterior) and not 0 < len(value) <= _MOST_JOBS:
        raise Refusal(f"A posterior has at most {_MOST_JOBS:,} samples.")
    elif is_dataclass(value):
        check_weights({part.name: getattr(value, part.name) for part in fields(value)}, network, dimensions)
    elif isinstance(value, dict):
        for part in value.values():
            check_weights(part, network, dimensions)


def moved(value: Any, device: torch.device) -> Any:
    """With its weights on the device. Other tensors, such as those of the distance, belong on the CPU."""
    if isinstance(value, State | Posterior):
        return value.to(device)
    if isinstance(value, TrainRequest | Query):
        return type(value)(**moved(vars(value), device))
    return {name: moved(part, device) for name, part in value.items()} if isinstance(value, dict) else value


def _as_settings(**values: Any) -> None:
    try:
        parse_settings(values)
    except FeduqError as error:
        raise Refusal(str(error)) from error
