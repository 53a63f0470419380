"""What the cache of features keeps, for whom, and for how long."""

import sqlite3
from contextlib import closing
from datetime import date, timedelta

import platformdirs
import pytest
from samples import images
from tiny_backbones import image_backbone, messages

import feduq

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
TRAIN, TEST = messages(90), messages(40, 1)
TEXT = {"text": "message", "target": "topic", "workers": 2}


def kept():
    """The number of rows in each file of the cache."""
    counts = []
    for file in platformdirs.user_cache_path("feduq").iterdir():
        with closing(sqlite3.connect(file)) as cache:
            counts += cache.execute("SELECT COUNT(*) FROM features").fetchone()
    return counts


@pytest.mark.parametrize("kind", ["text", "images"])
def test_rows_that_a_model_is_asked_about_are_not_kept(bert, tmp_path, kind):
    if kind == "text":
        train, new, settings, rows = TRAIN, TEST, {"backbone": bert, **TEXT}, TRAIN["message"].nunique()
    else:
        x, y = images(80, channels=(3,))
        train, new, settings, rows = (x[:60], y[:60]), (x[60:], y[60:]), {"backbone": image_backbone(tmp_path)}, 60
    predictor = feduq.fit("auto", train, method="one-round", **settings)
    predictor.predict(asked := new if kind == "text" else new[0])
    feduq.evaluate(predictor, new)
    assert kept() == [rows]
    next(platformdirs.user_cache_path("feduq").iterdir()).unlink()
    predictor.predict(asked)
    assert kept() == []


def test_a_comparison_keeps_its_test_rows_for_all_methods(bert):
    feduq.compare("auto", TRAIN, TEST, backbone=bert, methods=["one-round"], **TEXT)
    assert kept() == [len({*TRAIN["message"], *TEST["message"]})]


def test_features_are_for_the_user_alone_and_go_after_thirty_days(bert):
    (folder := platformdirs.user_cache_path("feduq")).mkdir(0o755)
    young, old = (f"features-other.{date.today() - timedelta(days)}.sqlite" for days in (28, 30))
    for name in (young, old, "features-undated.sqlite", "notes.txt"):
        (folder / name).touch()
    feduq.fit("auto", TRAIN, backbone=bert, method="one-round", **TEXT)
    (own,) = {file.name for file in folder.iterdir()} ^ {young, "notes.txt"}
    assert (folder / own).stat().st_mode & 0o777 == 0o600
