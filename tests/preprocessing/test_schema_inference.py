import logging
import warnings

import numpy as np
import pandas as pd
import pytest
from samples import coordinator, patients
from sklearn.preprocessing import OneHotEncoder

import feduq
from feduq.config.settings import Settings
from feduq.data import sources
from feduq.worker.local_workers import LocalWorkers

A, B, C = (patients(rows, seed) for seed, rows in enumerate((60, 90, 70)))


def schema(*frames, **settings):
    return coordinator(
        "linear", dict(zip("abc", frames, strict=False)), **{"target": "outcome", **settings}
    ).setup.schema


def encoded(agreed, frame):
    return agreed.encoder.feed(agreed.store(sources.read(frame, "", Settings(), False).x)).numpy()


def test_the_encoding_equals_that_of_the_pooled_table():
    pooled = pd.concat([A, B])
    numbers = pooled[["age", "income", "seen", "weight"]].assign(seen=pooled["seen"].astype("int64")).astype(float)
    scaled = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)
    scaled.insert(2, "absent", pooled["income"].isna().astype(float))
    agreed = schema(A, B, numbers="standard")
    one_hot = (
        OneHotEncoder(categories=[list(agreed.features[3].categories)]).fit_transform(pooled[["smoker"]]).toarray()
    )
    np.testing.assert_allclose(encoded(agreed, pooled), np.hstack([scaled, one_hot]), atol=1e-5)


def test_rare_categories_are_merged_by_their_rows_over_all_workers():
    def wards(frame, rare):
        return frame.assign(ward=["split"] * 3 + [rare] * 2 + ["main"] * (len(frame) - 5))

    agreed = schema(wards(A, "one"), wards(B, "two"))
    rows = encoded(agreed, A[:4].assign(ward=["one", "two", "split", "main"]))[:, -3:]
    assert rows.sum(1).tolist() == [1] * 4
    assert len({tuple(row) for row in rows}) == 3
    assert (rows[0] == rows[1]).all()
    assert "split" not in str(agreed)


def test_identifiers_and_free_text_never_leave_a_worker(monkeypatch, tmp_path, caplog):
    def marked(frame):
        rows = range(len(frame))
        private = {
            "code": [f"MARKER{row}" for row in rows],
            "PatientID": [f"MARKER{row // 10}" for row in rows],
            "history": "MARKER was seen at home by the night nurse",
            "Notes": "MARKER",
            "contact": [f"MARKER{row // 10}@example.org" for row in rows],
            "remainder": [f"MARKER was seen on day {row} at home" if row % 9 == 0 else "none" for row in rows],
            "patient": np.arange(len(frame)) // 6 * 37,
            "serial": np.arange(len(frame)) + 7_654_321,
        }
        return frame.assign(**private)

    asked, sent, measure = [], [], LocalWorkers.replies
    monkeypatch.setattr(
        LocalWorkers,
        "replies",
        lambda *call: asked.append(call[1]) or sent.append(list(measure(*call))) or iter(sent[-1]),
    )
    with caplog.at_level(logging.INFO, "feduq"):
        feduq.fit("linear", [marked(A), marked(B)], target="outcome", rounds=1).save(tmp_path / "model")
    assert "daily" in str(sent)
    assert "marker" not in (str(sent) + (tmp_path / "model" / "model.json").read_text()).lower()
    assert {name for query in asked for name in query.reads_columns} == {"age", "income", "seen", "smoker", "weight"}
    for dropped in ("patient (an identifier)", "code (an identifier)", "history (free text)", "serial (a row number)"):
        assert dropped in caplog.text


def test_ignored_constant_and_empty_columns_are_dropped_and_codes_can_be_categories():
    frames = [f.assign(same=1, nothing=None, grade=np.arange(len(f)) % 3) for f in (A, B)]
    kinds = {f.name: f.kind for f in schema(*frames, ignore="AGE", categorical="grade").features}
    assert kinds == {"grade": "category", "income": "number", "seen": "date", "smoker": "category", "weight": "number"}


@pytest.mark.parametrize("setting", [{"ignore": "wieght"}, {"categorical": "wieght"}, {"missing": "wieght:0"}])
def test_a_misspelt_column_is_refused_with_the_nearest(setting):
    with pytest.raises(feduq.FeduqError, match='Did you mean "weight"'):
        schema(A, **setting)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (C.assign(weight=C["weight"] * 2.2), 'At c, "weight" averages .* another unit'),
        (C.assign(outcome=C["outcome"].replace("ill", "sick")), 'labels of c differ.*alone has "sick".*lacks "ill"'),
        (C.assign(outcome=C["outcome"].str.title()), "differ only in case"),
        (C.assign(smoker=C["smoker"].str[0]), 'At c, "smoker" has'),
        (C.assign(person_id=np.arange(70) // 5), '"person_id" repeats.*--group'),
        (C.rename(columns={"age": "years"}), "absent or has another name"),
        (C.assign(outcome=C["outcome"].mask(C.index < 4)), '4 rows have no "outcome"'),
    ],
)
def test_a_site_that_differs_gets_a_warning(odd, message):
    with warnings.catch_warnings(record=True, action="always") as caught:
        schema(A, B, odd)
    assert pd.Series([str(warning.message) for warning in caught]).str.contains(message).any()


def test_a_site_that_codes_one_and_two_gets_a_warning():
    with pytest.warns(feduq.FeduqWarning, match='At b, "sex" is coded 1 and 2'):
        schema(A.assign(sex=A.index % 2), B.assign(sex=1 + B.index % 2))


def test_like_sites_get_no_warning():
    with warnings.catch_warnings(action="error"):
        assert schema(A, B, C).classes == ("gesünder", "ill")


def test_a_worker_column_makes_the_workers_and_is_no_feature():
    federation = coordinator(
        "linear", pd.concat([A.assign(site="x"), B.assign(site="y")]), target="outcome", worker_column="Site"
    )
    assert federation.row_counts == {"x": 60, "y": 90}
    assert federation.setup.schema == schema(A, B)


def test_a_group_is_never_on_both_sides_of_the_test_split():
    frame = B.assign(person=np.arange(90) // 6)
    evaluation_sets = feduq.compare(
        "linear", frame, target="outcome", group="person", workers=3, methods="global", rounds=1
    )._results.sets
    tested = np.concatenate([part.rows for part in evaluation_sets.tests["test"].x.parts()])
    assert np.bincount(tested // 6).tolist().count(6) == len(tested) / 6 == 3


def test_positive_makes_the_target_binary_in_training_and_evaluation():
    frame = A.assign(outcome=np.where(A["outcome"] == "ill", 1.0 + np.arange(60) % 3, 0.0))
    predictor = feduq.fit("linear", [frame], target="outcome", positive="1,2,3", rounds=1)
    assert predictor.classes == [0, 1]
    assert feduq.evaluate(predictor, frame)["classes"]["1"]["rows"] == (A["outcome"] == "ill").sum()


def test_a_workers_gain_is_against_its_own_model_on_its_own_rows():
    data, tests = {"a": A, "b": B}, {"a": C[:30], "b": C[30:]}
    (run,) = feduq.compare("mlp", data, tests, target="outcome", methods="global", rounds=3).runs
    own = feduq.fit("mlp", data, target="outcome", method="local-ensemble", rounds=3)
    alone = (np.array(own.classes)[own.sample(tests["b"])[1].argmax(1)] == tests["b"]["outcome"]).mean()
    assert run["workers"]["b"]["alone"] == pytest.approx(alone)
    assert run["workers"]["b"]["gain"] == pytest.approx(run["tests"]["b"]["accuracy"] - alone)
