"""The parts of an exported graph before and after the network."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from samples import DOSE, OUTCOME, blobs, images, patients, risks

import feduq
from feduq.calibration.detector import Detector
from feduq.calibration.mahalanobis import fit_distance
from feduq.calibration.scaling import double
from feduq.calibration.subgroups import memberships
from feduq.inference.batch_prediction import all_outputs
from feduq.inference.export.columns import input_columns
from feduq.inference.export.graph import Graph
from feduq.inference.export.inputs import add_inputs, input_values
from feduq.inference.export.outputs import add_outputs
from feduq.inference.export.spellings import index_among, is_missing
from feduq.inference.predictor import unwrap
from feduq.tasks.classification import Classification

pytestmark = [pytest.mark.filterwarnings("ignore::feduq.FeduqWarning"), pytest.mark.usefixtures("torchlib_read_once")]
QUICK = {"workers": 2, "rounds": 1}


def run(graph, inputs):
    session = onnxruntime.InferenceSession(graph.to_bytes({}))
    return dict(zip((own.name for own in session.get_outputs()), session.run(None, inputs), strict=True))


def encoded(model, x, inputs=None, table=None):
    """The network's input, the novel rows and the subgroups, as the graph finds them."""
    graph, columns = Graph(), input_columns(model)
    rows = add_inputs(graph, model, columns, table)
    graph.output("encoded", rows.x, np.float32, None)
    if rows.novel:
        graph.output("novel", graph.stack(rows.novel, 1), bool, None)
    if rows.subgroups:
        graph.output("subgroups", rows.subgroups, np.int64, None)
    return run(graph, inputs or input_values(model, columns, model.read(x)))


def assert_encoded_alike(got, model, x):
    encoder, rows = model.schema.encoder, model.read(x).x
    np.testing.assert_allclose(got["encoded"], encoder.feed(encoder.store(rows)), atol=1e-6)
    if model.calibrated.subgroups:
        np.testing.assert_array_equal(got["subgroups"], memberships(model.calibrated.subgroups, rows))


def test_strings_match_a_category_however_they_are_spelt():
    names = ["früher", "hauptstrasse 1", "1", "0.5", "-2", "a.b|c", "true", None]
    cases = {" FRÜHER\t": 0, "fru\u0308her": 0, "Hauptstraße   1": 1, "1.0": 2, "01": 2, ".50": 3, "-2.0": 4}
    cases |= {"A.B|C": 5, "True": 6, "10": -1, "2": -1, "axb": -1, "c": -1, "früh": -1, "Na": -1}
    gaps = ["", " ", "?", "NaN", "N/A", "na", "Unknown", "9.0"]
    graph = Graph()
    strings = graph.input("x", str, ["N"])
    graph.output("index", index_among(strings, names), np.int64, ["N"])
    graph.output("missing", is_missing(strings, ["unknown", "9"]), bool, ["N"])
    got = run(graph, {"x": np.array([*cases, *gaps], object)})
    assert got["index"].tolist() == [*cases.values(), *[-1] * len(gaps)]
    assert got["missing"].tolist() == [False] * len(cases) + [True] * len(gaps)


def test_a_table_is_encoded_as_in_python():
    def table(rows, seed):
        frame, rng = patients(rows, seed), np.random.default_rng(seed)
        frame["seen"] += pd.to_timedelta(rng.integers(0, 24, rows), "h")
        codes = {"ward": rng.choice(["a", "b", None], rows), "grade": rng.choice(["1", "2", "3"], rows)}
        return frame.assign(**codes, arm=rng.integers(0, 2, rows), year=rng.integers(0, 9, rows))

    train, x = table(300, 0), table(400, 1).drop(columns="outcome")
    train.loc[:1, "ward"] = "rare"
    settings = {"categorical": "grade", "ignore": "year", "subgroups": "smoker,age:50,arm,grade:2,year:4"}
    settings |= {"holdout_by": "row"}
    model = unwrap(feduq.fit("mlp", train, target="outcome", missing="income:-1", numbers="bins", **settings, **QUICK))
    assert {own.part for feature in model.schema.features for own in feature.parts} == {"weekday", "month", "hour"}
    x["seen"] += pd.to_timedelta(np.arange(-200, 200) * 131, "D")
    x.loc[:5, "seen"] = pd.to_datetime(["1900-02-28", "1900-03-01", "2000-02-29", "1969-12-31", "2100-03-01", None])
    x = x.astype({"arm": float, "year": float})
    x.loc[6, ["income", "weight", "arm"]] = -1, 1e30, 7
    x.loc[7, ["smoker", "ward"]] = "pipe", "new"
    x.loc[8, ["smoker", "grade", "arm", "year"]] = None
    x.loc[9, "weight"] = np.nan
    inputs = {name: x[name].to_numpy(float) for name in x.select_dtypes("number")}
    inputs |= {name: x[name].fillna("").str.upper().to_numpy(object) for name in ("smoker", "ward", "grade")}
    inputs["seen"] = ((x["seen"] - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
    got = encoded(model, x, inputs)
    assert_encoded_alike(got, model, x)
    assert np.argwhere(got["novel"][:, :2]).tolist() == [[5, 0], [7, 1], [8, 0], [9, 0]]
    assert got["novel"][[0, 5, 6, 200, 399], 2].tolist() == [True, False, True, False, True]
    np.testing.assert_array_equal(got["novel"], model.schema.novel(model.read(x).x))


def test_categories_that_are_known_by_a_hash_need_rows_that_name_them():
    frame = risks(300).assign(town=[f"Town {row % 25}" for row in range(300)])
    model = unwrap(feduq.fit("linear", frame, **OUTCOME | QUICK))
    with pytest.raises(feduq.FeduqError, match=r'25 of the categories of "town" only by a hash.*--data'):
        encoded(model, frame)
    assert_encoded_alike(encoded(model, frame, table=model.read(frame).x), model, frame)
    with pytest.raises(feduq.FeduqError, match='too few categories: it knows 5 of the categories of "town"'):
        encoded(model, frame, table=model.read(frame[:20]).x)


def test_a_window_takes_each_column_over_its_rows():
    frame = pd.concat([risks(150, seed, site=site) for seed, site in enumerate("ab")], ignore_index=True)
    model = unwrap(feduq.fit("linear", frame, target="outcome", worker_column="site", window=4, rounds=1))
    windows = np.arange(20)[:, None] + np.arange(4)
    inputs = {name: frame[name].to_numpy(object if name == "sex" else float) for name in model.schema.encoder.columns}
    got = encoded(model, None, {name: values[windows] for name, values in inputs.items()})
    encoder = model.schema.encoder
    np.testing.assert_allclose(got["encoded"], encoder.feed(encoder.store(model.read(frame).x[3:23])), atol=1e-6)


@pytest.mark.parametrize(
    "data", [images(40), images(40, channels=(3,)), blobs(40), (blobs(40)[0].astype(float) + 1e9, blobs(40)[1])]
)
def test_images_and_arrays_go_in_as_they_are(data):
    model = unwrap(feduq.fit("linear", data, **QUICK))
    assert_encoded_alike(encoded(model, None, {"x": data[0]}), model, data[0])


@pytest.mark.parametrize(
    ("settings", "distance", "statuses"),
    [
        (OUTCOME | {"subgroups": "sex,age:50", "class_weight": "balanced"}, True, 3),
        (OUTCOME | {"max_error": 0.2, "sensitivity": 0.9, "method": "global"}, False, 3),
        (OUTCOME | {"calibration_share": 0}, True, 0),
        (DOSE | {"subgroups": "sex"}, True, 2),
        (DOSE | {"target": "cost", "ignore": "outcome,site,dose"}, False, 2),
    ],
)
def test_answers_follow_from_samples_as_in_python(settings, distance, statuses):
    frame, x = risks(1500), risks(500, seed=1)
    frame = frame.assign(cost=np.exp(frame["dose"] / 8)) if settings["target"] == "cost" else frame
    x.loc[:3, "age"], x.loc[4:7, "sex"] = np.nan, "X"
    settings = {"method": "global-ensemble", "members": 2, "workers": 2} | settings | {"rounds": 5}
    model = unwrap(feduq.fit("linear", frame, **settings))
    if not model.schema.classes:  # as after `calibrate`
        model = replace(model, calibrated=replace(model.calibrated, scaling=model.calibrated.scaling.then(1.1, (1, 1))))
    rows, calibrated = model.read(x), model.calibrated
    outputs = all_outputs(model.sampler, calibrated.detector if distance else None, calibrated.subgroups, rows)
    if not distance:  # as under epsilon, where the threshold is on the spread
        edge = torch.tensor(np.log(np.quantile(outputs.strangeness(model.schema.task, None), 0.9)))
        calibrated = replace(calibrated, detector=None, calibration=replace(calibrated.calibration, familiar=edge))
    graph, columns, model = Graph(), input_columns(model), replace(model, calibrated=calibrated)
    add_outputs(model, add_inputs(graph, model, columns, None))
    got, expected = run(graph, input_values(model, columns, rows)), outputs.answers(model.schema.task, calibrated)
    fields = vars(expected) | expected.scores | {"set": expected.sets}
    fields["prediction"] = expected.mean if expected.labels is None else expected.labels
    fields = {name: own for name, own in fields.items() if own is not None and name not in ("scores", "labels", "sets")}
    assert got.keys() == fields.keys()
    assert len(set(got.get("status", ()))) == statuses
    for name, values in fields.items():
        if values.dtype == float:
            np.testing.assert_allclose(got[name], values, rtol=1e-5, atol=1e-5, err_msg=name)
        else:
            assert got[name].tolist() == values.tolist(), name


def answered(model, x):
    graph = Graph()
    add_outputs(model, add_inputs(graph, model, {}, None))
    return run(graph, {"x": x})


@pytest.mark.parametrize("relative", [False, True])
def test_the_distance_is_that_of_torch_and_a_row_without_an_answer_is_unfamiliar(relative):
    x, y = blobs(400)
    model = unwrap(feduq.fit("linear", (x, y), method="global", **QUICK))
    width = len(model.calibrated.distance.whitening)
    vectors = torch.from_numpy(np.random.default_rng(0).normal(size=(20, 10, width)))
    flat = vectors.flatten(0, 1)
    distance = fit_distance(torch.full((20,), 10.0), vectors.sum(1), flat.T @ flat, 2, relative)
    model = replace(model, calibrated=replace(model.calibrated, detector=Detector((distance,))))
    x[1] *= 1e6  # so that a probability is 0
    got = answered(model, np.vstack([x, x[:1] * np.nan]))
    for name, values in model.predict(model.read(x)).scores.items():
        np.testing.assert_allclose(got[name][:-1], values, rtol=1e-4, atol=1e-6)
    assert got["status"][-1] == "unfamiliar"


def test_whatever_a_task_answers_is_in_the_file(monkeypatch):
    x, y = blobs(100)
    model, plain = unwrap(feduq.fit("linear", (x, y), method="global", **QUICK)), Classification.answer

    def answer(*arguments):
        return {"third": double(1 / 3) * arguments[1][0].sum(1)} | plain(*arguments)

    monkeypatch.setattr(Classification, "answer", answer)
    got = answered(model, x)
    assert list(got) == ["prediction", "probabilities", "set", "status", "entropy", "distance", "ood_score", "third"]
    np.testing.assert_allclose(got["third"], 1 / 3, rtol=1e-14)


def test_codes_with_leading_zeros_and_times_of_day_are_encoded_as_in_python():
    rng = np.random.default_rng(0)
    clocks = [f"{minute // 60}:{minute % 60:02}" for minute in range(0, 1440, 12)]
    train = pd.DataFrame({"code": ["0117", "117", "0389", "25"] * 30, "at": clocks, "y": rng.random(120) < 0.5})
    model = unwrap(feduq.fit("linear", train, target="y", method="global", missing=["77400"], **QUICK))  # is no time
    codes = ["0117", "117", "117.0", "00117", "00389", "0389", "025"]
    inputs = {"code": np.array(codes, object), "at": np.full(7, 77400.0)}
    new = pd.DataFrame({"code": codes, "at": "9:30 PM"})
    assert_encoded_alike(encoded(model, None, inputs), model, new)
    assert_encoded_alike(encoded(model, new), model, new)
