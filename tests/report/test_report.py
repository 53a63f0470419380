import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from samples import images

import feduq
from feduq.report.repeat_statistics import Spread, spreads, winner
from feduq.report.text_summary import verdict
from feduq.tasks.classification import Classification


def runs(**accuracies):
    return [
        {"method": name, "accuracy": value, "ood": {}, "errors": {}}
        for name, values in accuracies.items()
        for value in values
    ]


def test_spread_is_the_sample_standard_deviation():
    assert spreads(runs(a=[1, 2, 3], b=[5]), ("accuracy",)) == {"a": Spread(2, 1), "b": Spread(5, None)}


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ({"a": [0.90, 0.91], "b": [0.80, 0.81], "pooled": [0.99, 0.99]}, "a"),
        ({"a": [0.90, 0.94], "b": [0.89, 0.92]}, None),
        ({"a": [0.90, 0.90], "b": [0.90, 0.90]}, None),
        ({"a": [0.99], "b": [0.5]}, None),
    ],
)
def test_a_winner_must_lead_by_more_than_the_spread(accuracies, expected):
    assert winner(spreads(runs(**accuracies), ("accuracy",))) == expected
    assert bool(re.search(r"\b[ab] leads", " ".join(verdict(Classification(), runs(**accuracies))))) == bool(expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    x, y = images(80)
    labels = np.array(["<script>alert(1)</script>", "=1+1 $\\bad$ 猫"])[y]
    data = {"<b>site": (x[:40], labels[:40]), "other": (x[40:], labels[40:])}
    others = {"=mine": lambda x: np.full((1, len(x), 2), 0.5)}
    comparison = feduq.compare("mlp", data, ood={"<i>": 255 - x}, rounds=2, repeats=2, others=others, show_images=True)
    comparison.save(path := tmp_path_factory.mktemp("report") / "out")
    return path


def test_the_report_is_self_contained_and_has_every_figure(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert all(source.startswith(("data:", "#")) for source in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert page.index("commonest class") < page.index("<img") < page.index("<details>") < page.index("Wrong answers")
    for title in ("Predicted against observed", "Confusion", "Error against the share"):
        assert f"<h2>{title}" in page
    for title in ("ROC", "histograms", "Reliability", "answers kept", "bytes", "Learning", "classes", "least certain"):
        assert re.search(f"<h3>[^<]*{title}", page)


def test_the_report_repeats_the_warnings(folder):
    assert "<li>Too few rows" in (folder / "report.html").read_text(encoding="utf-8")


def test_users_text_stays_text(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert not re.search("<(script|b|i)>", page)
    figures = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall(r'svg\+xml;base64,([^"]*)', page)]
    assert any("=1+1 $\\bad$ 猫" in "".join(figure.itertext()) for figure in figures)
    assert "'=mine" in pd.read_csv(folder / "results.csv")["method"].tolist()


def test_results_are_strict_json_and_the_csv_agrees(folder):
    results = json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)
    assert results["format"] == 1
    assert pd.read_csv(folder / "results.csv")["nll"].tolist() == pytest.approx([run["nll"] for run in results["runs"]])
