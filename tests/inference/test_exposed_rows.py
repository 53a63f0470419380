"""Loading a model of format 3 names the columns through which it may give rows away."""

import warnings

import numpy as np
import pandas as pd
import pytest

import feduq
from feduq.inference import model_files

RNG = np.random.default_rng(0)
ROWS = 300
TABLE = pd.DataFrame(
    {"age": RNG.normal(60, 10, ROWS), "dose": RNG.normal(0, 1, ROWS), "ward": RNG.choice([*"ab"], ROWS)}
)
TABLE["y"] = np.where(TABLE.age + RNG.normal(0, 9, ROWS) > 60, "yes", "no")
FEW = TABLE.index < 3


def said_on_loading(frame, folder, monkeypatch, number=3, **settings):
    """With a `min_rows` of 1, every row is summed as it was in format 3."""
    with warnings.catch_warnings(action="ignore"), monkeypatch.context() as patch:
        patch.setattr(model_files, "FORMAT", number)
        feduq.fit("mlp", frame, target="y", rounds=1, min_rows=1, calibration_share=0, **settings).save(folder)
    with warnings.catch_warnings(record=True, action="always") as said:
        feduq.load(folder)
    return " ".join(str(own.message) for own in said)


@pytest.mark.parametrize(
    ("change", "settings", "named"),
    [
        ({"age": TABLE.age.mask(TABLE.index == 0)}, {}, 'the column "age"'),
        ({"age": TABLE.age.mask(FEW)}, {}, 'the column "age"'),
        ({"ward": TABLE.ward.mask(FEW, "c")}, {}, 'the column "ward"'),
        ({"dose": FEW * 37.5}, {}, 'the column "dose"'),
        ({"dose": 1.0 - FEW}, {}, 'the column "dose"'),
        ({"age": TABLE.age.mask(TABLE.index == 0, 5000)}, {"numbers": "standard"}, 'the column "age"'),
        ({"y": TABLE.y.mask(FEW, "other")}, {}, 'the class "other"'),
    ],
)
def test_what_few_rows_moved_is_named(change, settings, named, tmp_path, monkeypatch):
    assert f"few rows moved {named}. Fit it again" in said_on_loading(
        TABLE.assign(**change), tmp_path, monkeypatch, **settings
    )


@pytest.mark.parametrize("numbers", ["bins", "standard"])
def test_an_ordinary_model_loads_in_silence(numbers, tmp_path, monkeypatch):
    frame = TABLE.assign(age=TABLE.age.mask(TABLE.index < 20), dose=RNG.standard_t(30, ROWS))
    assert not said_on_loading(frame, tmp_path, monkeypatch, numbers=numbers)


def test_the_warning_stays_when_the_model_is_saved_again(tmp_path, monkeypatch):
    said_on_loading(TABLE.assign(age=TABLE.age.mask(FEW)), tmp_path / "old", monkeypatch)
    with pytest.warns(feduq.FeduqWarning):
        feduq.load(tmp_path / "old").save(tmp_path / "new")
    with pytest.warns(feduq.FeduqWarning, match='"age"'):
        feduq.load(tmp_path / "new")
