"""The contenders that run in this environment. Each takes a case, its data and a number of rounds."""

import numpy as np
import torch
import torch.nn.functional as F
from cases import LR, MOMENTUM, ResNet9


def train_locally(model, x, y, batch):
    """One epoch, as lean as plain PyTorch gets: no DataLoader and no logging."""
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM)
    for rows in torch.randperm(len(x), device=x.device).split(batch):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()


def present(case, round_):
    return np.random.default_rng(round_).choice(case.workers, case.present or case.workers, replace=False)


def plain(case, data, rounds):
    """Federated averaging with one worker after another."""
    model, data = case.model().to(case.device), [(x.to(case.device), y.to(case.device)) for x, y in data]
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for round_ in range(rounds):
        chosen = [data[worker] for worker in present(case, round_)]
        total = sum(len(x) for x, _ in chosen)
        sums = {name: torch.zeros(tensor.shape, device=case.device) for name, tensor in average.items()}
        for x, y in chosen:
            model.load_state_dict(average)
            train_locally(model, x, y, case.batch)
            for name, tensor in model.state_dict().items():
                sums[name].add_(tensor, alpha=len(x) / total)
        average = sums


def limit(case, data, rounds):
    """One model on all workers' batches at once: the same arithmetic, with no federation."""
    model = case.model().to(case.device, memory_format=torch.channels_last)
    x, y = (torch.cat(part).to(case.device) for part in zip(*data, strict=True))
    workers = case.present or case.workers
    for _ in range(rounds):
        train_locally(model, x[: workers * case.rows], y[: workers * case.rows], workers * case.batch)


def with_feduq(case, data, rounds, **settings):
    import feduq

    model = case.model
    if model is ResNet9:
        model, settings = "resnet9", {"width": 24, "dropout": 0, **settings}
    else:
        settings = {"precision": "float32", **settings}
    predictor = feduq.fit(
        model,
        data,
        rounds=rounds,
        local_epochs=1,
        batch_size=case.batch,
        lr=LR,
        momentum=MOMENTUM,
        weight_decay=0,
        lr_schedule="constant",
        participation=(case.present or case.workers) / case.workers,
        device=case.device,
        calibration_share=0,
        **settings,
    )
    return feduq.evaluate(predictor, data[0])["train_seconds"]
