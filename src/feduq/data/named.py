"""Data sets that are asked for by name."""

import numpy as np

from feduq.data.rows import Rows


def is_named(source: str) -> bool:
    return source == "digits"


def read_named(source: str) -> Rows:
    """scikit-learn's 8×8 digits (Alpaydin and Kaynak, UCI), as images."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Rows(source, np.round(digits.images * (255 / 16)).astype(np.uint8), digits.target)
