"""A reversed outcome and shifted codes are named, by the same votes with and without masks."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from samples import clinic, coordinator
from scipy.stats import spearmanr

from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.encoders.feature import Feature
from feduq.statistics.site_coding import CodingVotes, OwnCoding
from feduq.tasks.classification import Classification
from feduq.worker.engine import UserCode
from feduq.worker.local_workers import LocalWorkers

SITES = {"a": clinic(400, 0), "b": clinic(150, 1), "c": clinic(90, 2), "d": clinic(90, 3)}
BALLOT = CodingVotes((Feature("age", "number"), Feature("pain", "number")), Classification(classes=(0, 1)))


def named(data, **settings):
    """Return the site and the column of each warning about coding."""
    settings = {"target": "ill", "ignore": "score"} | settings
    with warnings.catch_warnings(record=True, action="always") as said:
        coordinator("linear", data, **settings)
    found = (re.match(r'At ([^,]+), .*?"(\w+)".* (reversed|shifted|coded)', str(own.message)) for own in said)
    return [own.groups() for own in found if own]


def changed(site, sites=SITES, **columns):
    return sites | {site: sites[site].assign(**columns)}


def workers_of(frames):
    settings = parse_settings({"target": "ill"})
    rows = {name: sources.read(frame, name, settings, labelled=True) for name, frame in frames.items()}
    workers = LocalWorkers(rows, None, UserCode())
    workers.hide_among(5)
    return workers


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("site", "ac")  # a has more rows than all others together
def test_only_the_site_that_has_reversed_its_outcome_is_named(site, secure):
    assert named(changed(site, ill=lambda own: 1 - own.ill), secure=secure) == [(site, "ill", "reversed")]


@pytest.mark.parametrize("settings", [{}, {"secure": True}, {"categorical": "pain"}])
@pytest.mark.parametrize("site", "ac")
def test_only_the_site_that_counts_from_zero_is_named(site, settings):
    assert named(changed(site, pain=lambda own: own.pain - 1), **settings) == [(site, "pain", "shifted")]


def test_a_site_that_counts_from_one_is_named_beside_a_code_for_unknown():
    sites = {name: own.assign(pain=(own.pain - 1).mask(own.index < 8, 9)) for name, own in SITES.items()}
    assert named(changed("b", sites, pain=lambda own: own.pain + (own.pain < 9))) == [("b", "pain", "shifted")]


def test_two_sites_that_share_the_other_coding_are_both_named():
    sites = SITES | {"e": clinic(90, 4)}
    sites |= {name: sites[name].assign(pain=lambda own: own.pain - 1, ill=lambda own: 1 - own.ill) for name in "be"}
    assert [own[:2] for own in named(sites)] == [("b", "ill"), ("e", "ill"), ("b", "pain"), ("e", "pain")]


def test_of_two_sites_neither_is_taken_to_be_right():
    sites = changed("b", {name: SITES[name] for name in "bc"}, ill=lambda own: 1 - own.ill)
    assert named(sites) == [("b or c", "ill", "reversed")]


def test_a_worker_column_and_a_quantity_are_checked():
    table = pd.concat(own.assign(site=name) for name, own in changed("b", score=lambda own: 110 - own.score).items())
    assert named(table, worker_column="site", target="score", ignore="ill") == [("b", "score", "reversed")]


def test_a_reversed_event_is_named():
    sites = changed("b", ill=lambda own: 1 - own.ill)
    assert named(sites, target="score", event="ill", ignore=()) == [("b", "ill", "reversed")]


def test_a_reversed_scale_of_classes_is_named_by_categories_alone():
    sites = {name: own.assign(ill=np.digitize(own.score, [60, 75])) for name, own in SITES.items()}
    sites = {name: own.assign(age=np.where(own.age > 55, "old", "young")) for name, own in sites.items()}
    assert named(changed("b", sites, ill=lambda own: 2 - own.ill), ignore="score,pain") == [("b", "ill", "reversed")]


def test_a_column_of_two_codes_gets_one_warning():
    sites = {name: own.assign(sex=own.index % 2 + (name == "b")) for name, own in SITES.items()}
    assert named(sites) == [("b", "sex", "coded")]


@pytest.mark.parametrize(
    "site",
    [
        SITES["b"],
        SITES["b"].query("pain < 4"),
        SITES["b"].assign(ill=np.random.default_rng(0).permutation(SITES["b"].ill)),
        SITES["b"].assign(pain=lambda own: own.pain.mask(own.index < 20, 0)),
        SITES["b"].query("ill == 1 or index < 30"),
    ],
    ids=["alike", "lacks a code", "no association", "one more code", "another prevalence"],
)
def test_a_site_that_differs_otherwise_is_not_named(site):
    assert named(SITES | {"b": site}) == []


def test_the_votes_are_those_of_spearmans_test():
    rng = np.random.default_rng(0)
    frames = {str(at): clinic(30, at).assign(pain=rng.permutation(np.arange(30) % 4)) for at in range(60)}
    errors = np.array([[spearmanr(own[name], own.ill)[0] for name in ("age", "pain")] for own in frames.values()])
    errors *= np.sqrt(29)
    directions = workers_of(frames).total(BALLOT).directions
    assert directions[:, :, 1].tolist() == [(errors > 2).sum(0).tolist(), (errors < -2).sum(0).tolist()]
    assert directions[:, 1, 1].all()  # by chance, pain has votes of both kinds


def test_few_rows_cast_no_vote_and_count_for_no_code():
    rare = np.arange(100) < 4
    votes = workers_of({"a": pd.DataFrame({"age": 50, "pain": 1 + rare, "ill": 1 * rare})}).total(BALLOT)
    assert not votes.directions.any()
    assert votes.rows[1, :3].tolist() == [0, 96, 0]
    assert votes.holders.nonzero().tolist() == [[0, 1, 1]]


def test_votes_on_other_columns_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        OwnCoding(BALLOT, CodingVotes(BALLOT.features[:1], BALLOT.task).zero(None), 3)
