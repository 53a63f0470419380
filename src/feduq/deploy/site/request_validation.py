"""The checks that a site makes on a request before it acts on it. Each raises a `Refusal` if it fails."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from feduq.config.settings import parse_settings
from feduq.data.limits import LIMITS
from feduq.deploy import wire
from feduq.deploy.wire import QueryRequest, SiteRequest
from feduq.errors import FeduqError, Refusal
from feduq.federation.protocol import LARGEST_MESSAGE, LocalTraining, Noise, Setup, TrainRequest
from feduq.federation.queries import Query
from feduq.models.architectures import BUILT_IN
from feduq.models.factories import Factory, function_name
from feduq.models.network import Network
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.statistics.private_release import PrivateRelease
from feduq.statistics.registry import QUERIES
from feduq.statistics.validation_sums import ValidationSums

_MOST_WEIGHTS = LARGEST_MESSAGE // 4
_MOST_MEMBERS = 1000
_MOST_STEPS = 10**7


def allowed_factory(setup: Setup, allowed: Mapping[str, Factory]) -> Factory | None:
    """Check the set-up's schema and model, and return the site's factory for that model, or None if it is built in.

    A name from the coordinator is only ever looked up in `allowed`, and never imported.
    """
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
    weights = math.inf
    if len(spec.hidden) <= 100:
        with torch.device("meta"):
            weights = sum(
                weight.numel()
                for weight in BUILT_IN[spec.name](spec, schema.encoder.head_shape, schema.task.outputs).parameters()
            )
    if weights > _MOST_WEIGHTS:
        raise Refusal(f"The model has more than 100 layers or {_MOST_WEIGHTS:,} weights.")
    return None


def check_backbone(setup: Setup, allowed: Collection[str]) -> None:
    """Refuse a backbone whose checksum is not among those that the site allows."""
    if backbone := setup.schema.encoder.pretrained:
        _as_settings(lora=backbone.lora or None)
        if backbone.checksum not in allowed or backbone.width != backbone.model.width:
            raise Refusal(
                f'It does not allow the backbone "{backbone.name:.100}", or has another version of it. The site allows '
                "one with --backbone."
            )


def check_training(request: TrainRequest, site: str) -> None:
    """Refuse a training request whose settings are out of range, or whose assignments are not this site's."""
    plan, members = request.plan, [assignment.member for assignment in request.assignments]
    _check_plan(plan)
    if (
        request.setup.private != (plan.noise is not None)
        or request.round < 0
        or (
            plan.cross_folds
            and (plan.noise or not all(0 <= member < plan.cross_folds <= _MOST_MEMBERS for member in members))
        )
        or len(set(members)) < len(members)
        or len(members) > _MOST_MEMBERS
        or any(own.worker != site or own.member not in request.starts for own in request.assignments)
    ):
        raise Refusal("The assignments are malformed, or meant for another site.")


def noise_asked(request: SiteRequest) -> Noise | None:
    """Return the noise of a request's training or release, or None. A plan that is not private with it is refused."""
    train, query, setup = request.train, request.measure, request.setup
    if train and train.plan.noise:
        plan, noise = train.plan, train.plan.noise
        # An error in the weights of classes would tell which are here.
        plain = bool(plan.clip and plan.steps and not plan.class_weights and plan.precision == "float32")
    elif query and QUERIES.get(query.statistic) is PrivateRelease:
        noise = wire.checked(query.arguments.get("noise"), Noise)
        plain = noise.rate == 1 and bool(setup and setup.holdout.share)
    else:
        return None
    sound = 1e-9 <= noise.rate <= 1 and 0.01 <= noise.multiplier <= 1e6 and 0 < noise.steps <= _MOST_STEPS
    # With a split that the coordinator knows, one more row would shift which others are held out.
    if not (sound and plain and setup and setup.private and (setup.holdout.secret or not setup.holdout.share)):
        raise Refusal("The plan for private training is malformed.")
    return noise


def decode_query(request: QueryRequest) -> Query[Any]:
    """Build the query that a request names, with its arguments checked against their annotations."""
    if (kind := QUERIES.get(request.statistic)) is None or (request.setup is None) != (kind.row_set == "all"):
        raise Refusal("It knows no such statistic.")
    query: Query[Any] = wire.checked(request.arguments, kind)
    if any(isinstance(part, Posterior) and not 0 < len(part) <= _MOST_MEMBERS for part in vars(query).values()):
        raise Refusal(f"A posterior has at most {_MOST_MEMBERS:,} samples.")
    for alone in query.alone.values() if isinstance(query, ValidationSums) else ():
        _check_plan(alone.plan)
    return query


def check_state(state: State, network: Network, dimensions: int) -> None:
    """Refuse a state that does not fit the network. `dimensions` is 1 for one state, and 2 for a stack of them.

    Where a site goes on from kept weights, the floats may be empty.
    """
    own = network.sample_state
    floats = state.floats if dimensions > 1 or state.floats.numel() else own.floats
    shapes = [
        (got.shape[-1:], got.dtype) == (part.shape, part.dtype)
        for got, part in ((floats, own.floats), (state.integers, own.integers), (state.frozen, own.frozen))
    ]
    if not (all(shapes) and floats.ndim == state.integers.ndim == dimensions >= state.frozen.ndim):
        raise Refusal("The weights do not fit the model as the site has it. Is its model file the same?")


def _check_plan(plan: LocalTraining) -> None:
    """Refuse a plan of local training whose settings are out of range."""
    same = ("batch_size", "optimizer", "lr", "momentum", "weight_decay", "proximal", "augment", "engine", "precision")
    _as_settings(sync_threshold=plan.sync_threshold, clip=plan.clip)
    _as_settings(local_epochs=plan.epochs, local_steps=plan.steps, **{name: getattr(plan, name) for name in same})
    if plan.engine == "auto":
        raise Refusal("The plan is malformed: it names no engine.")


def _as_settings(**values: Any) -> None:
    """Refuse values that would not be valid as the user's settings."""
    try:
        parse_settings(values)
    except FeduqError as error:
        raise Refusal(str(error)) from error
