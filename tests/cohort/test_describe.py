"""The cohort table has the figures of pandas and scikit-survival, and gives no small cell away."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from formats.describe_sample import described, hospitals
from scipy.linalg import null_space
from sksurv.nonparametric import kaplan_meier_estimator

import feduq
from feduq.cli.main import run
from feduq.cohort.small_cells import withheld
from feduq.jobs.describe import describe_all

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SHARES = {"q1": 0.25, "median": 0.5, "q3": 0.75}


def with_all(frames):
    return frames | {"all": pd.concat(frames.values())}


def parts(line):
    return line["sites"] | {"all": line["all"]}


def test_quartiles_are_those_of_pandas_to_four_digits():
    rng = np.random.default_rng(0)
    frames = {
        name: pd.DataFrame(
            {
                "whole": rng.integers(20, 400, rows),
                "tenths": rng.normal(0, 3, rows).round(1),
                "tiny": rng.lognormal(-9, 2, rows),
                "mostly 0": rng.normal(size=rows) * (rng.random(rows) < 0.4),
                "wild": np.append(rng.normal(50, 5, rows - 1), 1e12),
                "gaps": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(-70, 9, rows)),
                "large": rng.normal(1.7e9, 1e5, rows),
            }
        )
        for name, rows in {"a": 40, "b": 131, "c": 2002}.items()
    }
    columns = describe_all(frames, {})["columns"]
    assert [own["name"] for own in columns] == list(frames["a"])
    for entry in columns:
        for site, frame in with_all(frames).items():
            for name, share in SHARES.items():
                value = frame[entry["name"]].quantile(share)
                assert parts(entry)[site][name] == (round(value) if value > 1e4 else float(f"{value:.4g}"))


@pytest.mark.parametrize(("rows", "shown"), [(8, []), (9, ["median"]), (16, ["median"]), (17, [*SHARES])])
def test_a_quartile_needs_min_rows_on_either_side(rows, shown):
    (entry,) = describe_all(pd.DataFrame({"x": np.arange(rows) * 1.5}), {})["columns"]
    assert [name for name in SHARES if entry["all"][name] is not None] == shown


def test_dates_and_a_numeric_target_have_quartiles():
    frame = pd.DataFrame({"seen": pd.date_range("2020-01-01", periods=41, freq="3D"), "cost": np.arange(41) * 2.5})
    table = feduq.describe(frame, target="cost").to_frame()["All"]
    assert table["cost", "median [Q1, Q3]"] == "50 [25, 75]"
    assert table["seen", "median [Q1, Q3]"] == "2020-03-01 [2020-01-31, 2020-03-31]"


@pytest.mark.parametrize("decimals", [0, 9])
def test_curves_are_those_of_scikit_survival_and_end_with_min_rows_at_risk(decimals):
    rng, frames = np.random.default_rng(1), {}
    for name, rows in {"a": 60, "b": 400}.items():
        event, end = rng.exponential(300, rows).round(decimals), rng.uniform(0, 700, rows).round(decimals)
        frames[name] = pd.DataFrame({"days": np.minimum(event, end), "died": event <= end})
    survival = describe_all(frames, {"target": "days", "event": "died"})["survival"]
    for site, (days, died) in ((site, (own.days, own.died)) for site, own in with_all(frames).items()):
        own, (times, chances) = parts(survival)[site], kaplan_meier_estimator(died, days)
        expected = np.append(1, chances)[np.searchsorted(times, own["times"], "right")]
        np.testing.assert_allclose(own["survival"], expected, atol=1e-3)
        assert 5 <= (days > own["times"][-1]).sum() <= 8
        assert np.diff([0, *((days[died] <= time).sum() for time in own["times"][:-1])]).min() >= 5
        assert own["median_survival"] == float(f"{times[chances <= 0.5][0]:.4g}")
        times, chances = kaplan_meier_estimator(~died, days)
        assert own["median_follow_up"] == float(f"{times[chances <= 0.5][0]:.4g}")
        assert own["at_risk"][:3] == [(days >= time).sum() for time in survival["at_risk_times"][:3]]
        assert not {1, 2, 3, 4} & set(own["at_risk"])


def ward(rows, deaths):
    """All who live are followed for 30 days, so that a curve and the numbers at risk count the deaths."""
    days = np.append(deaths, np.full(rows - len(deaths), 30.0))
    return pd.DataFrame({"days": days, "died": days < 30})


def test_no_curve_gives_away_a_withheld_number_of_events():
    frames = {"a": ward(90, [3, 12]), "b": ward(70, np.linspace(1, 29, 30)), "c": ward(200, np.linspace(1, 29, 60))}
    figures = describe_all(frames, {"target": "days", "event": "died"})
    assert [own["rows"] for own in parts(figures["outcome"][0]["levels"]["event"]).values()] == [None, None, 60, 92]
    curves = parts(figures["survival"])
    assert [bool(own["survival"]) for own in curves.values()] == [False, False, True, True]
    assert [own["at_risk"][-1] for own in curves.values()] == [None, None, 149, 282]  # on day 25


@pytest.mark.parametrize("others", [0, 2])
def test_the_numbers_at_risk_never_fall_by_a_few(others):
    frames = {"a": ward(90, [2, 3, *[12] * 6, 22, *[27] * 9])}
    frames |= {name: ward(200, np.linspace(1, 29, 60)) for name in "bc"[:others]}
    survival = describe_all(frames, {"target": "days", "event": "died"})["survival"]
    table = np.array([own["at_risk"] for own in parts(survival).values()], float)
    np.testing.assert_array_equal(table[0], [90, np.nan, np.nan, 82, 82, np.nan])  # every five days
    assert not others or 1 not in np.isnan(table).sum(0)  # the total gives none away


def test_no_small_cell_follows_from_the_shown_ones_and_the_totals():
    rng = np.random.default_rng(2)
    for _ in range(150):
        levels, sites = rng.integers(2, 6), rng.integers(1, 6)
        counts = rng.choice([0, 1, 2, 4, 7, 30, 200], (levels, sites))
        counts[rng.integers(levels, size=sites), np.arange(sites)] += 5
        table, hidden = np.column_stack([counts, counts.sum(1)]), withheld(counts, 5)
        small = (table > 0) & (table < 5)
        assert hidden[small].all()
        assert hidden.any() == small.any()
        across, down = np.kron(np.eye(levels), [1] * sites + [-1]), np.tile(np.eye(sites + 1), levels)
        if small.any():  # each can change while all sums stay
            free = np.abs(null_space(np.vstack([across, down])[:, hidden.ravel()])).sum(1) > 1e-9
            assert free[small[hidden]].all()


def test_two_withheld_cells_are_not_both_known_to_be_one():
    assert withheld(np.array([[1], [1], [20], [90]]), 5)[:, -1].tolist() == [True, True, True, False]


def test_small_sites_are_joined_and_rare_words_are_not_named():
    frames = hospitals() | {"tiny": hospitals()["north"][:2].assign(ward="quarantine")}
    figures = describe_all(frames, {})
    assert figures["rows"]["sites"] == {"north": {"rows": 120}, "Other sites (2)": {"rows": 82}}
    assert "quarantine" not in json.dumps(figures)
    assert figures["left_out"] == {"patient id": "an identifier"}


def test_a_mark_needs_a_difference_that_is_both_large_and_beyond_chance():
    rng = np.random.default_rng(3)

    def site(rows, shift=0.0, slight=0.0, share=0.3):
        normal = rng.normal([shift, slight, 0], 1, (rows, 3))
        return pd.DataFrame(normal, columns=["moved", "slight", "same"]).assign(flag=rng.random(rows) < share)

    table = feduq.describe({"a": site(9000), "b": site(4000, 0, 0.12), "c": site(200, 1, 0, 0.7), "d": site(20)})
    marked = table.to_frame().stack().loc[lambda cells: cells.str.endswith("*")]
    assert {(column, site) for column, _, site in marked.index} == {("moved", "c"), ("flag", "c")}


def test_the_command_needs_no_target_keeps_text_as_text_and_replaces_nothing(tmp_path, capsys):
    frame = hospitals()["north"].assign(**{"<script>": ["<img src=x>", "b"] * 60})
    (path := tmp_path / "north.csv").write_text("Export of 2024\n" + frame.to_csv(index=False, sep=";"))
    command = ["describe", "--train", str(path), "--out", str(out := tmp_path / "out")]
    assert run(command) == 0
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<img src=x>" not in page
    assert json.loads((out / "describe.json").read_text())["rows"]["all"] == {"rows": 120}
    assert run(command) == 2
    assert run([*command, "--overwrite", "--epsilon", "1"]) == 2
    assert "epsilon does not cover" in capsys.readouterr().err
    assert run([*command, "--overwrite", "--target", "days", "--event", "died"]) == 0
    assert "Kaplan–Meier curves" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ((np.zeros((9, 2)), np.arange(9) % 2), {}, "needs tables"),
        (hospitals(), {"rounds": 3}, "takes no rounds"),
        (hospitals(), {"event": "died"}, "with target"),
        (hospitals()["north"][:4], {}, "fewer rows than min_rows"),
    ],
)
def test_a_mistake_is_named(data, settings, message):
    with pytest.raises(feduq.FeduqError, match=message):
        feduq.describe(data, **settings)


def test_format_1_keeps_its_keys_and_figures():
    assert described() == json.loads((Path(__file__).parents[1] / "formats/describe-1.json").read_text())
