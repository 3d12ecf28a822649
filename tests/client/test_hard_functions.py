"""Functions on which the usual formulas go wrong. Each runs forward and in reverse.

An expected gradient is worked out on paper, or is mpmath's at 150 digits from the rounded inputs.
"""

import mpmath
import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from gradserve import functions, hessian, jacobian, jvp, vmap

INF, NAN = np.inf, np.nan


def exact_gradient(function, x):
    with mpmath.workdps(150):
        at = [mpmath.mpf(each) for each in x.astype("f8").ravel().tolist()]

        def slope(place):
            step = (abs(at[place]) or 1) * mpmath.mpf(10) ** -50
            up, down = ([*at[:place], at[place] + h, *at[place + 1 :]] for h in (step, -step))
            return float((function(up) - function(down)) / (2 * step))

        return np.reshape([slope(place) for place in range(len(at))], x.shape)


def variance(values, ddof=0):
    mean = sum(values) / len(values)
    return sum((each - mean) ** 2 for each in values) / (len(values) - ddof)


def deviation(values):
    return mpmath.sqrt(variance(values))


def share(place):
    return lambda values: mpmath.exp(values[place]) / sum(map(mpmath.exp, values))


def overwritten(x):
    roots = np.sqrt(x)
    roots[0] = 1
    return np.sum(roots)


def f4(*values):
    return np.array(values, "f4")


def f8(*values):
    return np.array(values, "f8")


ROWS = f8([0, 0], [3, 4])
CASES = {
    # One NumPy call is one op.
    "a quotient's slope overflows": (lambda x: np.sum(np.log(3 / x)), f4(4e-25), [-2.5e24]),
    "a quotient's slope is scaled": (lambda x: np.sum(1e-20 * (1 / x)), f4(2e-25), [-2.5e29]),
    "a quotient's slope underflows": (lambda x: np.sum(np.log(1 / x)), f8(1e200), [-1e-200]),
    "a power's slope overflows": (lambda x: np.sum(np.log(x**-3.0)), f4(2**-40), [-3 * 2**40]),
    "a power's slope underflows": (
        lambda x: np.sum(np.log(-(x**-3))),
        f8(-(2.0**300)),
        [3 / 2**300],
    ),
    "a power at 0": (lambda x: np.sum(x ** f8(0, 1, 2, 0.5)), f8(0, 0, 0, 0), [0, 1, 0, INF]),
    "an exponent at a base of 0": (lambda x: np.sum(f8(0, 1) ** x), f8(1.5, 2), [0, 0]),
    "a constant lane": (np.std, f8(*[0.7] * 11), [0] * 11),
    "a constant float32 lane": (lambda x: x.std(ddof=1), f4(*[1e9 + 64] * 3), [0] * 3),
    "a far offset": (np.std, f8(1e15, 1e15 + 0.25, 1e15 + 1), deviation),
    "a float32 offset": (np.var, f4(5e6, 5e6 + 0.5, 5e6 + 3), variance),
    "a sum past float32": (np.std, f4(3e38, -3e38, 2e38, 2.5e38), deviation),
    "a sum past float64": (np.std, f8(1.7e308, 1e308, -1.5e308), deviation),
    "squares under float64": (np.std, f8(1e-200, 3e-200, -7e-200), deviation),
    "a variance with no freedom": (lambda x: np.var(x, ddof=2), f8(1, 1), [NAN, NAN]),
    "a mean past float32": (lambda x: np.log(np.mean(x)) * 1e30, f4(3e38, 3e38), [1 / 6e8] * 2),
    "a mean of rows past float32": (
        lambda x: np.sum(np.log(x.mean(1))) * 1e30,
        f4([2e38] * 2, [2.5e38] * 2),
        [[1 / 4e8] * 2, [1 / 5e8] * 2],
    ),
    "a saturated softmax": (lambda x: functions.softmax(x)[1], f4(0, 25, -2), share(1)),
    "a saturated float64 softmax": (lambda x: functions.softmax(x)[0], f8(60, 1, 3), share(0)),
    "a softmax of only -inf": (lambda x: functions.softmax(x) @ f8(1, 2), f8(-INF, -INF), [0, 0]),
    "equal huge exponents": (lambda x: np.logaddexp(x[0], x[1]), f4(3e30, 3e30), [0.5, 0.5]),
    "tails": (
        lambda x: np.tanh(x[0]) + np.expm1(x[1]),
        f4(-30, -70),
        [4 * np.exp(-60), np.exp(-70)],
    ),
    # The single ops' hard inputs are as right inside a graph.
    "a cumprod with a zero": (lambda x: np.cumprod(x).sum(), f4(2, 0, 4, 3), [1, 34, 0, 0]),
    "a cumprod that overflows": (lambda x: np.cumprod(x).sum(), f4(2**70, 2**80), [2**80, 2**70]),
    "a cumprod that underflows": (
        lambda x: np.cumprod(x)[-1],
        f4(2**-90, 2**-90, 2**90, 2**90),
        [2.0**90] * 2 + [2.0**-90] * 2,
    ),
    "a prod with a zero": (np.prod, f4(7, 0, 2), [0, 14, 0]),
    "a prod that underflows": (np.prod, f4(2**-100, 2**-100, 2**100), [1, 1, 0]),
    "a norm of zeros": (lambda x: np.linalg.norm(x, 3), f4(0, 0), [0, 0]),
    "a norm whose squares overflow": (np.linalg.norm, f4(5e30, 12e30), [5 / 13, 12 / 13]),
    "a norm's ties": (lambda x: np.linalg.norm(x, INF), f4(-3, 1, 3), [-0.5, 0, 0.5]),
    "a NaN in one lane": (lambda x: x.max(1).sum(), f4([NAN, 1], [2, 2]), [[NAN] * 2, [0.5] * 2]),
    "a logsumexp of inf": (functions.logsumexp, f4(2, INF), [0, 1]),
    # 16 bits.
    "a half's slope overflows": (
        lambda x: np.sum(1 / x) / 1024,
        np.full(2, 2**-10, "f2"),
        [-1024] * 2,
    ),
    "a half's exp overflows": (
        lambda x: np.mean(np.exp(x - 12)),
        np.full(4, 20, "f2"),
        [np.exp(8) / 4] * 4,
    ),
    "a half's sum overflows": (np.var, np.array([-300, 300, 0, 0], "f2"), [-150, 150, 0, 0]),
    "many bfloat16 uses": (
        lambda x: sum(x * 3 + n for n in range(320)),
        np.zeros((), bfloat16),
        960,
    ),
    # What was not selected adds exactly 0.
    "where": (
        lambda x: np.sum(np.where(x > 0, np.log(x) * np.sqrt(x), x)),
        f8(-1, 0, 1),
        [1, 1, 1],
    ),
    "a where in a where": (
        lambda x: np.sum(np.where(x < 2, np.where(x > 0, 1 / x, 0), np.sqrt(x - 1))),
        f8(0, 0.5, 5),
        [0, -4, 0.25],
    ),
    "a value used by two wheres": (
        lambda x: np.sum(np.where(x > 0, (y := np.sqrt(x)), 0) + np.where(x > 5, y, 0)),
        f8(0, 4, 16),
        [0, 0.25, 0.25],
    ),
    "a broadcast branch": (
        lambda x: np.sum(np.where(ROWS > 0, np.sqrt(x)[:, None], 0)),
        f8(0, 1),
        [0, 1],
    ),
    "a summed branch": (
        lambda x: np.sum(np.where(f8(0, 1), np.sqrt(x).T.sum(0), 0)),
        ROWS**2,
        [[0, 0], [1 / 6, 1 / 8]],
    ),
    "maximum": (lambda x: np.sum(np.maximum(np.log(x), -9)), f4(0, 2), [0, 0.5]),
    "minimum": (lambda x: np.sum(np.minimum(np.exp(x), 9)), f4(200, 0), [0, 1]),
    "clip": (lambda x: np.sum(np.clip(1 / x, -9, 9)), f8(0, -0.0, 2), [0, 0, -0.25]),
    "a guard on the input": (lambda x: np.sum(np.sqrt(np.maximum(x, 0))), f8(-1, 4), [0, 0.25]),
    "a slice": (lambda x: np.sum(np.sqrt(x)[1:]), f8(0, 4), [0, 0.25]),
    "elements": (lambda x: (y := np.log(x))[1, 0] + y[1, 1], ROWS, [[0, 0], [1 / 3, 0.25]]),
    "an element that is overwritten": (overwritten, f8(0, 4), [0, 0.25]),
    "a part that is joined": (
        lambda x: np.concatenate([np.sqrt(x), x])[1:].sum(),
        f8(0, 4),
        [1, 1.25],
    ),
    "a lane's maximum": (lambda x: np.max(np.sqrt(x)), f8(0, 4), [0, 0.25]),
    "topk": (lambda x: functions.topk(np.log(x), 1)[0][0], f8(0, 4), [0, 0.25]),
    "a row of a reduction": (
        lambda x: functions.logsumexp(np.log(x), 1)[1],
        ROWS,
        [[0, 0], [1 / 7, 1 / 7]],
    ),
    "a lane of a softmax": (
        lambda x: functions.softmax(x * f8([1, 1], [NAN, 1]))[0, 0],
        f8(2, 2),
        [0.25, -0.25],
    ),
    "a 0 that only happens": (lambda x: np.sum(np.sqrt(x) * np.sqrt(x)), f8(0), [NAN]),
    "a factor of 0": (lambda x: np.sum(0 * np.sqrt(x)), f8(0), [NAN]),
    "where keeps the sign of 0": (
        lambda x: x[0] * np.tanh(1 / np.where(x[0] > 0, -0.0, x[0])),
        f8(2),
        [-1],
    ),
    # Sigmoids that are written out.
    "a sigmoid": (lambda x: np.sum(1 / (1 + np.exp(-x))), f8(-900, 40), [0, np.exp(-40)]),
    "a logistic curve": (lambda x: np.sum(8 / (np.exp(2 * x) + 1.0)), f4(120, 0), [0, -4]),
    "odds": (lambda x: np.sum(np.exp(x) / (1 + np.exp(x))), f4(120, 0), [0, 0.25]),
    "a sigmoid as a power": (lambda x: np.sum((1 + np.exp(-x)) ** -1), f4(-120, 0), [0, 0.25]),
}
# In forward mode, these scale a tangent of 1 only after it has left the dtype's range.
ONLY_IN_REVERSE = [name for name in CASES if "'s slope" in name and "half" not in name]
ONLY_IN_REVERSE += ["a mean past float32", "a mean of rows past float32", "a sum past float32"]


def assert_within_rounding(found, expected, x):
    assert found.dtype == x.dtype
    eps = float(finfo(x.dtype).eps) * (2 if x.itemsize == 2 else 12)
    np.testing.assert_allclose(found.astype("f8"), expected, eps, 0)


@pytest.mark.parametrize("name", CASES)
def test_a_gradient(client, name):
    function, x, expected = CASES[name]
    expected = exact_gradient(expected, x) if callable(expected) else np.asarray(expected, "f8")
    assert_within_rounding(client.grad(function)(x), expected, x)
    if name not in ONLY_IN_REVERSE:
        # With more outputs than inputs, a Jacobian is taken in forward mode.
        rows = client.run(jacobian(lambda x: np.broadcast_to(function(x), (x.size + 1,))), x)
        assert_within_rounding(rows[0], expected, x)


def test_second_derivatives_keep_a_selections_zero(client):
    def entropy(p):
        return np.sum(np.where(p > 0, p * np.log(p), 0))

    np.testing.assert_array_equal(client.run(hessian(entropy), f8(0, 0.5)), [[0, 0], [0, 2]])
    found = client.run(vmap(hessian(lambda x: np.sqrt(np.maximum(x, 0)))), f8(-1, 1))
    np.testing.assert_array_equal(found, [0, -0.25])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.linalg.norm(x) ** 2, [[2, 0], [0, 2]]),
        (lambda x: (n := np.linalg.norm(x * 2j)) * n, [[8, 0], [0, 8]]),
        (lambda x: np.sum(np.square(np.abs(x))), [[2, 0], [0, 2]]),
        (lambda x: np.std(x + 1) ** 2, [[0.5, -0.5], [-0.5, 0.5]]),
    ],
)
def test_the_square_of_a_function_with_a_corner_is_smooth_there(client, function, expected, dtype):
    np.testing.assert_allclose(client.run(hessian(function), np.zeros(2, dtype)), expected, 1e-6)
    x = np.array([3, -4], dtype)
    np.testing.assert_allclose(client.run(function, x), function(x), 1e-6)


def test_a_jacobians_other_elements_are_exactly_0(client):
    np.testing.assert_array_equal(client.run(jacobian(np.sqrt), f8(0, 4)), [[INF, 0], [0, 0.25]])


def test_the_sign_of_an_infinite_complex_number(client):
    z = np.array([complex(INF, -3), complex(5, -INF), 3e-200 + 4e-200j])
    np.testing.assert_allclose(client.grad(lambda z: np.sum(np.abs(z)))(z), [1, -1j, 0.6 + 0.8j])


def test_a_norms_second_derivative_is_right_where_its_squares_overflow(client):
    x, along = f4(3e25, 4e25), f4(25, 0)
    found = client.run(lambda x: jvp(jacobian(np.linalg.norm), (x,), (along,))[1], x)
    np.testing.assert_allclose(found, [3.2e-25, -2.4e-25], 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_logsumexp_near_0_keeps_its_digits(client, dtype):
    x = np.array([[0, -50], [0, 0], [-INF, -INF], [INF, 0]], dtype)
    found = client.run(functions.logsumexp, x, 1)
    np.testing.assert_allclose(found, [np.exp(-50), np.log(2), -INF, INF], 1e-6)
