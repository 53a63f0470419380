import io
import sys
import threading
from decimal import Decimal
from itertools import compress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feduq
from feduq.data.tables import row_chunks
from feduq.inference import answer_tables
from feduq.inference.batch_prediction import predict_batches

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
X = np.random.default_rng(0).normal(size=(300, 2))
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "id": ["007", "=1+1", "x"] * 100})


def saved(folder, y, **settings):
    predictor = feduq.fit("linear", (FRAME[["a", "b"]], y), workers=2, rounds=2, **settings)
    predictor.save(folder / "model")
    FRAME.to_csv(folder / "new.csv", index=False)
    return predictor


@pytest.mark.parametrize(
    ("labels", "kind"), [(["=a", "b|c"], pa.string()), ([3, 7], pa.int64()), ([False, True], pa.bool_())]
)
def test_the_answers_are_typed_and_come_in_row_groups(cli, tmp_path, monkeypatch, labels, kind):
    predictor = saved(tmp_path, np.resize(labels, 300), coverage=0.7)
    monkeypatch.setattr(row_chunks, "_CHUNK", 300)
    monkeypatch.setattr(answer_tables, "_ROW_GROUP", 1)
    assert cli("predict model new.csv --keep id --out p.parquet")[0] == 0
    table, expected = pq.read_table(tmp_path / "p.parquet"), predictor.predict(FRAME)
    assert pq.read_metadata(tmp_path / "p.parquet").num_row_groups == 3
    assert table.column_names == list(pd.read_csv(io.StringIO(cli("predict model new.csv --keep id")[1])))
    assert table["prediction"].type == table["set"].type.value_type == kind
    got = table.to_pydict()
    assert (got["row"], got["id"]) == (list(range(300)), FRAME["id"].tolist())
    assert (got["prediction"], got["status"]) == (expected.labels.tolist(), expected.status.tolist())
    assert got["set"] == [list(compress(labels, held)) for held in expected.sets]
    assert got["reason"] == expected.reasons.tolist()
    np.testing.assert_allclose(got[f"p_{labels[1]}"], expected.probabilities[:, 1], atol=1e-6)


def test_kept_columns_keep_the_types_of_a_parquet_file_and_what_a_model_lacks_is_null(cli, tmp_path):
    saved(tmp_path, X[:, 0], calibration_share=0)
    kept = {"day": pd.Timestamp("2020-01-02", tz="UTC"), "sum": Decimal("1.10"), "flag": True, "id": 2**62 + 1}
    FRAME.assign(**kept).to_parquet(tmp_path / "new.parquet")
    assert cli("predict model new.parquet --keep day,sum,flag,id --out p.parquet")[0] == 0
    table = pq.read_table(tmp_path / "p.parquet")
    assert table.select(list(kept)).equals(pq.read_table(tmp_path / "new.parquet", columns=list(kept)))
    assert (table["lower"].type, table["lower"].null_count, table["status"].null_count) == (pa.float64(), 300, 300)


def test_no_rows_give_a_file_with_the_same_columns(cli, tmp_path):
    saved(tmp_path, np.resize(["x", "y"], 300))
    (tmp_path / "none.csv").write_text("a,b,id\n")
    for name in ("new", "none"):
        assert cli(f"predict model {name}.csv --keep id --out {name}.parquet")[0] == 0
    assert pq.read_schema(tmp_path / "none.parquet") == pq.read_schema(tmp_path / "new.parquet")


def test_a_late_error_leaves_no_file_and_an_earlier_one_whole(cli, tmp_path, monkeypatch):
    saved(tmp_path, X[:, 0])
    monkeypatch.setattr(row_chunks, "_CHUNK", 300)
    (tmp_path / "bad.csv").write_text((tmp_path / "new.csv").read_text() + "high,1,x\n")
    before = set(tmp_path.iterdir())
    assert "row 302" in cli("predict model bad.csv --out p.parquet")[2]
    assert set(tmp_path.iterdir()) == before
    (tmp_path / "p.parquet").write_text("mine")
    assert "--overwrite" in cli("predict model new.csv --out p.parquet")[2]
    assert cli("predict model bad.csv --out p.parquet --overwrite")[0] == 2
    assert (tmp_path / "p.parquet").read_text() == "mine"


@pytest.mark.parametrize("line", ["new.csv --out p.parquet", "new.parquet"])
def test_a_pyarrow_without_parquet_is_named(cli, tmp_path, monkeypatch, line):
    saved(tmp_path, X[:, 0])
    FRAME.to_parquet(tmp_path / "new.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    status, _, said = cli(f"predict model {line}")
    assert status == 2
    assert "Parquet needs a pyarrow" in said


@pytest.mark.parametrize("method", ["global", "swag", "mc-dropout"])
def test_chunks_that_are_answered_side_by_side_give_the_file_and_the_messages_of_one_thread(
    cli, tmp_path, monkeypatch, method
):
    feduq.fit("mlp", (FRAME[["a", "b"]], X[:, 0]), method=method, workers=2, rounds=4, hidden="8").save(tmp_path / "m")
    FRAME.assign(a=FRAME["a"].mask(FRAME.index % 70 == 69), b=FRAME["b"] * 3).to_csv(tmp_path / "new.csv", index=False)
    monkeypatch.setattr(row_chunks, "_CHUNK", 60)
    monkeypatch.setattr(answer_tables, "thread_count", lambda: 1)
    alone, threads = cli("predict m new.csv --keep id"), set()
    assert "row 281" in alone[2]
    assert "b is" in alone[1]

    def noting(*arguments, **more):
        threads.add(threading.current_thread())
        return predict_batches(*arguments, **more)

    monkeypatch.setattr(answer_tables, "thread_count", lambda: 3)
    monkeypatch.setattr(answer_tables, "predict_batches", noting)
    assert cli("predict m new.csv --keep id") == alone
    assert threads - {threading.main_thread()}


@pytest.mark.parametrize("keep", ["id", "nothing"])
def test_an_error_comes_in_its_turn_though_chunks_are_read_ahead(cli, tmp_path, monkeypatch, keep):
    saved(tmp_path, X[:, 0])
    (tmp_path / "bad.csv").write_text((tmp_path / "new.csv").read_text() + "high,1,x\n")
    monkeypatch.setattr(row_chunks, "_CHUNK", 300)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(answer_tables, "thread_count", lambda threads=threads: threads)
        found.append(cli(f"predict model bad.csv --keep {keep}"))
    assert found[0] == found[1]
    assert (found[1][0], len(found[1][1].splitlines())) == (2, 301 * (keep == "id"))
