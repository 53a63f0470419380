import csv
import io
import sys
from itertools import compress

import numpy as np
import pytest

import feduq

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
