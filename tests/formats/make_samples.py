"""Writes a sample of each stored format, into a folder named after its number. It leaves those that exist alone.

Run it from the folder `tests`, as `python -m formats.make_samples`.
"""

import json
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from formats.open_defaults import JOBS, with_open_defaults
from formats.own_model import TokensAndSize, X, frozen_ensemble

import feduq
from feduq.checkpoints import folder as checkpoint_folder
from feduq.checkpoints import runs as run_checkpoints
from feduq.config.settings import Settings
from feduq.deploy import folders
from feduq.deploy.site.epsilon_ceiling import Ceiling
from feduq.deploy.wire import SiteRequest
from feduq.federation.protocol import Assignment, LocalTraining, Noise, TrainRequest
from feduq.inference import model_description
from feduq.worker.local_workers import LocalWorkers

HERE = Path(__file__).parent
BACKBONE = HERE / "backbone"  # a random encoder of a few thousand weights


def table(rows):
    """From arithmetic alone, so that no library's random numbers enter."""
    n = np.arange(rows)
    frame = pd.DataFrame(
        {"size": np.sin(n), "kind": np.array(["a", "b", "c"])[n % 3], "gap": np.where(n % 5, n % 7, np.nan)}
    )
    return frame.assign(label=np.where(np.sin(n) + np.cos(7 * n) > 0, "yes", "no"), amount=10 * np.sin(n) + n % 3)


def dated(rows):
    """Large enough for bins, with a date and a long-tailed target."""
    frame = table(8 * rows).assign(seen=pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * np.arange(8 * rows), "h"))
    return frame.assign(amount=np.exp(np.tan(1.3 * frame["size"]) + np.sin(5 * frame.index)))


def many_levels(rows):
    """With a category so wide that the distance only counts its levels."""
    frame = table(40 * rows).drop(columns="amount")
    return frame.assign(code=[f"c{n**2 % 1103}" for n in frame.index])


def visits(rows):
    return table(rows).assign(patient_id=np.arange(rows) // 5)


def followed(rows):
    frame = table(rows).drop(columns="label")
    return frame.assign(amount=frame["amount"] + 11, died=np.arange(rows) % 4 > 0)


def hourly(rows):
    frame = table(4 * rows).drop(columns="label")
    return frame.assign(time=pd.date_range("2020-01-01", periods=len(frame), freq="h"))


def images(rows):
    return (np.arange(rows * 64).reshape(rows, 8, 8) ** 2 % 251).astype(np.uint8), np.arange(rows) % 2


def log(rows):
    return table(4 * rows).assign(device=np.arange(4 * rows) % 2)


def tensors(rows):
    n = np.arange(rows)
    return {"tokens": (n[:, None] + [0, 2, 3]) % 5, "size": np.sin(n)[:, None]}, n % 5 > 2


def messages(rows):
    texts = np.array(["bread and soup", "", "a very zebra goal", "Drum of the unknown flute", "rice"])
    return table(rows).assign(message=texts[np.arange(rows) // 2 % 5]).drop(columns="amount")


COMMON = {"workers": 2, "rounds": 3, "samples": 3, "members": 2}
MODELS = {
    "table-swag": ("mlp", table, {"target": "label", "ignore": "amount", "method": "swag", "hidden": 4}),
    "regression-dropout": ("mlp", table, {"target": "amount", "method": "mc-dropout", "hidden": 4, "dropout": 0.5}),
    "table-ensemble": ("linear", table, {"target": "label", "method": "global-ensemble", "calibration_share": 0}),
    "cnn-laplace": ("cnn", images, {"method": "laplace", "width": 1}),
    "resnet9": ("resnet9", images, {"width": 1}),
    "kernel": ("kernel", table, {"target": "label", "ignore": "amount", "width": 8}),
    "cnn-private": ("cnn", images, {"epsilon": 8, "width": 2}),
}
PROMISES = {"subgroups": "kind,size:0", "max_error": 0.4, "sensitivity": 0.7, "class_weight": "balanced"}
SINCE_FORMAT_3 = {
    "promises": ("linear", table, {"target": "label", "ignore": "amount", "calibration_share": 0.8, **PROMISES}),
    "recalibrated": ("linear", table, {"target": "amount"}),
    "bins": ("mlp", dated, {"target": "amount", "hidden": 4, "target_scale": "log"}),
    "counted": ("mlp", many_levels, {"target": "label", "hidden": 4}),
    "window": ("cnn1d", log, {"target": "label", "window": 8, "worker_column": "device", "width": 2}),
    "fields": (TokensAndSize, tensors, {}),
    "text": ("auto", messages, {"target": "label", "text": "message", "backbone": BACKBONE, "method": "one-round"}),
    "text-lora": ("auto", messages, {"target": "label", "text": "message", "backbone": BACKBONE, "lora": 1, "lr": 0.1}),
}
SINCE_FORMAT_4 = {
    "groups": ("linear", visits, {"target": "label", "ignore": "amount"}),
    "survival": ("linear", followed, {"target": "amount", "event": "died", "horizon": 10}),
    "forecast": ("cnn1d", hourly, {"target": "amount", "window": 8, "horizon": 2, "width": 2}),
}


def resumable(folder, number):
    more = {"server_optimizer": "adam"} if number > 1 else {}
    x = np.sin(np.arange(120)).reshape(40, 3)
    return feduq.fit("linear", (x, x[:, 0] > 0), workers=2, rounds=4, keep_momentum=True, resume=folder, **more)


def compared(folder):
    x = np.sin(np.arange(120)).reshape(40, 3)
    rows = x, x[:, 0] > 0
    return feduq.compare("linear", rows, rows, x + 5, methods="global", workers=2, rounds=2, epsilon=8, resume=folder)


def answers(predictor, data):
    p = predictor.predict(data(6))
    return {name: value.tolist() for name, value in (vars(p) | p.scores).items() if isinstance(value, np.ndarray)}


def write_models(folder):
    for name, (model, data, settings) in (MODELS | SINCE_FORMAT_3 | SINCE_FORMAT_4).items():
        if (folder / name).exists():
            continue
        predictor = feduq.fit(model, data(300), **COMMON, **settings)
        if name == "recalibrated":
            predictor = feduq.calibrate(predictor, table(200).eval("amount = amount / 2 + 5"), subgroups="kind")
        predictor.save(folder / name)
        config = folder / name / "config.toml"
        config.write_text(config.read_text().replace(str(BACKBONE), BACKBONE.name))  # the samples have no fixed place
        (folder / f"{name}.json").write_text(json.dumps(answers(predictor, data)))


def write_frozen_model(folder):
    if not (folder / "frozen").exists():
        (predictor := frozen_ensemble()).save(folder / "frozen")
        (folder / "frozen.json").write_text(json.dumps(predictor.sample(X[:6]).tolist()))


def write_checkpoint(fit):
    train = LocalWorkers.train

    def stopping(workers, request):
        if request.round == 2:
            raise KeyboardInterrupt
        return train(workers, request)

    with (
        patch.object(LocalWorkers, "train", stopping),
        patch.multiple(run_checkpoints, _INTERVAL=0, _PATIENCE=0),
        suppress(KeyboardInterrupt),
    ):
        fit()


def write_folders(folder):
    """Without their private keys."""
    federation = folders.FederationFolder.create(folder / "fed", "hub.example", 8443, False)
    site = folders.SiteFolder.create(folder / "site", folder / "fed/invitation.toml", False)
    federation.enroll(site.key.public_key(), "north")
    plan = LocalTraining(
        None, 5, 8, "sgd", 0.1, 1.0, 0.0, False, 0.0, 0.0, None, (), "loop", "float32", noise=Noise(0.1, 1.0, 5)
    )
    request = TrainRequest(None, plan, "global", 0, 0, True, {}, (Assignment("north", 0, 0),))
    Ceiling(site.path, Settings()).charge(SiteRequest("job", "north", {}, request))
    for key in folder.glob("*/*.key"):
        key.unlink()


if __name__ == "__main__":
    if not BACKBONE.exists():
        from tiny_backbones import text_backbone

        text_backbone(BACKBONE)
    write_models(HERE / f"model-{model_description.FORMAT}")
    write_frozen_model(HERE / f"model-{model_description.FORMAT}")
    if not (deployment := HERE / f"folders-{folders.FORMAT}").exists():
        write_folders(deployment)
    if not (comparison := HERE / f"checkpoint-{checkpoint_folder.FORMAT}-compare").exists():
        runs = compared(comparison).runs
        (comparison / "runs.json").write_text(json.dumps(runs))
    if not (checkpoint := HERE / f"checkpoint-{checkpoint_folder.FORMAT}").exists():
        write_checkpoint(lambda: resumable(checkpoint, checkpoint_folder.FORMAT))
    if not (frozen := HERE / f"checkpoint-{checkpoint_folder.FORMAT}-frozen").exists():
        write_checkpoint(lambda: frozen_ensemble(resume=frozen))
    if not (defaults := HERE / f"checkpoint-{checkpoint_folder.FORMAT}-defaults").exists():
        for job in JOBS:
            write_checkpoint(lambda job=job: with_open_defaults(job, defaults / job))
            (defaults / f"{job}.json").write_text(json.dumps(with_open_defaults(job, None)))
