from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from samples import PLAIN_SGD, assert_same_weights, blobs, coordinator, fixed, net, normed, sites

import feduq
from feduq.federation.protocol import Assignment, TrainRequest
from feduq.worker.batch_sampling import make_work_item
from feduq.worker.engine import Welford

engines = pytest.mark.parametrize("engine", ["loop", "batched"])
smooth = fixed(lambda: net(dropout=0))


def by_hand(make_optimizer, rounds, steps, keep=False, proximal=0.0, factors=None, loss=F.cross_entropy):
    x, y = map(torch.tensor, blobs(20))
    model = smooth()
    optimizer = make_optimizer(model.parameters())
    peak = optimizer.param_groups[0]["lr"]
    for r in range(rounds):
        optimizer = optimizer if keep else make_optimizer(model.parameters())
        optimizer.param_groups[0]["lr"] = peak * (factors[r] if factors else 1)
        anchors = [weight.detach().clone() for weight in model.parameters()]
        for _ in range(steps):
            optimizer.zero_grad()
            drift = sum((w - a).square().sum() for w, a in zip(model.parameters(), anchors, strict=True))
            (loss(model(x), y) + proximal / 2 * drift).backward()
            optimizer.step()
    return model.state_dict()


def trained(**settings):
    return feduq.fit(smooth, [blobs(20)], rounds=2, local_steps=3, **PLAIN_SGD | settings).state_dicts()[0]


@engines
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_optimisers_with_fedprox_and_a_schedule_match_torch(engine, keep, name):
    def make(weights):
        if name == "sgd":
            return torch.optim.SGD(weights, 0.05, 0.8, weight_decay=0.1)
        return torch.optim.AdamW(weights, 0.05, (0.8, 0.999), weight_decay=0.1)

    settings = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1, "proximal": 2, "lr_schedule": "linear"}
    got = trained(optimizer=name, keep_momentum=keep, engine=engine, **settings)
    assert_same_weights(got, by_hand(make, 2, 3, keep, proximal=2, factors=[1, 0.5]))


@pytest.mark.parametrize("keep", [False, True])
def test_an_own_optimiser_keeps_its_rate(keep):
    make = lambda weights: torch.optim.RMSprop(weights, 0.003)  # noqa: E731
    assert_same_weights(trained(optimizer=make, keep_momentum=keep), by_hand(make, 2, 3, keep))


@engines
def test_an_own_loss_is_used(engine):
    got = trained(loss=lambda logits, y: F.multi_margin_loss(logits, y, reduction="none"), lr=0.1, engine=engine)
    assert_same_weights(got, by_hand(lambda w: torch.optim.SGD(w, 0.1), 2, 3, loss=F.multi_margin_loss))


def test_a_loss_that_is_already_averaged_is_refused():
    with pytest.raises(feduq.FeduqError, match='reduction="none"'):
        trained(loss=F.cross_entropy)


@engines
def test_33_rows_in_batches_of_32_train_with_batch_norm(engine):
    weights = feduq.fit(
        fixed(normed), [blobs(33)], rounds=1, batch_size=32, calibration_share=0, engine=engine
    ).state_dicts()[0]
    assert weights["1.num_batches_tracked"] == 1
    assert not torch.equal(weights["0.weight"], fixed(normed)()[0].weight)


@engines
def test_a_worker_with_one_row_does_not_break_batch_norm(engine):
    with pytest.warns(feduq.FeduqWarning, match="worker-0"):
        predictor = feduq.fit(normed, sites(1, 30), method="swag", rounds=2, calibration_share=0, engine=engine)
    assert np.isfinite(predictor.sample(blobs(5)[0])).all()


BASE = coordinator(net, sites(9))


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 9))
def test_local_steps_walk_through_whole_epochs_across_rounds(rows, batch, steps):
    plan = replace(BASE.plan, epochs=None, steps=steps, batch_size=batch)
    each = -(-rows // batch)
    requests = [TrainRequest(BASE.setup, plan, "", 0, r, False, {}, ()) for r in range(each)]
    tasks = [make_work_item(request, Assignment("w", 0, 0), None, None, np.arange(rows), False) for request in requests]
    assert all(len(task.batch_sizes) == steps and task.batch_sizes.sum() == len(task.rows) for task in tasks)
    epochs = np.concatenate([task.rows for task in tasks]).reshape(steps, rows)
    assert (np.sort(epochs) == np.arange(rows)).all()


def moments(*snapshots):
    welford = Welford(torch.zeros(1, 1))
    for value in snapshots:
        welford.add(torch.tensor([[value]]))
    return welford.mean.item(), welford.variance.item()


def test_snapshots_of_minus_two_and_two_have_standard_deviation_two():
    assert moments(-2.0, 2.0) == (0, 4)


def test_float32_snapshots_far_from_zero_keep_their_variance():
    assert moments(100, 100.001, 100.002)[1] == pytest.approx(6.66e-7, rel=0.02)
