"""np.interp and np.choose, against NumPy."""

import numpy as np
import pytest

from function_checks import assert_same, check_function
from gradserve import InvalidArgumentError, grad

X, KNOTS = np.array([[-2.0, 0.3, 1.4], [2.6, 9.0, 0.7]]), np.array([0.1, 1.0, 2.0, 3.5])
HEIGHTS, CHOICES = np.array([2.0, -1.0, 0.5, 4.0]), np.array([[0, 2, 1], [1, 1, 0]])
CASES = {
    "interp": (np.interp, X, KNOTS, HEIGHTS),
    "ends": (lambda x, xp, fp: np.interp(x, xp, fp, -7, fp[1] * 2), X, KNOTS, HEIGHTS),
    "period": (lambda x, xp, fp: np.interp(x, xp[::-1], fp, period=-3.05), X, KNOTS, HEIGHTS),
    "complex": (lambda x, fp: np.interp(x, KNOTS, fp), X, HEIGHTS * (1 + 2j)),
    "one point": (lambda fp: (np.interp(1.2, KNOTS, fp), np.interp(X, [1], fp[:1])), HEIGHTS),
    "choose": (lambda n, x: np.choose(n, [x, 2, x[0] ** 2]), CHOICES, X),
    "modes": (lambda n, x: [np.choose(n * 3 - 2, x, mode=m) for m in ("wrap", "clip")], CHOICES, X),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])


def test_knots_repeated_knots_and_infinite_heights(client):
    x = np.array([-np.inf, 0, 0.5, 1, 1.5, 2, 2.5, 3, np.inf, np.nan])
    for xp, fp in ([0, 1, 1, 3, 3], [1, 2, 5, 0.1, 7]), ([0, 1, 2, 3], [0, -1, -np.inf, -np.inf]):
        given = x, np.array(xp, float), np.array(fp, float)
        assert_same(client.run(np.interp, *given), [np.interp(*given)])


def test_slopes_on_the_knots_and_beyond_them(client):
    function = grad(lambda x, fp: np.interp(x, [0, 1, 3], fp).sum(), (0, 1))
    by_x, by_fp = client.run(function, np.array([-np.inf, 0, 1, 3, np.inf]), np.array([0, 2.0, 3]))
    assert (by_x.tolist(), by_fp.tolist()) == ([0, 2, 0.5, 0.5, 0], [2, 1, 2])


@pytest.mark.parametrize("choice", [-1, 2])
def test_a_choice_out_of_range_is_an_error(client, choice):
    with pytest.raises(InvalidArgumentError):
        client.run(np.choose, np.array([0, choice, 1]), X)
