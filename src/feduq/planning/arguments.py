"""The arguments of a job, checked and sorted into settings and the user's own code."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feduq.checkpoints.migrations import Rules, rules_for
from feduq.config.settings import OWN, Settings, parse_settings
from feduq.data import sources
from feduq.data.labels import Label
from feduq.errors import FeduqError, check_known, warn
from feduq.federation.aggregators import AGGREGATORS, Aggregator, UserAggregator
from feduq.federation.server_optimizers import SERVER_OPTIMIZERS
from feduq.inference.model_files import open_backbone_of, read_model
from feduq.inference.predictor import Predictor
from feduq.inference.trained_model import TrainedModel
from feduq.inference.user_scores import Score
from feduq.methods.method_spec import MethodSpec
from feduq.methods.registry import METHODS
from feduq.methods.user_method import Method, parts_of
from feduq.models.factories import Factory, own_factory
from feduq.models.network import choose_device
from feduq.planning.defaults import for_model
from feduq.planning.protection import private_settings, with_masks_chosen
from feduq.planning.start_from import ARCHITECTURE, inherit_settings, open_start
from feduq.pretrained.backbone import Backbone, open_backbone
from feduq.pretrained.text_reading import TextReading
from feduq.schema.schema import Schema
from feduq.schema.schema_file import Declaration, read_declaration
from feduq.tasks.registry import TASKS
from feduq.worker.engine import UserCode


@dataclass(frozen=True)
class RoundInfo:
    """The state of training after one round, as `on_round` gets it. Its constructor is internal.

    Attributes:
        round: The round that has just ended, counted from 1.
        rounds: The number of rounds that the run has if nothing stops it.
        loss: The workers' mean training loss in this round. It is None under `epsilon`, where the loss is a secret.
        method: The method that is being trained. Methods that build on `global` share its rounds. Those come once,
            under the name of the first of them to run, and a stop ends them for all.
        seed: The seed of this repeat.
    """

    round: int
    rounds: int
    loss: float | None
    method: str
    seed: int
    _predictor: Callable[[bool], Predictor] = field(repr=False)

    def predictor(self, calibrate: bool = True) -> Predictor:
        """Give the members as they are after this round, without the method's posterior. Training is not affected.

        Calibration passes over all training rows once. Without it the predictor is ready at once, and has no
        scaling, `distance`, sets or statuses.
        """
        return self._predictor(calibrate)


def wants_to_stop(answer: object) -> bool:
    """Return whether `on_round` answered True. A number does not stop the run, since a call that logs may give one."""
    return (isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool) and bool(answer)


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The checked arguments of one call of `fit` or `compare`."""

    settings: Settings
    factory: Factory | None  # None for a built-in model
    user_code: UserCode  # what runs at the workers
    aggregator: Callable[[], Aggregator]
    scores: Mapping[str, Score]
    on_round: Callable[[RoundInfo], object] | None
    start: TrainedModel | Mapping[str, Any] | None
    schema: Schema | Declaration | None  # where it is not learnt from the rows
    sources: dict[str, Any]  # the files that were named, for the config
    checkpoints: Path | None
    rules: Rules  # of the release that began the job
    federation: Path | None  # the coordinator's folder, where the workers are real sites
    methods: Mapping[str, MethodSpec] = field(default_factory=lambda: METHODS)  # the built-in ones, then the user's
    # The user's methods that have a schedule, or change settings, the loss or the link. They share no training.
    variants: Mapping[str, "Arguments"] = field(default_factory=dict)
    variant: MethodSpec | None = None  # the method, if these are such arguments
    positive: Label | None = None  # the class that `sensitivity` is about, where several jobs must agree on it
    backbone: Backbone | None = None  # opened, unless the schema brings one
    compares: bool = False  # the job runs `methods`, and not `method`

    @property
    def own(self) -> dict[str, str]:
        """The entries that a config holds in place of the user's loss and optimiser."""
        return {name: OWN for name, function in vars(self.user_code).items() if function}


def check_arguments(command: str, model: Any, data: Any, keywords: Mapping[str, Any], **others: Any) -> Arguments:
    """Check all that can be checked before any data is read, and return the job's arguments.

    `others` are the test and unfamiliar sets.
    """
    given = {name: value for name, value in keywords.items() if value is not None}
    own = _own_methods(given)
    if "federation" not in given and given.get("secure") is False:  # its config must not turn real sites' masks off
        del given["secure"]
    if own and "federation" in given:
        _check_for_sites(own, command, given)
    methods = METHODS | {name: parts_of(method)[0] for name, method in own.items()}
    known: dict[str, Any] = {"methods": methods, "compares": command == "compare"}
    arguments, variants = replace(_check(model, data, given, methods, others), **known), {}
    if arguments.rules.masks:
        arguments = replace(arguments, settings=with_masks_chosen(arguments.settings, arguments.federation, command))
    for name, (spec, changes) in zip(own, map(parts_of, own.values()), strict=True):
        if changes or spec.link or spec.schedule:
            replaced = {"local_epochs", "local_steps"} if changes.keys() & {"local_epochs", "local_steps"} else set()
            replaced |= {"lr"} if callable(changes.get("optimizer")) else set()
            own_keywords = {key: value for key, value in given.items() if key not in replaced} | changes
            own_keywords |= {"secure": True} if arguments.settings.secure else {}
            variants[name] = replace(_check(model, data, own_keywords, methods, others), variant=spec, **known)
    return replace(arguments, variants=variants)


def _check_for_sites(own: Mapping[str, Method], command: str, given: Mapping[str, Any]) -> None:
    """Refuse the user's methods across real sites, unless they are compared and differ only in their settings."""
    for name, (spec, changes) in zip(own, map(parts_of, own.values()), strict=True):
        if command != "compare" or OWN in spec.definition.values():
            raise FeduqError(
                f'The method "{name}" runs only in a simulation. Across real sites, only compare takes a feduq.Method, '
                "and only one that is a built-in method with other settings."
            )
        if "weighting" in changes:
            raise FeduqError("Across real sites, weighting is the same for all methods of a job. Pass it to compare.")
    if given.get("epsilon"):
        raise FeduqError("Every feduq.Method would spend epsilon again at the sites. Name built-in methods.")


def _own_methods(given: dict[str, Any]) -> dict[str, Method]:
    """Take the user's methods out of `method` and `methods`, and leave their names there."""
    own: dict[str, Method] = {}

    def named(item: Any) -> Any:
        if callable(item):
            raise FeduqError("A method is a built-in's name or a feduq.Method. For a function of x, see others=.")
        if isinstance(item, Method) and own.setdefault(item.name, item) is not item:
            raise FeduqError(f'Two methods are named "{item.name}".')
        return item.name if isinstance(item, Method) else item

    if "method" in given:
        given["method"] = named(given["method"])
    if not isinstance(listed := given.get("methods", ""), str):
        given["methods"] = [named(item) for item in (listed if isinstance(listed, Iterable) else [listed])]
    return own


def _check(
    model: Any, data: Any, keywords: Mapping[str, Any], methods: Collection[str], others: Mapping[str, Any]
) -> Arguments:
    """Check one set of keywords, the job's or a variant's, and sort it into `Arguments`."""
    given = dict(keywords)
    if marked := [name for name in ("loss", "optimizer", "aggregator") if given.get(name) == OWN]:
        raise FeduqError(f"That run used your own {marked[0]}, which a config cannot hold. Repeat it from its script.")
    if callable(function := given.get("aggregator")):
        given["aggregator"] = OWN
    if not callable(on_round := given.pop("on_round", None)) and on_round is not None:
        raise FeduqError("on_round must be a function, such as lambda info: print(info.round, info.loss).")
    if not isinstance(given.get("optimizer", ""), str) and not callable(given["optimizer"]):
        raise FeduqError("optimizer must be a name or a function, such as lambda weights: torch.optim.Adam(weights).")
    start_from, loss, scores = given.pop("start_from", None), given.pop("loss", None), given.pop("scores", {})
    resume = given.pop("resume", None) or None
    if not isinstance(resume, str | PathLike | None):
        raise FeduqError('In Python, resume names the folder for checkpoints, as in resume="checkpoints".')
    optimizer = given.pop("optimizer") if callable(given.get("optimizer")) else None
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise FeduqError(
            "loss must be a function from (logits, y) to a loss for each row, such as "
            'nn.CrossEntropyLoss(reduction="none").'
        )
    if optimizer and "lr" in given:
        raise FeduqError("Your own optimiser sets its own rate. Pass lr to it, and not to feduq.")
    check_functions("scores", scores)
    federation = _federation(given, data, bool(loss or optimizer))
    model = "auto" if model is None else model
    factory = own_factory(model)
    given["model"] = _name(model)
    asked = parse_settings(given)  # before anything slow
    start, rules = open_start(start_from, factory, given.get("device", "auto"), asked.backbone), rules_for(resume)
    if isinstance(start, TrainedModel):
        factory = factory or start.factory
        given = inherit_settings(given, start, factory is not None, bool(federation) or sources.several(data), rules)
        if optimizer:
            given.pop("lr", None)
    if factory is not None and (unused := [name for name in ARCHITECTURE if name in given]):
        raise FeduqError(f"{unused[0]} is a setting of the built-in models. Set it in your own model's code.")
    settings = replace(parse_settings(given, whole=True), **rules.overrides(given))
    settings = private_settings(settings, start, bool(federation))
    if settings.poison == "weights" and not settings.poisoned_workers:
        warn("poison does nothing without poisoned_workers.")
    check_known("method", settings.method, [*methods, "auto"])
    for name in settings.methods or ():
        check_known("method", name, methods)
    if not callable(function):
        check_known("aggregator", settings.aggregator, AGGREGATORS)
    check_known("server_optimizer", settings.server_optimizer or "sgd", SERVER_OPTIMIZERS)
    check_known("task", settings.task or "regression", TASKS)
    if settings.rounds == 0 and start is None:
        raise FeduqError("rounds=0 trains nothing. It adds a method to a finished model, so it needs start_from.")
    files: dict[str, Any] = {use: sources.recorded(value) for use, value in {"train": data, **others}.items()}
    if isinstance(start_from, str | PathLike):
        files["start_from"] = str(Path(start_from).absolute())
    files["federation"] = federation and str(federation.absolute())
    schema, backbone = _schema(settings, start, factory), None
    if isinstance(schema, Schema):
        open_backbone_of(schema, settings.backbone, settings.device)
    elif settings.backbone:
        backbone = open_backbone(settings.backbone, str(choose_device(settings.device)))
        if flaw := backbone.model.flaw:
            raise FeduqError(f"The backbone {settings.backbone} cannot be used: {flaw}.")
        if not rules.text_reading:
            backbone = replace(backbone, reading=TextReading())
        settings = replace(settings, backbone=backbone.name)
    return Arguments(
        settings=settings,
        factory=factory,
        user_code=UserCode(loss, optimizer, bool(factory and on_round)),
        aggregator=partial(UserAggregator, function) if callable(function) else AGGREGATORS[settings.aggregator],
        scores=scores,
        on_round=on_round,
        start=start,
        schema=schema,
        sources={use: paths for use, paths in files.items() if paths},
        checkpoints=None if resume is None else Path(resume),
        rules=rules,
        federation=federation,
        backbone=backbone,
    )


def _schema(settings: Settings, start: object, factory: Factory | None) -> Schema | Declaration | None:
    """Return the schema that `start_from` or the setting `schema` gives, or None if it is learnt from the rows."""
    if isinstance(start, TrainedModel):
        if settings.schema not in (None, start.record.config.get("schema")):
            raise FeduqError("The model to start from brings its own schema. Leave schema out, or train a new model.")
        return start.schema
    if settings.schema is None:
        return None
    if not Path(settings.schema).is_dir():
        return read_declaration(Path(settings.schema))
    return for_model(read_model(Path(settings.schema)).record.setup.schema, settings, factory is None)


def _federation(given: dict[str, Any], data: Any, own_code: bool) -> Path | None:
    """Take the coordinator's folder out of the keywords, and refuse what real sites cannot do.

    It returns None in a simulation.
    """
    path = given.pop("federation", None)
    if (path is None) == (data is None):
        raise FeduqError("Give either training data or a federation, whose sites hold their own.")
    if path is None:
        if given.get("sites"):
            raise FeduqError("sites chooses among a federation's real sites. In a simulation, give only their data.")
        return None
    if not isinstance(path, str | PathLike):
        raise FeduqError("federation names the folder that feduq deploy init made.")
    if own_code:
        raise FeduqError(
            "Your own loss or optimiser runs only in a simulation: a site never runs code that it is sent."
        )
    if dealt := [name for name in ("workers", "partition", "worker_column") if name in given]:
        raise FeduqError(f"{dealt[0]} deals rows out in a simulation, but a federation's sites hold their own.")
    if given.get("poisoned_workers"):
        raise FeduqError("poisoned_workers makes attackers of simulated workers. Real sites train honestly.")
    return Path(path)


def check_functions(name: str, functions: Any) -> None:
    """Refuse the argument `name` unless it maps names to functions."""
    if not isinstance(functions, Mapping) or not all(isinstance(k, str) and callable(f) for k, f in functions.items()):
        raise FeduqError(f'{name} must map names to functions, as in {name}={{"mine": function}}.')


def _name(model: Any) -> str:
    """Return the name under which a config records the model: a built-in's, or the place of the user's factory."""
    if not isinstance(model, str):
        return f"{getattr(model, '__module__', 'own')}:{getattr(model, '__qualname__', '<function>')}"
    place, _, function = model.rpartition(":")
    return f"{Path(place).absolute()}:{function}" if place.endswith(".py") else model
