import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from feduq.data.bisection import edges_below


@given(st.integers(0, 70), st.booleans(), st.integers(0, 99))
def test_the_counts_are_those_of_comparing_with_every_edge(count, or_equal, seed):
    random = np.random.default_rng(seed)
    edges = np.sort(random.integers(-20, 21, (3, count))).astype(float)
    values = np.tile([*range(-22, 23), 0.5, -np.inf, np.inf, np.nan], (3, 1))
    passed = (np.greater_equal if or_equal else np.greater)(values[..., None], edges[:, None])
    assert edges_below(torch.from_numpy(edges), torch.from_numpy(values), or_equal).tolist() == passed.sum(2).tolist()
