import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import patients

import feduq
from feduq.config.settings import parse_settings
from feduq.data import limits, sources
from feduq.data.tables import row_chunks

FRAME = patients(60)


def text(frame=FRAME, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def workbook(**options):
    FRAME.to_excel(file := io.BytesIO(), index=False, **options)
    return file.getvalue()


def grouped(mark):
    spelt = FRAME["income"].map(lambda v: f"{v:,.2f}".translate(mark), na_action="ignore")
    return FRAME.assign(income=spelt)


SAVED = {
    "clean.csv": text().encode(),
    "semicolons.csv": text(sep=";", decimal=",").encode(),
    "quoted commas.csv": text(decimal=",").encode(),
    "thousands.csv": text(grouped({})).encode(),
    "german thousands.csv": text(grouped({44: ".", 46: ","}), sep=";", decimal=",").encode(),
    "bom.csv": text().encode("utf-8-sig"),
    "utf16.txt": text(sep="\t").replace("\n", "\r\n").encode("utf-16"),
    "windows.csv": text().replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": text().replace("\n", "\r").encode(),
    "title.csv": ('"Study of outcome; 2021, final" draft\n\nTarget:,outcome,,,,\n' + text()).encode(),
    "hint.csv": ("sep=;\n" + text(sep=";")).encode(),
    "empty rows.csv": (text().replace("\n", "\n\n,,,,,\n", 9) + "\n \n").encode(),
    "trailing.csv": text().replace("\n", ",,\n").encode(),
    "trailing in the data.csv": text().replace("\n", ",\n").replace(",\n", "\n", 1).encode(),
    "question marks.csv": text(na_rep="?").encode(),
    "na.csv": text(na_rep=" NA ").encode(),
    "dashes.csv": text(na_rep="-").encode(),
    "padded.csv": text().replace(",", " , ").encode(),
    "shuffled.csv": text(FRAME[FRAME.columns[::-1]].rename(columns=lambda name: f" {name.upper()} ")).encode(),
    "shouting.csv": text(FRAME.assign(smoker=FRAME["smoker"].str.upper())).encode(),
    "with an index.csv": FRAME.to_csv().encode(),
    "from r.txt": FRAME.set_axis(range(1, 61)).to_csv(sep=" ", index_label=False, na_rep="NA").encode(),
    "joined.csv": (text(FRAME[:30]) + text(FRAME[30:])).encode(),
    "footer.csv": (text() + "Total,1,2,,,\nExported by the ward system\n").encode(),
    **{
        f"dates {number}.csv": text(date_format=form).encode()
        for number, form in enumerate(("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%d-%b-%y", "%B %d, %Y", "%Y/%m/%d %H:%M"))
    },
    "zipped.tsv.gz": gzip.compress(text(sep="\t").encode()),
    "book.xlsx": workbook(),
    "offset.xlsx": workbook(startrow=3, startcol=2),
    "columns.parquet": FRAME.to_parquet(),
}


def fit(data, **settings):
    return feduq.fit("linear", [data], **{"target": "outcome", "rounds": 1, "engine": "loop", **settings})


@pytest.fixture(scope="module")
def clean():
    predictor = fit(FRAME)
    return predictor, predictor.sample(FRAME)


@pytest.mark.filterwarnings("ignore:.*a note or a total")
@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, clean, name):
    (tmp_path / name).write_bytes(SAVED[name])
    np.testing.assert_allclose(clean[0].sample(tmp_path / name), clean[1], atol=1e-6)
    trained = feduq.fit("linear", {"worker-0": tmp_path / name}, target="outcome", rounds=1, engine="loop")
    assert trained.classes == ["gesünder", "ill"]
    np.testing.assert_allclose(trained.sample(FRAME), clean[1], atol=1e-6)


def column(tmp_path, cells, quantity="number", separator=";", beside=None, **settings):
    lines = [f'"{cell}"{separator}"{other}"' for cell, other in zip(cells, beside or "x" * len(cells), strict=True)]
    (tmp_path / "t.csv").write_text("\n".join([f"a{separator}b", *lines]), encoding="utf-8")
    table = sources.read(tmp_path / "t.csv", "", parse_settings(settings), False, ["a"]).x
    return table.cells.column("a").values(quantity, table.rows, "").tolist()


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234", "2,5"], {}, [1.234, 2.5]),
        (["1,234", "2.5"], {}, [1234, 2.5]),
        (["1.234", "12.345.678"], {}, [1234, 12345678]),
        (["1.234", "7"], {"beside": ["0,5", "1"]}, [1234, 7]),
        (["1.234", "7"], {"separator": ","}, [1.234, 7]),
        (["1,234", "7"], {"decimal": "point"}, [1234, 7]),
        (["0,123", "−1 234,5", "1'000", "3.38e-005", ".7"], {}, [0.123, -1234.5, 1000, 3.38e-5, 0.7]),
        (["$5", "(3)", "4,50 €"], {}, [5, -3, 4.5]),
        (["12%", "0", "0,5 %"], {}, [0.12, 0, 0.005]),
        (["1,234", "7"], {"beside": ["0.5", "1"], "decimal": "comma"}, [1.234, 7]),
        (["0", "0.0", "1", "Unknown"], {"missing": ["A:0", "unknown"]}, [np.nan, np.nan, 1, np.nan]),
    ],
)
def test_numbers(tmp_path, cells, options, expected):
    np.testing.assert_allclose(column(tmp_path, cells, **options), expected)


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=8), st.booleans(), st.booleans())
def test_any_amount_survives_any_convention(tmp_path, cents, comma, thousands):
    spelt = [f"{c / 100:{',' * thousands}.2f}".translate({44: ".", 46: ","} if comma else {}) for c in cents]
    assert column(tmp_path, spelt) == [c / 100 for c in cents]


@pytest.mark.parametrize(
    ("cells", "options", "days"),
    [
        (["02/01/1970", "13/01/1970"], {}, [1, 12]),
        (["02/01/1970", "01/13/1970"], {}, [31, 12]),
        (["02/01/70"], {"date_order": "mdy"}, [31]),
        (
            ["02.01.1970", "1970-01-02T12:00+06:00", "2 Jan 1970", "1/1/1970 6:00 PM"],
            {"date_order": "dmy"},
            [1, 1.25, 1, 0.75],
        ),
    ],
)
def test_dates(tmp_path, cells, options, days):
    assert column(tmp_path, cells, "date", **options) == days


@pytest.mark.parametrize(
    ("cells", "quantity", "flag"),
    [
        (["7", "1,234"], "number", "--decimal"),
        (["7", "1.234"], "number", "--decimal"),
        (["1/1/20", "1/2/20"], "date", "--date-order"),
    ],
)
def test_an_ambiguous_value_is_named_with_the_way_out(tmp_path, cells, quantity, flag):
    with pytest.raises(feduq.FeduqError, match=f'row 3, column "a": "{cells[1]}" can be read in two ways.*{flag}'):
        column(tmp_path, cells, quantity)


@pytest.mark.parametrize("name", ["weight", "seen"])
def test_a_stray_word_is_named_by_file_row_column_and_value(tmp_path, name):
    frame = FRAME.astype({name: str})
    frame.loc[12, name] = "high"
    (path := tmp_path / "site2.csv").write_text("A title\n" + text(frame), encoding="utf-8")
    with pytest.raises(feduq.FeduqError, match=f'site2.csv, row 15, column "{name}": "high" is not a'):
        fit(path)
    (feature,) = (f for f in fit(path, missing=f"{name}:high")._model.schema.features if f.name == name)
    assert feature.missing
    assert feature.kind != "category"


def test_a_stray_word_in_a_numeric_target_is_named_too():
    with pytest.raises(feduq.FeduqError, match='row 3, column "outcome": "x"'):
        fit(FRAME.assign(outcome=[0, 1, 1, "x"] + [0] * 56))


def test_a_file_without_a_header_takes_columns_and_so_does_its_model(tmp_path, clean):
    (path := tmp_path / "raw.data").write_text(text(header=False), encoding="utf-8")
    predictor = feduq.fit("linear", {"worker-0": path}, target="outcome", columns=list(FRAME), rounds=1, engine="loop")
    (tmp_path / "new.data").write_text(text(FRAME.drop(columns="outcome"), header=False), encoding="utf-8")
    (tmp_path / "headed.csv").write_text(text(), encoding="utf-8")
    for name in ("raw.data", "new.data", "headed.csv"):
        np.testing.assert_allclose(predictor.sample(tmp_path / name), clean[1], atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"1,2,3\n4,5,6\n", "no header.*--columns"),
        (b"age,outcom\n1,a\n", 'no column "outcome". Did you mean "outcom"'),
        (b"a,A ,outcome\n1,2,x\n", "two columns named"),
        (b"a,b,outcome\n1,2,x\n1,5,2,y\n", "row 3 has 4 cells"),
        (b"a,b,outcome\n1,2,x\n1,5", "row 3 has 2 cells"),
        (b'a,b,outcome\n1,2,x\n1,"5,y\n1,2,x\n', "row 3: a quote"),
        (b'a\tb\toutcome\n1\t"big\tx\n2\tc\ty\n3\t5"\tx\n', "row 2: a quote"),
        (b"a,outcome\n97%,x\n96%,y\n97,y\n", 'row 4, column "a": "97" is not a number'),
        (b"a,outcome\n850,x\n1.200,y\n", "can be read in two ways"),
        (bytes(range(256)), "is not text"),
    ],
)
def test_a_broken_file_gets_a_message_with_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(feduq.FeduqError, match=message):
        fit(tmp_path / "t.csv")


@pytest.mark.parametrize("name", ["zipped.tsv.gz", "book.xlsx", "columns.parquet"])
def test_a_truncated_file_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name][:-200])
    with pytest.raises(feduq.FeduqError, match=r"damaged|Cannot read"):
        fit(tmp_path / name)


@pytest.mark.parametrize("limit", ["rows", "columns", "categories", "classes"])
def test_input_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setitem(limits.LIMITS, limit, 1)
    (tmp_path / "t.csv").write_bytes(SAVED["clean.csv"])
    with pytest.raises(feduq.FeduqError, match=f"more than 1 {limit}"):
        fit(tmp_path / "t.csv")


def test_predict_streams_and_a_later_stretch_settles_an_earlier_doubt(cli, tmp_path, monkeypatch, clean):
    frame = FRAME.iloc[np.argsort(FRAME["seen"].dt.day.to_numpy())].assign(Note=["=1+1", "007"] * 30)
    (tmp_path / "new.csv").write_text(text(frame, date_format="%m/%d/%Y"), encoding="utf-8")
    clean[0].save(tmp_path / "model")
    monkeypatch.setattr(row_chunks, "_CHUNK", 30)
    status, out, _ = cli("predict model new.csv --keep note")
    table = pd.read_csv(io.StringIO(out), dtype={"Note": str})
    assert status == 0
    assert table["row"].tolist() == list(range(60))
    assert table["Note"].tolist() == ["'=1+1", "007"] * 30
    np.testing.assert_allclose(table["p_ill"], clean[0].predict(frame).probabilities[:, 1], atol=1e-6)


def test_labels_and_names_that_look_like_formulas_or_tags_stay_text(cli, tmp_path):
    frame = FRAME.assign(outcome=FRAME["outcome"].map({"ill": "=1+1", "gesünder": "<script>"}))
    frame.rename(columns={"age": "=cmd", "weight": "<script>x"}).to_csv(tmp_path / "t.csv", index=False)
    assert cli("compare --train t.csv --target outcome --methods global --workers 2 --rounds 30 --out r")[0] == 0
    assert "<script" not in (tmp_path / "r" / "report.html").read_text(encoding="utf-8")
    assert cli("fit --config r/config.toml --out model")[0] == 0
    table = pd.read_csv(io.StringIO(cli("predict model t.csv --keep =cmd")[1]))
    assert set(table["prediction"]) == {"'=1+1", "<script>"}
    assert "'=cmd" in table


def test_data_that_looks_like_a_header_or_a_total_is_data(tmp_path):
    frame = pd.DataFrame({"grade": ["poor", "average"] * 30, "size": FRAME["weight"], "spam": ["ham", "spam"] * 30})
    frame.to_csv(tmp_path / "indexed.csv")
    frame.to_csv(tmp_path / "plain.csv", index=False)
    for name in ("indexed.csv", "plain.csv"):
        predictor = fit(tmp_path / name, target="spam")
        assert [feature.name for feature in predictor._model.schema.features] == ["grade", "size"]
        assert len(predictor.predict(tmp_path / name)) == sum(predictor._model.record.workers.values()) == 60


def test_the_task_does_not_depend_on_how_small_the_workers_are_and_a_declaration_holds():
    frame = FRAME.assign(outcome=np.arange(60) % 30)
    assert feduq.fit("linear", frame, target="outcome", rounds=1).config["task"] == "regression"
    assert len(fit(frame, categorical="outcome").classes) == 30
    assert fit(FRAME.assign(outcome=FRAME["age"] > 50)).predict(FRAME).labels.dtype == bool


def test_a_lone_column_is_not_split_where_its_cells_hold_its_name(tmp_path):
    (tmp_path / "towns.csv").write_text("town\nTown 0\nTown 1\nTown 2\n")
    rows = sources.read(tmp_path / "towns.csv", "towns", parse_settings({}), False, ["town"])
    assert rows.x.cells.column("town").raw.to_pylist() == ["Town 0", "Town 1", "Town 2"]
