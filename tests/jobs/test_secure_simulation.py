import numpy as np
import pytest
from samples import assert_same_weights, blobs, normed, patients, sites

import feduq
from feduq import FeduqError

TABLE = {"target": "outcome", "workers": 4, "rounds": 3}


@pytest.mark.parametrize(
    "more",
    [
        {"method": "global-ensemble", "members": 2, "weighting": "equal"},
        {"method": "swag", "swag_steps": 5, "server_optimizer": "momentum"},
        {"method": "laplace", "class_weight": "balanced"},
        {"method": "one-round", "model": "linear", "max_error": 0.3},
    ],
)
def test_sums_alone_give_the_model_of_the_plain_job(more):
    frame, more = patients(400), TABLE | {"model": "mlp"} | more
    plain, secure = (feduq.fit(data=frame, secure=secure, **more).predict(frame) for secure in (False, True))
    np.testing.assert_allclose(secure.probabilities, plain.probabilities, atol=2e-5)
    assert (secure.status == plain.status).all()


def test_a_worker_too_small_for_batch_norm_is_left_out_as_in_the_plain_job():
    common = {"rounds": 3, "local_steps": 2, "calibration_share": 0}
    plain, secure = (feduq.fit(normed, sites(30, 1, 17, 9), secure=secure, **common) for secure in (False, True))
    assert_same_weights(secure.state_dicts()[0], plain.state_dicts()[0])


def test_an_update_takes_twice_the_bytes_and_a_download_the_same():
    x, y = blobs(90)
    common = {"workers": 3, "rounds": 2, "methods": "global"}
    plain, secure = (feduq.compare("mlp", (x, y), (x, y), secure=secure, **common).runs[0] for secure in (False, True))
    assert (secure["bytes_up"], secure["bytes_down"]) == (2 * plain["bytes_up"], plain["bytes_down"])


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        *(
            ({"method": method}, "more than sums")
            for method in ("local-ensemble", "coordinators-fixed", "coordinators-random", "rotating-ensemble", "pooled")
        ),
        ({"aggregator": "median"}, "each worker's update"),
        ({"aggregator": lambda updates, weights: updates[0]}, "each worker's update"),
        ({"participation": 0.5}, "their difference"),
        ({"sync_threshold": 0}, "their difference"),
        ({"round_timeout": 5}, "their difference"),
        ({"workers": 2}, "Of two"),
    ],
)
def test_what_needs_a_part_or_a_subset_is_refused_with_the_reason(more, reason):
    with pytest.raises(FeduqError, match=reason):
        feduq.fit("mlp", blobs(90), secure=True, **{"workers": 4, "rounds": 1} | more)


def test_validate_is_refused():
    with pytest.raises(FeduqError, match="each worker's own figures"):
        feduq.validate("mlp", blobs(90), secure=True, workers=4)


def test_an_update_that_would_overflow_stops_the_job():
    with pytest.raises(FeduqError, match=r"diverged at .* masked sum takes only"):
        feduq.fit("mlp", blobs(90), secure=True, workers=3, lr=1e9)
