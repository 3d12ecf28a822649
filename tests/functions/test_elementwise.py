"""NumPy's elementwise functions, against NumPy."""

from itertools import product

import numpy as np
import pytest

from function_checks import assert_same, check_function, results_of
from gradserve import InvalidArgumentError, TraceError, grad

RNG = np.random.default_rng(0)
X, Y, UNIT = RNG.normal(size=(2, 3)) * 2, RNG.uniform(0.5, 2, 3), RNG.uniform(-0.8, 0.8, (2, 3))
Z, INTEGERS = UNIT * 2 + 1j * UNIT[::-1], RNG.integers(-20, 20, (2, 3))
UFUNCS = sorted(
    {x for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature} - {np.isnat},
    key=repr,
)
CIRCULAR = "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh exp2 reciprocal"


def each_of(names):
    return lambda *x: [getattr(np, name)(*x) for name in names.split()]


def numpy_takes(ufunc, *arrays):
    try:
        with np.errstate(all="ignore"):
            ufunc(*arrays)
    except (TypeError, ValueError):
        return False
    return True


def written_parts(z, x):
    np.real(z)[0] = x[1]
    np.imag(z)[1] *= 2
    return z


CASES = {
    "circular": (each_of(CIRCULAR), UNIT),
    "complex": (each_of(f"{CIRCULAR} arccosh conj real imag angle sign rint square"), Z),
    "complex tests": (each_of("isnan isinf isfinite isreal iscomplex nan_to_num round"), Z),
    "parts of a complex array": (written_parts, Z, X),
    "others": (each_of("arccosh cbrt sinc deg2rad radians rad2deg degrees fabs"), Y + 1),
    "exponentials": (each_of("exp expm1 log log2 log10 log1p sqrt abs negative"), Y),
    "rounding": (each_of("floor ceil trunc rint fix round around sign modf frexp spacing"), X),
    "tests": (each_of("signbit isposinf isneginf real imag angle conj logical_not"), X),
    "pairs": (each_of("hypot arctan2 logaddexp2 fmax fmin copysign heaviside nextafter"), X, Y),
    "division": (each_of("floor_divide remainder fmod divmod isclose allclose"), X, Y),
    "powers": (lambda x, y, n: (np.float_power(y, x), np.ldexp(x, n // 4)), X, Y, INTEGERS),
    "bits": (lambda n: (~n, np.bitwise_count(n), np.round(n, -1), np.clip(n, 0, 2**70)), INTEGERS),
    "outer": (
        lambda x, y: [f.outer(x, y) for f in UFUNCS if f.nin == 2 and "dd" in str(f.types)],
        Y,
        Y[:2] * 0.7,
    ),
    "integer pairs": (
        lambda m, n: [(f(m, n), f.outer(m, n)) for f in UFUNCS if f.nin == 2],
        np.array([7, 12]),
        np.array([3, 2]),
    ),
    "decimals": (lambda x: (np.round(x, 1), np.round(x * 50, -1), np.angle(x + 1j, True)), X),
    "polyval": (lambda p, x: (np.polyval(p, x), np.polyval([1, 2], x), np.polyval(p, 2)), Y, X),
    "select": (lambda x, y: np.select([x < -1, x < 1], [y, 2.0], x * x), X, Y),
    "where and clip": (lambda x, y: (np.where(x > 0, x, y), np.clip(x, -1, y)), X, Y),
    "nan_to_num": (
        lambda x, y: np.nan_to_num(x + np.array([0, np.nan, np.inf]), nan=y[0], posinf=7.0),
        X,
        Y,
    ),
    "unwrap": (lambda x: (np.unwrap(x * 3), np.unwrap(x, 1.5, 0, period=2)), X),
    "where and out": (lambda x: np.sqrt(x, out=x * 2, where=x > 0), X),
    "dtype": (lambda n: (np.add(n, n, dtype="f4"), np.sin(n, dtype="f4", where=True)), INTEGERS),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])


def edges_of(dtype):
    if dtype.kind == "f":
        return np.array([0, -0.0, 1, -1, 0.1, 2.5, -3, 700, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0, 1, 2, 7, 12, 64, high // 2 + 1, high, low, *[-1, -7] * (low < 0)], dtype)


@pytest.mark.parametrize("name", ["bool", *(k + n for k in "iu" for n in "1248"), "f2", "f4", "f8"])
def test_every_ufunc_at_the_edges_of_every_dtype(client, name):
    edges = edges_of(dtype := np.dtype(name))
    # Enough elements for full warps and for one that is not.
    x, y = (np.resize(each, 532) for each in np.meshgrid(edges, edges))
    ufuncs = [f for f in UFUNCS if numpy_takes(f, *(x, y)[: f.nin])]
    if dtype.kind != "f":
        # C leaves the integer 1 / 0 undefined.
        ufuncs.remove(np.reciprocal)

    def function(x, y):
        return [f(*(x, y)[: f.nin]) for f in ufuncs]

    with np.errstate(all="ignore"):
        expected = function(x, y)
    # Handles, since a bool array would stay on the client.
    with client.put(x) as first, client.put(y) as second:
        results = client.run(function, first, second)
    for ufunc, found, wanted in zip(ufuncs, results, expected, strict=True):
        for one, other in zip(np.atleast_2d(found), np.atleast_2d(wanted), strict=True):
            if other.dtype.kind == "f":
                is_exact = ufunc in (np.nextafter, np.spacing)
                limits = np.finfo(other.dtype)
                # A GPU flushes float32's subnormal numbers to 0.
                allowed = (0 if is_exact else 16 * limits.eps, 2e-38 * (other.dtype == "f4"))
                np.testing.assert_allclose(one, other, *allowed, err_msg=repr(ufunc), strict=True)
            else:
                np.testing.assert_array_equal(one, other, repr(ufunc), strict=True)


def test_integers_convert_and_compare_exactly_across_dtypes(client):
    dtypes = list(map(np.dtype, ["?", "i1", "i2", "i8", "u1", "u2", "u4", "u8"]))

    def function(*arrays):
        found = [x.astype(to) for x, to in product(arrays, [*dtypes, "f4", "f8", "c16"])]
        found += [(x[:, None] < y, x[:, None] == y) for x, y in product(arrays[3:], repeat=2)]
        found += [(x > -1, x == 300, np.less_equal(70000, x), x * x // 3) for x in arrays[1:]]
        return [*found, arrays[-1] * (2**64 - 3) > 2**63, np.arctan2(arrays[1][:9], arrays[4])]

    arrays = list(map(edges_of, dtypes))
    assert_same(client.run(function, *arrays), results_of(function, *arrays))


def test_complex_functions_take_the_side_of_a_cut_from_the_sign_of_zero(client):
    parts = [-3, -0.5, -0.0, 0.0, 1e-9, 0.5, 3]
    z = np.array([complex(*pair) for pair in product(parts, parts)])
    function = each_of("arcsin arccos arctan arcsinh arccosh arctanh sin cos tan angle")
    assert_same(client.run(function, z), function(z), 1e-14)


def test_slopes_at_corners(client):
    def slopes(zero):
        functions = [np.sinc, lambda x: np.hypot(x, x), lambda x: np.modf(x)[0], np.floor]
        return [grad(f)(zero) for f in [*functions, grad(np.sinc), lambda x: np.fmax(np.nan, x)]]

    assert client.run(slopes, np.zeros(())) == pytest.approx([0, 0, 1, 0, -(np.pi**2) / 3, 1])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.exp(x, order="F"), TraceError, "order="),
        (lambda x: np.where(x > 0), TraceError, "shape depends"),
        (lambda x: x & x, InvalidArgumentError, "only for integers"),
        (lambda x: np.floor(x * 1j), InvalidArgumentError, "complex"),
        (lambda x: np.ldexp(x, x), InvalidArgumentError, "must be an integer"),
        (lambda x: np.add(x, 1, dtype=int), TypeError, "cast"),
    ],
)
def test_refusals(client, function, error, message):
    with pytest.raises(error, match=message):
        client.run(function, X)
