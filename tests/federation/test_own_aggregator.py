import pytest
import torch
from samples import PLAIN_SGD, assert_same_weights, blobs, fixed, net, normed, sites

import feduq

DATA = sites(10, 50, 20)


@pytest.mark.parametrize("method", ["global", "swag", "coordinators-random"])
def test_a_weighted_mean_of_ones_own_gives_the_built_in_result(method):
    own, built_in = (
        feduq.fit(normed, DATA, method=method, rounds=3, aggregator=f, server_optimizer="momentum")
        for f in (lambda updates, weights: weights @ updates, "mean")
    )
    assert own.sample(blobs(9)[0]) == pytest.approx(built_in.sample(blobs(9)[0]), abs=1e-5)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_it_gets_the_deltas_in_name_order_with_weights_that_sum_to_one(engine):
    make, seen = fixed(lambda: net(0)), []
    settings = PLAIN_SGD | {"rounds": 1, "local_epochs": 1, "batch_size": 99, "lr": 0.1, "engine": engine}
    got = feduq.fit(make, DATA, aggregator=lambda updates, weights: seen.append(weights) or updates[2], **settings)
    assert seen[0].tolist() == pytest.approx([1 / 8, 5 / 8, 2 / 8])
    assert_same_weights(got.state_dicts()[0], feduq.fit(make, [DATA[2]], **settings).state_dicts()[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda updates, weights: updates, r"must give \[67\] .* not \[3, 67\]"),
        (lambda updates: updates[0], "aggregator failed.*TypeError"),
        (lambda updates, weights: None, "aggregator failed"),
        (lambda updates, weights: updates[0] * torch.nan, "gave NaN"),
    ],
)
def test_a_wrong_aggregator_is_named(function, message):
    with pytest.raises(feduq.FeduqError, match=message):
        feduq.fit(net, DATA, rounds=1, aggregator=function)


def test_a_config_does_not_pass_it_off_as_the_mean():
    config = feduq.fit(net, DATA, rounds=1, aggregator=lambda updates, weights: updates.mean(0)).config
    with pytest.raises(feduq.FeduqError, match="your own aggregator"):
        feduq.fit(net, DATA, **{key: value for key, value in config.items() if key != "model"})
