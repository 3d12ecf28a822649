"""Reductions and statistics, against NumPy."""

import numpy as np
import pytest

from function_checks import check_function

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3, 4)), RNG.uniform(0.5, 2, (3, 4))
CASES = {
    "sum": (lambda x, y: (np.sum(x * y, 0), np.mean(x**2)), X, Y),
    "extremes": (lambda x: (np.max(x, 1), np.argmax(X)), X),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])
