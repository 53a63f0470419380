import csv
import io
import subprocess
import sys
from itertools import compress

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import feduq
from feduq.inference.csv_output import write_csv

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


def saved_with(labels, folder):
    """A model that learns nothing, so that its sets hold several labels."""
    x = np.random.default_rng(0).normal(size=(300, 2))
    predictor = feduq.fit("linear", (x, np.resize(labels, 300)), workers=2, rounds=1, coverage=0.7)
    predictor.save(folder / "model")
    np.savez(folder / "new.npz", x=x)
    return [list(compress(predictor.classes, held)) for held in predictor.predict(x).sets]


def printed_sets(cli):
    return [row["set"] for row in csv.DictReader(io.StringIO(cli("predict model new.npz")[1]))]


def test_a_set_with_a_bar_in_a_label_reads_back_as_csv(cli, tmp_path):
    sets = saved_with(["a", "b", "a|b", '"a', 'b"', '|"'], tmp_path)
    assert list(csv.reader(printed_sets(cli), delimiter="|")) == sets
    assert any("a|b" in own and len(own) > 1 for own in sets)


def test_labels_without_a_bar_are_joined_as_they_are(cli, tmp_path):
    sets = saved_with(['"a"', "b\\", "c,d"], tmp_path)
    assert printed_sets(cli) == ["|".join(own) for own in sets]


class FullDisk(io.RawIOBase):
    def writable(self):
        return True

    def write(self, data):
        if self.full:
            raise OSError(28, "No space left on device")
        return len(data)


@pytest.mark.parametrize("buffer", [100, 10**6], ids=["while printing", "at the last flush"])
def test_a_full_disk_under_standard_output_is_one_message(cli, tmp_path, monkeypatch, buffer):
    saved_with(["a", "b"], tmp_path)
    disk = FullDisk()
    disk.full = True
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(io.BufferedWriter(disk, buffer)))
        status, _, said = cli("predict model new.npz")
        disk.full = False
    assert status == 2
    assert "Error: Cannot write to standard output: No space left on device." in said


def written(**columns):
    write_csv([pa.table(columns)], (), file := io.StringIO(newline=""))
    return file.getvalue()


def test_floats_are_spelt_as_python_spells_them():
    powers = np.array([float(f"1e{power}") for power in range(-323, 309)])
    sizes = np.concatenate([powers, np.nextafter(powers, 0), powers * 1.234567890123, [0, np.inf, np.nan]])
    values = [*sizes.tolist(), *(-sizes).tolist()]
    assert written(x=values) == "x\n" + "".join(f"{value!r}\n" for value in values)


def test_text_and_gaps_read_back_with_formulas_as_text():
    texts = ["a,b", 'say "x"', "a\rb", "a\nb", " é ", "-1,5", None, "=1+1", " @x", "-a,b"]
    rows = list(csv.reader(io.StringIO(written(text=texts, x=[None, 1.0] * 5, n=[1, None] * 5), newline="")))
    assert [row[0] for row in rows[1:]] == [*texts[:6], "", "'=1+1", "' @x", "'-a,b"]
    assert [row[1:] for row in rows[1:3]] == [["", "1"], ["1.0", ""]]


@pytest.mark.parametrize("labels", [[False, True], [3, 7], [0.5, 1.5], [1, 2**70]])
def test_labels_are_spelt_as_python_spells_them(cli, tmp_path, labels):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=100), "y": list(map(str, labels)) * 50})
    predictor = feduq.fit("linear", (frame[["x"]], labels * 50), task="classification", workers=2, rounds=1)
    predictor.save(tmp_path / "model")
    frame.to_csv(tmp_path / "new.csv", index=False)
    rows, expected = list(csv.DictReader(io.StringIO(cli("predict model new.csv")[1]))), predictor.predict(frame)
    assert [row["prediction"] for row in rows] == list(map(str, expected.labels.tolist()))
    assert [row["set"] for row in rows] == ["|".join(map(str, compress(labels, held))) for held in expected.sets]


@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_answers_have_seven_digits_and_more_only_where_the_std_needs_them(cli, tmp_path, offset):
    x = np.random.default_rng(0).normal(size=(300, 2))
    predictor = feduq.fit("linear", (x, offset + x @ [1e-3, 2e-3]), workers=2, rounds=1)
    predictor.save(tmp_path / "model")
    np.savez(tmp_path / "new.npz", x=x)
    printed, exact = pd.read_csv(io.StringIO(cli("predict model new.npz")[1]), dtype=str), predictor.predict(x)
    for name, values in {"prediction": exact.mean, "lower": exact.lower, "upper": exact.upper}.items():
        assert (np.abs(printed[name].astype(float) - values) <= 1e-3 * exact.std).all()
    assert printed["std"].astype(float).tolist() == [float(f"{value:.7g}") for value in exact.std]
    assert printed["distance"].str.replace(".", "").str.lstrip("0").str.len().max() == 7


def test_predict_imports_no_library_that_only_training_needs(tmp_path):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=200), "y": [0, 1] * 100})
    feduq.fit("mlp", frame, target="y", workers=2, rounds=1).save(tmp_path / "model")
    frame[:1].to_csv(tmp_path / "new.csv", index=False)
    code = "import sys; from feduq.cli.main import run; run(['predict', 'model', 'new.csv']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert {"torch", "sklearn", "scipy.stats", "scipy.special", "matplotlib"} & set(done.stdout.split()) == {"torch"}


def test_a_word_for_missing_adds_to_those_of_training(cli, tmp_path):
    frame = pd.DataFrame({"x": np.random.default_rng(0).integers(0, 9, 200) * 50, "y": [0, 1] * 100})
    feduq.fit("linear", frame, target="y", missing="x:0", workers=2, rounds=1).save(tmp_path / "model")
    (tmp_path / "new.csv").write_text("x,id\n0,a\nunknown,b\n,c\n50,d\n")
    distances = pd.read_csv(io.StringIO(cli("predict model new.csv --missing unknown")[1]))["distance"]
    assert distances[0] == distances[1] == distances[2] != distances[3]
