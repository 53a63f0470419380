"""A site's model reads as its worker did, and a job keeps the rows that it began with."""

import numpy as np
import pandas as pd
import pytest
from deploy.site_files import arrays, tables
from samples import blobs, patients

import feduq
from feduq import FeduqError
from feduq.cli.main import run
from feduq.config.settings import parse_settings
from feduq.deploy import wire
from feduq.deploy.site.data_access import read_site_data
from feduq.deploy.site.job_rows import JobRows

JOB = {"federation": "fed", "target": "outcome", "rounds": 3, "hidden": [8], "method": "global", "keep_momentum": True}


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_round(nearby, number, act):
    """Act once, when the last site has answered that round."""

    def tamper(name, request, reply):
        train = wire.decode(request, wire.SiteRequest).train
        if name == "c" and train and train.round == number:
            nearby.tamper = lambda name, request, reply: reply
            act()
        return reply

    nearby.tamper = tamper


def test_a_sites_model_reads_its_files_as_its_worker_did(nearby):
    paths, plain = tables(nearby), patients(120, 0)
    plain["seen"] = pd.date_range("2021-01-01", periods=120, freq="31D").map(
        lambda day: day.replace(day=day.day % 9 + 1)
    )
    plain.loc[::3, "weight"] = np.nan
    coded = plain.assign(seen=plain["seen"].dt.strftime("%d/%m/%Y"), weight=plain["weight"].fillna(0))
    coded["age"] = plain["age"].map("{:.3f}".format).str.replace(".", ",")
    coded.to_csv(paths[0], index=False, header=False)
    own = {"columns": list(plain), "missing": "weight:0", "decimal": "comma", "date_order": "dmy"}
    nearby.add("a", paths[0], min_rows=1, **own)
    expected = feduq.fit("mlp", **JOB, holdout_by="row").predict(plain).probabilities
    (folder,), (other,) = ((nearby.home / name / "models").iterdir() for name in "ab")
    for source in (paths[0], coded):
        np.testing.assert_allclose(feduq.load(folder).predict(source).probabilities, expected, atol=1e-6)
    assert run(["predict", str(folder), str(paths[0]), "--out", str(out := nearby.home / "answers.csv")]) == 0
    assert list(pd.read_csv(out)["prediction"]) == list(feduq.load(other).predict(plain).labels)
    assert ["weight:0" in (own / "README.md").read_text(encoding="utf-8") for own in (folder, other)] == [True, False]


@pytest.mark.parametrize("pinned", [False, True])
def test_a_job_keeps_its_rows_though_the_file_grows_and_the_worker_restarts(nearby, pinned):
    paths, job = tables(nearby), JOB | {"missing": "age:0"}
    if pinned:
        nearby.agree_on_roster()
    unbroken = feduq.fit("mlp", **job)

    def grow():
        before, new = pd.read_csv(paths[1], dtype=str), patients(30, 9).assign(outcome="another", weight="heavy")
        pd.concat([new[:10], before, before[:2], new[10:]]).to_csv(paths[1], index=False)
        assert not any("gesünder".encode() in own.read_bytes() for own in nearby.home.glob("b/kept/*/row*"))
        nearby.restart("b")

    in_round(nearby, 0, grow)
    np.testing.assert_array_equal(feduq.fit("mlp", **job).sample(paths[0]), unbroken.sample(paths[0]))
    assert not list(nearby.home.glob("b/kept/*"))


def test_arrays_may_grow_before_a_job_resumes_and_the_next_job_has_them_all(nearby):
    paths, job = arrays(nearby), JOB | {"target": None}
    first = feduq.fit("mlp", **job)
    in_round(nearby, 1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        feduq.fit("mlp", **job, resume="checkpoints")
    x, y = map(np.concatenate, zip(blobs(71, seed=1), blobs(9, seed=5), strict=True))
    np.savez(paths[1], x=x, y=y)
    np.testing.assert_array_equal(feduq.fit("mlp", **job, resume="checkpoints").sample(x), first.sample(x))
    feduq.fit("mlp", **job).save("next")
    assert '"b": 80' in (nearby.home / "next/model.json").read_text()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda frame: frame[:-1], {}, "none changed or removed"),
        (lambda frame: frame.assign(age=["1", *frame["age"][1:]]), {}, "none changed or removed"),
        (lambda frame: frame, {"missing": "age:50"}, "now has another --target"),
    ],
)
def test_a_job_is_refused_if_its_rows_are_gone_changed_or_read_otherwise(nearby, change, options, message):
    paths = tables(nearby)

    def act():
        change(pd.read_csv(paths[1], dtype=str)).to_csv(paths[1], index=False)
        nearby.restart("b", settings=parse_settings({"min_rows": 1} | options))

    in_round(nearby, 0, act)
    with pytest.raises(FeduqError, match=f"At b: .*{message}"):
        feduq.fit("mlp", **JOB)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_the_windows_of_a_log_that_has_grown_are_those_of_its_first_rows(tmp_path, suffix):
    log = pd.DataFrame({"x": np.sin(np.arange(300)), "kind": pd.Categorical(["a", "b", None] * 100), "y": range(300)})
    log.loc[::7, "x"], path, found = np.nan, tmp_path / f"log.{suffix}", []
    for rows in (200, 300):
        getattr(log[:rows], "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path, index=False)
        began = JobRows(tmp_path / "hashes")
        data = read_site_data(str(path), {"target": "y", "window": 4, "horizon": 2}, parse_settings({}), began=began)
        began.record(began.checksum(data.rows))
        found.append(data.rows)
    pd.testing.assert_frame_equal(*(own.x.as_given() for own in found))
    assert (found[1].labels.max(), found[1].groups.tolist()) == (199, found[0].groups.tolist())
