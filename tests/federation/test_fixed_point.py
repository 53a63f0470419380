from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feduq.calibration.conformal import Histogram
from feduq.federation.fixed_point import Overflow, from_words, to_words, word_count


def summed(values, like):
    words = [to_words(value, like, len(values)) for value in values]
    assert {len(own) for own in words} == {word_count(like)}
    return from_words(torch.stack(words).sum(0), like)


@given(st.lists(st.floats(-1e40, 1e40), min_size=3, max_size=8))
def test_a_sum_of_doubles_is_the_exact_sum_rounded(values):
    exact = float(sum(map(Fraction, values)))
    assert summed(values, 0.0) == pytest.approx(exact, rel=1e-15, abs=1e-42)


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=8))
def test_a_sum_of_weights_is_right_to_half_a_step_for_each_worker(values):
    total = summed([torch.tensor([value]) for value in values], torch.zeros(1))
    assert total.item() == pytest.approx(float(sum(map(Fraction, values))), rel=1e-7, abs=len(values) * 2**-31)


def test_a_large_matrix_takes_two_words_for_a_number():
    parts = torch.randn(3, 200, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 1e4
    assert word_count(parts[0]) == 80_000
    torch.testing.assert_close(summed(list(parts), parts[0] * 0), parts.sum(0), rtol=0, atol=1e-10)


def test_histograms_take_as_many_words_whichever_bins_they_fill():
    parts = [Histogram.of(torch.arange(rows).double(), torch.arange(rows) % 2, 2) for rows in (0, 3, 50)]
    assert summed(parts, parts[0]).filled.equal((parts[0] + parts[1] + parts[2]).filled)


def test_only_the_keys_of_the_example_are_written():
    assert summed([{"a": 1, "secret": 7}, {"a": 2}, {"a": -4}], {"a": 0}) == {"a": -1}


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 2.0**33 / 3, -3e9])
def test_what_could_wrap_around_is_refused_and_never_clipped(value):
    assert summed([torch.tensor([2.8e9])] * 3, torch.zeros(1)).item() == pytest.approx(8.4e9)
    with pytest.raises(Overflow, match="masked sum takes only"):
        to_words(torch.tensor([1, value], dtype=torch.float64), torch.zeros(2), 3)
