import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_same_weights, blobs, images

import feduq
from feduq.worker.augmentation import augmented, draw_moves


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 5))
def test_a_batch_equals_a_slow_loop_over_its_images(seed, reach, size):
    x, moves = np.random.default_rng(seed).random((4, 2, 5, 7), np.float32), draw_moves(4, seed)
    got = augmented(torch.tensor(x), moves, [f"crop:{reach}", "flip", f"cutout:{size}"])
    for image, (down, across, flip, row, column), result in zip(x, moves, got, strict=True):
        top, left = int(down * (2 * reach + 1)), int(across * (2 * reach + 1))
        padded = np.pad(image, ((0, 0), (reach, reach), (reach, reach)), "reflect")
        wanted = padded[:, top : top + 5, left : left + 7][..., :: -1 if flip < 0.5 else 1].copy()
        top, left = int(row * 5) - size // 2, int(column * 7) - size // 2
        wanted[:, max(0, top) : top + size, max(0, left) : left + size] = 0
        np.testing.assert_array_equal(result, wanted)


def test_both_engines_see_the_same_changed_images():
    def weights(**settings):
        return feduq.fit("linear", [images(21), images(40, seed=1)], rounds=2, batch_size=8, **settings).state_dicts()[
            0
        ]

    fast = weights(engine="batched", augment="crop,flip,cutout")
    assert_same_weights(fast, weights(engine="loop", augment=True))
    assert not torch.allclose(fast["1.weight"], weights()["1.weight"], atol=1e-3)


def test_rows_that_are_no_images_are_refused():
    with pytest.raises(feduq.FeduqError, match="augment changes images"):
        feduq.fit("mlp", blobs(50), augment="flip")


def test_floats_with_their_channels_last_are_refused():
    x, y = images(50, channels=(3,))
    with pytest.raises(feduq.FeduqError, match="channels of a float array first"):
        feduq.fit("mlp", (x / 255, y), augment="flip")


@pytest.mark.parametrize(("augment", "message"), [("cutout:8", "which are 8×8"), ("crop:2,crop:4", "at most once")])
def test_sizes_that_make_no_sense_are_refused(augment, message):
    with pytest.raises(feduq.FeduqError, match=message):
        feduq.fit("mlp", images(50), augment=augment)


def test_sizes_follow_from_the_side():
    x, moves = torch.rand(20, 1, 32, 32), draw_moves(20, 0)
    assert augmented(x, moves, ["crop", "cutout"]).equal(augmented(x, moves, ["crop:4", "cutout:12"]))


def test_no_two_steps_or_workers_see_an_image_changed_alike():
    seen, (x, _) = [], images(1, side=16)

    def model():
        layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 2))
        layers.register_forward_pre_hook(lambda self, given: seen.extend(given) if self.training else None)
        return layers

    same = x.repeat(13, 0), np.arange(13) % 2
    feduq.fit(model, [same, same], rounds=2, local_steps=2, augment="crop,cutout", engine="loop", calibration_share=0)
    seen = [batch for batch in seen if len(batch) == 13]  # other sizes only probe the model
    assert len(seen) == len({batch.sum().item() for batch in seen}) == 8
