"""scipy.special, against SciPy for ordinary inputs and against mpmath in the tails."""

import mpmath as mp
import numpy as np
import pytest
import scipy.special

from function_checks import assert_same, check_function
from gradserve import TraceError, grad, jvp, vmap
from gradserve.scipy import special

RNG = np.random.default_rng(0)
X, Y, UNIT = RNG.normal(size=(2, 3)) * 2, RNG.uniform(0.5, 3, 3), RNG.uniform(0.1, 0.9, (2, 3))
CUBE, INF, NAN = RNG.normal(size=(2, 3, 2)), np.inf, np.nan


def each_of(names):
    return lambda *x: [getattr(special, name)(*x) for name in names.split()]


def by_axes(function, x):
    return [function(x), function(x, 1), function(x, axis=(2, 0)), function(x[0, 0, 0, ...])]


CASES = {
    "errors": (each_of("erf erfc erfcx ndtr log_ndtr expit log_expit softplus"), X),
    "inverses": (each_of("erfinv erfcinv ndtri logit entr"), UNIT),
    "gammas": (each_of("gamma gammaln digamma psi"), X),
    "elementary": (each_of("loggamma expm1 log1p exp2 exp10 cbrt"), Y),
    "bessels": (lambda x: [*each_of("i0 i1 i0e i1e")(x), np.i0(x)], X),
    "pairs": (each_of("betaln beta xlogy xlog1py rel_entr kl_div"), UNIT, Y),
    "negative beta": (each_of("betaln beta"), -UNIT, Y),
    "numbers": (lambda y: (special.xlogy(2, y), special.betaln(y, 20.0), special.beta(2, y)), Y),
    "polygamma": (lambda x, n: (special.polygamma(2, x), special.polygamma(n, x)), Y, [0, 1, 5]),
    "multigammaln": (lambda y: special.multigammaln(y + 1, 3), Y),
    "softmax": (lambda x: by_axes(special.softmax, x), CUBE),
    "log_softmax": (lambda x: by_axes(special.log_softmax, x), CUBE),
    "logsumexp": (lambda x: [*by_axes(special.logsumexp, x), special.logsumexp(x * 1j, 0)], CUBE),
    "weighted logsumexp": (
        lambda x, y: (
            special.logsumexp(x, 1, y, keepdims=True),
            special.logsumexp(x, 0, y - 1.5, return_sign=True),
        ),
        X,
        Y,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_scipy(client, name):
    check_function(client, *CASES[name])


def mp_log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def mp_ndtri(p):
    x = mp.mpf(scipy.special.ndtri(float(p)))
    for _ in range(3):
        x -= (mp.ncdf(x) - p) / mp.npdf(x)
    return x


def mp_betaln(a, b):
    return mp.log(abs(mp.beta(a, b)))


def mp_scaled(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


NEAR_ONE = [1 - 2.0**-20, 1e-20, -0.3]
BESSEL_POINTS = [1e-20, -0.7, 12, 26, 28, 30, -32, 80]
# Each has our function, mpmath's, and points that float32 holds too unless they are out of range.
TAILS = {
    "arcsin": (np.arcsin, mp.asin, NEAR_ONE),
    "arccos": (np.arccos, mp.acos, NEAR_ONE),
    "arctanh": (np.arctanh, mp.atanh, NEAR_ONE),
    "arccosh": (np.arccosh, mp.acosh, [1 + 2.0**-20, 1e10, 1e100]),
    "arcsinh": (np.arcsinh, mp.asinh, [1e-20, -1e10, 1e100, 1e200]),
    "arctan": (np.arctan, mp.atan, [1e-20, -1e10, 1e100, 1e200]),
    "hypot": (lambda x: np.hypot(x, 2), lambda x: mp.hypot(x, 2), [1e-20, 1e10, -1e25, 1e200]),
    "arctan2": (lambda x: np.arctan2(x, -3), lambda x: mp.atan2(x, -3), [1e-20, 1e10, -1e200]),
    "sinc": (np.sinc, mp.sincpi, [1e-20, 1e-4, 0.6, 0.9, -1.2, 1000.25]),
    "erf": (special.erf, mp.erf, [1e-20, 3, -5]),
    "erfc": (special.erfc, mp.erfc, [-5, 1e-20, 5, 25]),
    "erfcx": (special.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), [-5, 1.4, 1.5, 3, 12, 1e10]),
    "ndtr": (special.ndtr, mp.ncdf, [-37, -8, 1e-20, 8]),
    "log_ndtr": (special.log_ndtr, mp_log_ndtr, [-1e10, -40, -4.1, -2.1, -1.9, 0.1, 6, 30]),
    "ndtri": (special.ndtri, mp_ndtri, [1e-300, 1e-100, 1e-15, 0.5 + 2.0**-20, 1 - 2.0**-20]),
    "erfinv": (special.erfinv, mp.erfinv, NEAR_ONE),
    "erfcinv": (special.erfcinv, lambda p: -mp_ndtri(p / 2) / mp.sqrt(2), [1e-100, 1e-15, 1.9]),
    "logit": (special.logit, lambda p: mp.log(p / (1 - p)), [1e-15, 0.501, 1 - 2.0**-20]),
    "log_expit": (special.log_expit, lambda x: -mp.log1p(mp.exp(-x)), [-50, 50, 700]),
    "gammaln": (special.gammaln, lambda x: mp.log(abs(mp.gamma(x))), [1e-15, -2.3, 14, 1e15]),
    "digamma": (special.digamma, mp.digamma, [1e-10, 1.4616321, -1e-10, -7.25, 1e15]),
    "polygamma": (lambda x: special.polygamma(3, x), lambda x: mp.psi(3, x), [-20.3, 0.01, 1e5]),
    "betaln": (
        lambda x: special.betaln(x, 0.25),
        lambda x: mp_betaln(x, 0.25),
        [11, 13, 1e5, 1e15],
    ),
    "beside 1e12": (
        lambda x: special.betaln(2**40, x),
        lambda x: mp_betaln(2**40, x),
        [1e-9, 1e12],
    ),
    "i0": (special.i0, lambda x: mp.besseli(0, x), [*BESSEL_POINTS, 712]),
    "i1": (special.i1, lambda x: mp.besseli(1, x), [*BESSEL_POINTS, -712]),
    "i0e": (special.i0e, mp_scaled(0), [*BESSEL_POINTS, 1e9]),
    "i1e": (special.i1e, mp_scaled(1), [*BESSEL_POINTS, -1e9]),
}


def with_two_derivatives(function, x):
    """The second derivative comes twice: in reverse mode, and in forward mode."""
    slope = grad(function)
    return function(x), slope(x), grad(slope)(x), jvp(slope, [x], [np.ones((), x.dtype)])[1]


def exact(function, x, order):
    with mp.workdps(90):
        return float(mp.diff(function, x := mp.mpf(float(x)), order, h=abs(x) * mp.mpf(10) ** -15))


@pytest.mark.parametrize("name", TAILS)
def test_values_and_derivatives_in_the_tails(client, name):
    ours, theirs, points = TAILS[name]
    singles = np.array([x for x in points if 1e-30 < abs(x) < 1e30], "f4")
    for x, tolerance in (np.array(points, "f8"), 1e-12), (singles, 1e-5):
        found = client.run(vmap(lambda x: with_two_derivatives(ours, x)), x)
        expected = np.array([[exact(theirs, each, order) for each in x] for order in range(3)])
        limits = np.finfo(x.dtype)
        for ours_here, wanted in zip(found, expected[[0, 1, 2, 2]], strict=True):
            fits = np.abs(wanted) < limits.max
            np.testing.assert_allclose(ours_here[fits], wanted[fits], tolerance, limits.tiny * 8)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_hypot_and_arctan2_at_any_scale(client, scale):
    def slopes(x, y):
        return grad(np.hypot, (0, 1))(x, y), grad(np.arctan2, (0, 1))(x, y)

    length, angle = client.run(slopes, np.array(3 * scale), np.array(4 * scale))
    np.testing.assert_allclose([*length, *angle], [0.6, 0.8, 0.16 / scale, -0.12 / scale], 1e-14)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_poles_ends_and_nan(client):
    x = np.array([0, 1, -1, 2, -3, -2.5, 0.25, 30, INF, NAN])
    unary = each_of("erf erfc erfcx ndtr log_ndtr ndtri erfinv erfcinv logit entr gammaln psi i0e")

    def function(x):
        pairs = each_of("xlogy xlog1py")(x[:, None], x)
        pairs += each_of("betaln rel_entr kl_div")(x[:-2, None], x[:-2])
        return [*unary(x), *pairs, special.polygamma(np.arange(4)[:, None], x[:-2])]

    assert_same(client.run(function, x), function(x), 1e-12)


def test_slopes_at_zero(client):
    functions = [special.i1, special.i1e, grad(special.i0), special.i0e, special.entr]
    functions += [lambda y: special.xlogy(0, y), lambda x: special.xlogy(x, 2)]
    functions += [lambda y: special.xlog1py(0, y - 1), grad(grad(special.i1))]
    found = client.run(lambda zero: [grad(f)(zero) for f in functions], np.zeros(()))
    assert found == pytest.approx([0.5, 0.5, 0.5, 0, INF, 0, np.log(2), 0, 3 / 8])


def test_polygamma_far_below_zero_is_quick(client):
    # There the trigamma function is pi ** 2 / sin(pi x) ** 2, less about 1 / |x|.
    found = client.run(lambda x: special.polygamma(1, x), np.array(-1e15 + 0.5))
    assert found == pytest.approx(np.pi**2, 1e-14)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_log_softmax_of_saturated_tied_and_empty_lanes(client, dtype):
    x, tiny = np.array([[50, 0, -INF], [2, 2, -INF], [-INF] * 3], dtype), np.exp(-50.0)

    def function(x):
        slope = grad(lambda x: special.log_softmax(x, 1)[:, 0].sum())
        return special.log_softmax(x, 1), slope(x), grad(lambda x: slope(x)[:, 0].sum())(x)

    values, slopes, curvatures = client.run(function, x)
    np.testing.assert_allclose(values[:, 0], [-tiny, -np.log(2), NAN], 1e-5)
    np.testing.assert_allclose(slopes, [[tiny, -tiny, 0], [0.5, -0.5, 0], [0] * 3], 1e-5)
    np.testing.assert_allclose(curvatures, [[-tiny, tiny, 0], [-0.25, 0.25, 0], [0] * 3], 1e-5)


def test_a_weight_of_zero_hides_its_term_from_logsumexp(client):
    def function(a, b):
        return special.logsumexp(a, b=b), *grad(lambda a, b: special.logsumexp(a, b=b), (0, 1))(
            a, b
        )

    value, by_a, by_b = client.run(function, np.array([INF, 1.0, 0]), np.array([0, 0, 2.0]))
    np.testing.assert_allclose([value, *by_a, *by_b], [np.log(2), 0, 0, 1, 0, np.e / 2, 0.5])


def test_an_order_that_is_not_whole_is_refused(client):
    with pytest.raises(TraceError, match="whole numbers n from 0 to 100"):
        client.run(lambda x: special.polygamma(1.5, x), Y)
