"""Writing and reading a saved model: its weights, description, card and config. Nothing in it is ever run."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.statuses import Calibrated
from feduq.config.config_file import write_config
from feduq.data.rows import Array, Rows
from feduq.errors import FeduqError, cause, listing, warn
from feduq.inference.model_card.card import write_card
from feduq.inference.model_description import FORMAT, described, read_description, restored, stored, write_description
from feduq.inference.private_paths import with_paths, without_paths
from feduq.inference.trained_model import Record, TrainedModel
from feduq.inference.user_scores import Score, check_scores
from feduq.models.architectures import BUILT_IN
from feduq.models.calling_conventions import Link
from feduq.models.factories import function_name, own_factory
from feduq.models.last_layer import tapped
from feduq.models.module_changes import matching_names
from feduq.models.network import Network, choose_device, network_on
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.schema.fingerprint import encoded_fingerprint, sealed
from feduq.schema.schema import Schema
from feduq.seeds import seeded
from feduq.tensor_stream import safetensors_stream

SHARED_FILES = ("weights.safetensors", "model.json")  # a site writes the card itself, and gets no config.toml


@dataclass(frozen=True)
class Saved:
    """The content of a saved model's folder, before a network is built for it."""

    path: Path
    record: Record
    calibrated: Calibrated
    weights_sha256: str
    tensors: dict[str, Tensor]
    dropout_samples: int
    seed: int
    cross: bool = False

    def posterior(self, network: Network) -> Posterior:
        """Return the saved posterior on the network's device, and refuse weights that do not fit the network."""
        layout = network.layout
        names = matching_names(_part(self.tensors, "members"), layout.entries)
        members, draws = ({names[k]: v for k, v in _part(self.tensors, part).items()} for part in ("members", "draws"))
        saved = {name: tuple(tensor.shape[1:]) for name, tensor in members.items()}
        wanted = {name: entry.shape for name, entry in layout.entries.items()}
        if differing := [name for name in saved | wanted if saved.get(name) != wanted.get(name)]:
            raise FeduqError(
                f"The weights in {self.path} do not fit this model: {listing(differing, 4)} differ in name "
                "or shape. Pass the model that it was trained with."
            )
        each = [{name: tensor[m % len(tensor)] for name, tensor in members.items()} for m in range(_count(members))]
        states = State.stack([network.shared(layout.pack(tensors, frozen=True)) for tensors in each])
        drawn = replace(layout.pack(each[0] | draws, (_count(draws),)), frozen=states[0].frozen) if draws else None
        return Posterior(states, drawn, self.dropout_samples, self.seed, self.cross).to(network.device)


def write_model(folder: Path, model: TrainedModel) -> None:
    """Write the model into an existing folder, as weights.safetensors, model.json, README.md and config.toml."""
    record, posterior, calibrated, layout = model.record, model.posterior, model.calibrated, model.network.layout
    members = layout.views(posterior.members)
    if posterior.members.frozen.ndim == 1:
        members |= {entry.name: members[entry.name][:1] for entry in layout.frozen}
    draws = {entry.name: entry.view(posterior.draws) for entry in layout.floats + layout.integers if posterior.draws}
    # What all draws share with the first member is stored once.
    draws = {name: view for name, view in draws.items() if (view != members[name][0]).any()} or draws
    entry, calibration, distance = stored(calibrated)
    parts = {"members": members, "draws": draws, "distance": distance, "calibration": calibration}
    if model.network.own_link:  # an example of what the link gives, by which a changed one is recognised
        outputs = model.network.sample_outputs
        parts["link"] = {"given": outputs, "result": model.network.link(outputs)}
    tensors, hashed = {f"{part}/{k}": v for part, named in parts.items() for k, v in named.items()}, hashlib.sha256()
    with (folder / "weights.safetensors").open("wb") as file:
        for content in safetensors_stream(tensors):
            file.write(content)
            hashed.update(content)
    shared, checksum = without_paths(record), hashed.hexdigest()
    rest = {
        "posterior": {"dropout_samples": posterior.dropout_samples, "seed": posterior.seed, "cross": posterior.cross},
        "calibration": entry,
        "calibration_bytes": calibrated.bytes,
        "weights_sha256": checksum,
    }
    write_description(folder, {"format": FORMAT} | described(shared) | rest)
    write_card(folder, shared, calibrated, checksum)
    write_config(folder, record.config)


def shared_files(model: TrainedModel) -> Iterator[Path]:
    """Yield the files of the saved model that are passed to others. They last until the last one has been taken."""
    with TemporaryDirectory() as folder:
        try:
            write_model(Path(folder), model)
        except OSError as error:
            warn(f"The sites do not get the model, since {folder} cannot be written: {error.strerror}.")
            return
        yield from (Path(folder, name) for name in SHARED_FILES)


def read_model(path: Path) -> Saved:
    """Read a saved model's folder, and refuse one that is damaged or of a newer format."""
    if not (path / "model.json").is_file():
        why = "it has no model.json" if path.is_dir() else "it is no folder" if path.exists() else "it does not exist"
        raise FeduqError(f"{path} is not a saved feduq model: {why}.")
    try:
        description = read_description(path)
        weights = (path / "weights.safetensors").read_bytes()  # a mapped file would change with the one on the disk
        if hashlib.sha256(weights).hexdigest() != description["weights_sha256"]:
            raise FeduqError(f"{path / 'weights.safetensors'} is truncated, damaged or from another model.")
        tensors = load(weights)
        record, calibrated = restored(description, _part(tensors, "calibration"), _part(tensors, "distance"))
        posterior = description["posterior"]
        return Saved(path, with_paths(record, path), calibrated, description["weights_sha256"], tensors, **posterior)
    except FeduqError:
        raise
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise FeduqError(f"The saved model {path} is damaged ({cause(error)}).") from error


def know_worker(saved: Saved, worker: str, rows: Rows, lots: Array | None) -> None:
    """Add the hash of a worker's rows to its own copy of a model, so that `calibrate` finds its held-out rows.

    Where those follow from a secret, `lots` [N] has each row's lot.
    """
    if fingerprint := encoded_fingerprint(schema := saved.record.setup.schema, rows):
        share, folds = saved.record.setup.holdout.share, saved.record.remarks.get("folds")
        split = "" if lots is None else sealed(schema, rows, lots, share, folds)
        known = {"worker_fingerprints": {worker: fingerprint}, "sealed_split": split}
        write_description(saved.path, read_description(saved.path) | known)


def load_model(
    path: Path,
    model: Any,
    device: str,
    scores: Mapping[str, Score],
    link: Link | None = None,
    predicts: bool = True,
    backbone: str | None = None,
) -> TrainedModel:
    """Open a saved model. `model` is the user's factory, or its name, where the network is not built in.

    A method's own `link` is code too, and must be passed again unless the model is opened only for its weights.
    `backbone` is another place that holds the model's backbone.
    """
    saved, factory = read_model(path), None if model is None else own_factory(model)
    setup = saved.record.setup
    if factory is None and setup.model.name not in BUILT_IN:
        raise FeduqError(
            f"{path} was trained with your own model ({setup.model.name}), and loading runs no code that "
            "a file names. Pass it again, with model= or --model file.py:factory."
        )
    if predicts and ("link" in saved.record.remarks.get("definition", {})) != (link is not None):
        name = saved.record.method
        raise FeduqError(
            f'{path} was trained with "{name}", which has no link of its own. Leave method out.'
            if link
            else f'{path} was trained with "{name}", whose link is your own code. In Python, pass that Method again: '
            "feduq.load(path, method=...)."
        )
    if saved.record.exposed:
        warn(
            f"{path} may give single training rows away, since few rows moved {listing(saved.record.exposed)}. "
            "Fit it again, without start_from, before you share or export it."
        )
    old, new = function_name(setup.model.name), getattr(factory, "__name__", "")
    if old != new and old.isidentifier() and new.isidentifier():
        warn(f"{path} was trained with {old}, and is now opened with {new}. Is that the same network?")
    check_scores(scores, setup.schema.task.outputs)
    open_backbone_of(setup.schema, backbone, device)
    network = network_on(device, setup.model, factory, setup.schema, link)
    posterior, example = saved.posterior(network), _part(saved.tensors, "link")
    _match_distance(network, saved.calibrated.distance)
    detector = saved.calibrated.detector
    if predicts and detector and detector.layers and detector.widths != [own.width for own in network.inner_layers]:
        raise FeduqError(
            f"{path} reads layers that this model lacks or hides. Pass the model that it was trained with."
        )
    if link and not network.link(example["given"].to(network.device)).allclose(example["result"], atol=1e-6):
        raise FeduqError(f'The link is not the one that {path} was trained with, as "{saved.record.method}".')
    return TrainedModel(saved.record, network, posterior, saved.calibrated, factory, scores)


def open_backbone_of(schema: Schema, name: str | None, device: str) -> None:
    """Open the schema's backbone, from `name` if that is given, and refuse any other."""
    if schema.encoder.pretrained:
        schema.encoder.pretrained.open(name, str(choose_device(device)))
    elif name:
        raise FeduqError("backbone is given, but that model was trained without one.")


def _match_distance(network: Network, distance: Distance | None) -> None:
    """Take the distance on the outputs, if it was fitted on them because a wrapper hid the last layer in training."""
    x, inputs = network.example(2), network.schema.encoder.distance_inputs
    if distance and network.head:
        with torch.no_grad(), seeded(0, device=network.device), tapped(network.head) as taps:
            network.module.eval()(x.clone())
        if distance.vectors(taps[-1], x, inputs).shape[1] != len(distance.whitening):
            network.head = None


def _part(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    """Return the tensors of one part of the file, such as "members", by their names within it."""
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{part}/")}


def _count(tensors: dict[str, Tensor]) -> int:
    """Return the number of states in a part. A tensor that they all share is stored only once."""
    return max(map(len, tensors.values()))
