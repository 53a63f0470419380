"""The arguments of `fit` and `compare`, checked and sorted into settings and the user's own code."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from feduq.config.settings import OWN, READING, Settings, parse_settings
from feduq.data import sources
from feduq.data.tables.column_names import key
from feduq.errors import FeduqError, check_known, warn
from feduq.experiment.privacy_budgets import private_settings
from feduq.federation.aggregators.registry import AGGREGATORS
from feduq.federation.server_optimizers.registry import SERVER_OPTIMIZERS
from feduq.inference.model_files import load_model, read_model
from feduq.inference.predictor import Predictor, unwrap
from feduq.inference.trained_model import TrainedModel
from feduq.inference.user_scores import Score
from feduq.methods.registry import METHODS
from feduq.models.factories import Factory, own_factory
from feduq.schema.schema import Schema
from feduq.schema.schema_file import Declaration, read_declaration
from feduq.tasks.registry import TASKS
from feduq.worker.engine import UserCode

_DECISIONS = ("head", "coverage", "coverage_by", "false_alarms")
# What a model that is trained further brings along, unless the user says otherwise.
_INHERITED = (
    *READING,
    "seed",
    "group",
    "batch_size",
    "momentum",
    "weight_decay",
    "class_weight",
    "augment",
    "weighting",
    *_DECISIONS,
)
_ARCHITECTURE = ("hidden", "width", "dropout")


@dataclass(frozen=True)
class Arguments:
    settings: Settings
    factory: Factory | None  # None for a built-in model
    user_code: UserCode
    scores: Mapping[str, Score]
    start: TrainedModel | Mapping[str, Any] | None
    sources: dict[str, Any]  # the files that were named, for the config
    checkpoints: Path | None
    federation: Path | None  # the coordinator's folder, where the workers are real sites
    schema: Schema | Declaration | None  # where it is not learnt from the rows

    @property
    def own(self) -> dict[str, str]:
        """What a config says in place of the user's functions."""
        return {name: OWN for name, function in vars(self.user_code).items() if function}


def check_arguments(model: Any, data: Any, keywords: Mapping[str, Any], **others: Any) -> Arguments:
    given = {name: value for name, value in keywords.items() if value is not None}
    if marked := [name for name in ("loss", "optimizer") if given.get(name) == OWN]:
        raise FeduqError(f"That run used your own {marked[0]}, which a config cannot hold. Repeat it from its script.")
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
    parse_settings(given)  # before anything slow
    start = _start(start_from, factory, given.get("device", "auto"))
    if isinstance(start, TrainedModel):
        factory = factory or start.factory
        given = _continued(given, start, factory is not None, several=bool(federation) or sources.several(data))
        if optimizer:
            given.pop("lr", None)
    if factory is not None and (unused := [name for name in _ARCHITECTURE if name in given]):
        raise FeduqError(f"{unused[0]} is a setting of the built-in models. Set it in your own model's code.")
    settings = private_settings(parse_settings(given), start, bool(federation))
    if settings.poison == "weights" and not settings.poisoned_workers:
        warn("poison does nothing without poisoned_workers.")
    for name in (settings.method, *(settings.methods or ())):
        check_known("method", name, METHODS)
    check_known("aggregator", settings.aggregator, AGGREGATORS)
    check_known("server_optimizer", settings.server_optimizer, SERVER_OPTIMIZERS)
    check_known("task", settings.task or "regression", TASKS)
    if settings.rounds == 0 and start is None:
        raise FeduqError("rounds=0 trains nothing. It adds a method to a finished model, so it needs start_from.")
    files: dict[str, Any] = {use: sources.recorded(value) for use, value in {"train": data, **others}.items()}
    if isinstance(start_from, str | PathLike):
        files["start_from"] = str(Path(start_from).absolute())
    files["federation"] = federation and str(federation.absolute())
    files = {use: paths for use, paths in files.items() if paths}
    checkpoints = None if resume is None else Path(resume)
    own = UserCode(loss, optimizer), scores
    return Arguments(settings, factory, *own, start, files, checkpoints, federation, _schema(settings, start, factory))


def _schema(settings: Settings, start: object, factory: Factory | None) -> Schema | Declaration | None:
    if isinstance(start, TrainedModel):
        if settings.schema not in (None, start.record.config.get("schema")):
            raise FeduqError("The model to start from brings its own schema. Leave schema out, or train a new model.")
        return start.schema
    if settings.schema is None:
        return None
    if not Path(settings.schema).is_dir():
        return read_declaration(Path(settings.schema))
    schema = read_model(Path(settings.schema)).record.setup.schema
    return schema if factory is None else replace(schema, encoder=replace(schema.encoder, mean=(), std=()))


def _federation(given: dict[str, Any], data: Any, own_code: bool) -> Path | None:
    path = given.pop("federation", None)
    if (path is None) == (data is None):
        raise FeduqError("Give either training data or a federation, whose sites hold their own.")
    if path is None:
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
    if not isinstance(functions, Mapping) or not all(isinstance(k, str) and callable(f) for k, f in functions.items()):
        raise FeduqError(f'{name} must map names to functions, as in {name}={{"mine": function}}.')


def _name(model: Any) -> str:
    if not isinstance(model, str):
        return f"{getattr(model, '__module__', 'own')}:{getattr(model, '__qualname__', '<function>')}"
    place, _, function = model.rpartition(":")
    return f"{Path(place).absolute()}:{function}" if place.endswith(".py") else model


def _start(start_from: Any, factory: Factory | None, device: str) -> TrainedModel | Mapping[str, Any] | None:
    if isinstance(start_from, Predictor):
        return unwrap(start_from)
    if start_from is None or isinstance(start_from, Mapping):
        return start_from
    if not isinstance(start_from, str | PathLike):
        raise FeduqError("start_from takes a saved model, a predictor, a state_dict or a safetensors file.")
    path = Path(start_from)
    if not path.is_file():
        return load_model(path, factory, device, {})
    if path.name == "weights.safetensors" and path.with_name("model.json").exists():
        raise FeduqError(f"{path} is part of a saved model. Pass its folder.")
    try:
        return load_file(fspath(path))
    except (SafetensorError, OSError) as error:
        raise FeduqError(
            f"{path} is not a whole safetensors file, and feduq never loads pickles such as .pt files. "
            "Write the state_dict with safetensors.torch.save_file."
        ) from error


def _continued(given: dict[str, Any], start: TrainedModel, own: bool, several: bool) -> dict[str, Any]:
    before = start.record.config
    inherited = [
        *_INHERITED,
        *([] if several or "worker_column" in given else ["workers", "partition", "worker_column"]),
    ]
    asked, kinds = parse_settings(given), {key(feature.name): feature.kind for feature in start.schema.features}
    changed = [*asked.ignore, *(name for name in asked.categorical if kinds.get(key(name)) != "category")]
    if used := [name for name in changed if key(name) in kinds]:
        raise FeduqError(f'The model to start from uses "{used[0]}" as it is. To change that, train a new one.')
    if learnt := set(asked.ood_classes) & set(map(str, start.schema.classes)):
        raise FeduqError(f"ood_classes names {min(learnt)}, which the model to start from has learnt.")
    if given.get("optimizer", before["optimizer"]) == before["optimizer"] != OWN:
        inherited += ["optimizer", "lr"]
    if not own:
        inherited += _ARCHITECTURE
        settings, old = (
            parse_settings(given),
            parse_settings({k: before.get(k) for k in ("model", *_ARCHITECTURE)}),
        )
        for name in ("model", "hidden", "width"):
            if getattr(settings, name) not in (None, "auto", getattr(old, name)):
                raise FeduqError(f"{name} is {given[name]}, but the model to start from has {before.get(name)}.")
    if ("epsilon" in given) != ("epsilon" in before):  # these are chosen otherwise with noise
        inherited = [name for name in inherited if name not in ("batch_size", "lr", "class_weight")]
    result = {name: before[name] for name in inherited if name in before} | given
    if given["model"] == "auto":
        result["model"] = before["model"]
    if given.get("rounds") == 0 and len(start.posterior.members) > 1:
        result.setdefault("members", len(start.posterior.members))
    return result
