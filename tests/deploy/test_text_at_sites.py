"""Real sites that train a text model from their own files."""

import numpy as np
import pytest
from tiny_backbones import messages, text_backbone

import feduq
from feduq import FeduqError
from feduq.data.tables.column_names import digest

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
MARKER = "zebra quartz"
SETTINGS = {"text": "message", "target": "topic", "rounds": 5, "local_steps": 4, "engine": "loop", "members": 2}


def enrol(nearby, **policy):
    paths = [nearby.home / f"{name}.csv" for name in "abc"]
    for seed, path in enumerate(paths):
        frame = messages(150, seed)
        frame.assign(message=frame["message"].mask(frame.index % 5 == 0, f"the {MARKER}")).to_csv(path, index=False)
        nearby.add(path.stem, path, path, **policy)
    return paths


@pytest.mark.parametrize("more", [{}, {"method": "one-round"}, {"lora": 2, "rounds": 2}])
def test_sites_give_the_simulations_model_and_no_text_leaves(nearby, bert, more):
    paths = enrol(nearby, backbones=(bert,), min_rows=1)
    real = feduq.fit("auto", federation="fed", backbone=bert, **SETTINGS | more)
    feduq.evaluate(real, federation="fed")
    simulated = feduq.fit("auto", paths, backbone=bert, **SETTINGS | more)
    np.testing.assert_allclose(real.sample(paths[0]), simulated.sample(paths[0]), atol=1e-4)
    sent = nearby.sent
    assert b"sport" in sent
    assert not any(word.encode() in sent for word in (*MARKER.split(), digest(f"the {MARKER}")))


def test_a_site_uses_only_the_backbone_that_it_allowed(nearby, bert):
    enrol(nearby, backbones=(text_backbone(nearby.home / "other", seed=1),))
    with pytest.raises(FeduqError, match="does not allow the backbone"):
        feduq.fit("auto", federation="fed", backbone=bert, **SETTINGS)


def test_a_column_that_the_site_closed_is_no_text(nearby, bert):
    enrol(nearby, backbones=(bert,), ignore="message")
    with pytest.raises(FeduqError, match='"message" is closed by the site'):
        feduq.fit("auto", federation="fed", backbone=bert, **SETTINGS)
