"""Shapes, joins, paddings and new arrays, against NumPy."""

import numpy
import pytest
from gradserve.numpy.lib.stride_tricks import sliding_window_view

import gradserve.numpy as np
from function_checks import assert_same, check_function, results_of
from gradserve import TraceError

RNG = np.random.default_rng(0)
X, Y, CUBE = RNG.normal(size=(3, 4)), RNG.uniform(0.5, 2, (3, 4)), RNG.normal(size=(2, 3, 4))
V, LONG, S = RNG.normal(size=5), RNG.normal(size=40), np.array(0.7)
MODES = ["constant", "edge", "reflect", "symmetric", "wrap", "maximum", "minimum", "mean", "median"]


def written(function, x, *arguments, **options):
    function(x, *arguments, **options)
    return x


def through_reshapes(x, v):
    a, b = x.copy(), 2 * v
    a.ravel()[::5] = v[:3]
    a[1].reshape(2, 2)[:, 0] *= v[0]
    square = b[1:].reshape(2, 2)
    b += 1
    square[0] = x[0, :2]
    np.split(a, 2, axis=1)[1][...] += 1
    return a, b, square


def following_writes(x):
    x = x.copy()
    views = np.diagonal(x), sliding_window_view(x, 2, 1), np.rot90(x), np.atleast_3d(x)
    copies = np.roll(x, 0), np.pad(x, 0), np.tile(x, 1), np.delete(x, [], 0), np.block(x)
    x *= 3
    return views, copies


def drawing(v):
    np.random.seed(1)
    found, scale = [], v[0] ** 2
    for source in (np.random.default_rng(1), np.random):
        for name in ("normal", "laplace", "logistic", "gumbel", "lognormal"):
            found.append(getattr(source, name)(v, scale, (2, 3)))
        found += [
            source.uniform(-1, scale),
            source.exponential(v**2),
            source.gamma([1, 2], scale),
        ]
        noise = source.standard_normal(3)
        noise *= v
        found.append(noise)
    return found


def asking(x):
    assert np.result_type(x, 1j) == np.complex128
    assert (np.shape(x), np.ndim(x), np.size(x, 1), x.nbytes) == ((3, 4), 2, 4, 96)
    assert not any([np.iscomplexobj(x), np.can_cast(x, "f4"), np.isscalar(x)])
    assert all([np.isrealobj(x), np.isscalar(x[0, 0]), np.iterable(x)])
    assert np.common_type(x) is np.float64
    square = x[:, :3]
    finders = np.diag_indices_from, np.tril_indices_from, np.triu_indices_from
    return [square[find(square)] for find in finders]


CASES = {
    "reshapes": (
        lambda x: (
            x.reshape(2, 6, order="F"),
            np.reshape(x, -1, copy=True),
            x.ravel("F"),
            x.copy().ravel("K"),
            x.flatten("F"),
            np.squeeze(np.expand_dims(x, (0, 2)), 0),
            np.copy(x, order="F") + x.copy("F") + +x,
            np.astype(x, "f8") + x.astype("f8", "C", "safe", copy=False),
        ),
        X,
    ),
    "ranks": (
        lambda x, v, s: (np.atleast_1d(s), np.atleast_2d(v, x, s), np.atleast_3d(s, v, x)),
        *(X, V, S),
    ),
    "axes": (
        lambda c: (
            (c.T, c.mT, np.linalg.matrix_transpose(c), np.rollaxis(c, 2), c.swapaxes(0, 1)),
            (np.moveaxis(c, 0, -1), np.fliplr(c), np.flipud(c), np.flip(c)),
            [np.rot90(c, k, (2, 0)) for k in range(-1, 4)],
        ),
        CUBE,
    ),
    "grids": (
        lambda x, v: (
            np.broadcast_arrays(x, v[:4], 2.0),
            np.broadcast_to(v, (2, 5)),
            np.meshgrid(v, x[0], [1, 2]),
            np.meshgrid(v, x, indexing="ij", sparse=True),
            x[np.ix_(np.argsort(v[:3]), [0, 2])],
        ),
        *(X, V),
    ),
    "stacks": (
        lambda x, y, s: (
            (np.hstack([x, y]), np.hstack([s, x[0], 1]), np.vstack([x, y[0]]), np.vstack(x)),
            (np.dstack([x, y]), np.column_stack([x, y[:, 0]]), np.stack([x, Y], -1)),
            np.concatenate([x, s, [1, 2]], None),
            np.stack([x > 0, y > 1], dtype="i2", casting="safe"),
            (np.block([[x, y], [y[0], np.ones(3), s]]), np.block([s, 1])),
            (np.append(x, s), np.append(x, [y[0]], 0)),
        ),
        *(X, Y, S),
    ),
    "splits": (
        lambda c: (
            (np.split(c, 2, -1), np.split(c, [1, 5], 1), np.array_split(c, 3, 2)),
            (np.vsplit(c, 2), np.hsplit(c, 3), np.hsplit(c[0, 0], 2), np.dsplit(c, [3, 1])),
            np.unstack(c, axis=1),
        ),
        CUBE,
    ),
    "insertions": (
        lambda x, v, long: (
            (np.insert(v, 0, 1), np.insert(v, -2, x[0]), np.insert(x, 1, v[:3], 1)),
            (np.insert(x, [1], v[:3, None], 1), np.insert(x, [3, 0, 0], v[:3], 1)),
            (np.insert(x, slice(2), v[0]), np.insert(V, 2, v[0])),
            (np.delete(x, 1, 0), np.delete(x, [0, -1]), np.delete(long, slice(None, None, 3))),
            np.delete(v, V > 0),
        ),
        *(X, V, LONG),
    ),
    "rolls": (
        lambda x, n: (
            (np.roll(x, 5), np.roll(x, (1, -2, 1), (0, 1, 1)), np.roll(x, n, 1)),
            (np.fft.fftshift(x), np.fft.ifftshift(x, 0), np.roll(x[:0], 1, 0)),
        ),
        *(X, np.array(-3)),
    ),
    "differences": (
        lambda x, s: (np.diff(x, 2, prepend=s), np.ediff1d(x, [s, 1], to_begin=0)),
        *(X, S),
    ),
    "repeats": (
        lambda x, s: (
            (np.tile(x, 2), np.tile(x, (2, 1, 3)), np.tile(s, 3), np.tile(x, (0, 1))),
            (x.repeat(2), np.repeat(x, [2, 0, 9], 0), np.repeat(x, [3], 1), np.repeat(s, 2)),
            (np.resize(x, (5, 5)), np.resize(x, 3), np.resize(x[:0], 2)),
        ),
        *(X, S),
    ),
    "windows": (
        lambda c, long: (
            [sliding_window_view(long, width) for width in (0, 3, 18, 23, 38, 40)],
            sliding_window_view(c, (2, 2, 2), (1, 2, 2)),
            sliding_window_view(c, (1, 3, 2)),
        ),
        *(CUBE, LONG),
    ),
    "pads": (lambda x: [np.pad(x, ((1, 7), (2, 0)), mode) for mode in MODES], X),
    "pads with options": (
        lambda x, s: (
            np.pad(x, 1, constant_values=((s, 2), (-1, 2 * s))),
            np.pad(x, (2, 1), constant_values=s),
            np.pad(x, 2, "linear_ramp", end_values=(s, 3)),
            np.pad(x, 2, "mean", stat_length=(1, 2)),
            [np.pad(x, 2, mode, reflect_type="odd") for mode in ("reflect", "symmetric")],
        ),
        *(X, S),
    ),
    "diagonals": (
        lambda x, c, v: (
            [(np.diag(x, k), np.diag(v, k), np.tril(c, k), np.triu(x, k)) for k in (-5, -1, 0, 2)],
            (c.diagonal(1, 2, 0), np.linalg.diagonal(c, offset=-1), np.diagflat(x[:2]), np.tril(v)),
        ),
        *(X, CUBE, V),
    ),
    "writes": (
        lambda x, v, s: (
            written(np.fill_diagonal, x.copy(), s),
            written(np.fill_diagonal, np.ones((7, 2)), v[:2], wrap=True),
            written(np.fill_diagonal, np.zeros((2, 2, 2)), v),
            written(np.copyto, np.ones((3, 4)), x[0], where=x > 0),
            written(np.putmask, x.copy(), x > 0, v),
            written(lambda a: a.fill(s), x.copy()),
            written(lambda a: a.sort(0), x.copy()),
            np.divide(s, x, out=np.zeros_like(x), where=x > 0),
        ),
        *(X, V, S),
    ),
    "writes through reshapes": (through_reshapes, X, V),
    "views follow writes": (following_writes, X),
    "arrays": (
        lambda x, s: (
            (np.array([[1, s], [s**2, 0.5]]), np.array(x, ndmin=3), np.array((x[0], Y[1]))),
            (np.asarray(s), np.asanyarray([s]), np.ascontiguousarray(s), np.asfortranarray(x)),
            (np.full(3, s), np.full((2, 4), x[0]), np.full_like(X, s), np.full_like(x, 2, "i4")),
            (np.zeros_like(x, shape=2), np.ones_like(x, bool), np.empty_like(x)[:0]),
            (np.r_[0, x[0], s, 1:3], np.r_["0,2", x, x[0]], np.r_["1,2,0", x[0], x[1]]),
            (np.c_[x, x[:, 0], np.ones(3)], np.c_[s, 2]),
        ),
        *(X, S),
    ),
    "lists": (
        lambda v, s: (
            (np.sum([s, v[0]]), np.exp([s, 1]), v[:2] * [s, 2], np.ones(2) @ (s, s)),
            (np.maximum.accumulate([s, v[1]]), np.concatenate([[s, 1], v]), np.mean([v, v], 0)),
        ),
        *(V, S),
    ),
    "ranges": (
        lambda y, s: (
            (np.linspace(0, s, 5), np.linspace(s, y[0], 3, False, True, axis=1)),
            (np.linspace(s, 2, 1), np.linspace(s, 2, 0), np.linspace(s, 9, 4, dtype=int)),
            (np.logspace(s, 2, 4), np.logspace(0, 1, 3, base=y[0], axis=-1)),
            (np.geomspace(s, y[0], 4), np.geomspace(-s, -9, 3, False)),
            (np.vander(y[0]), np.vander(y[0], 2, True), np.vander(y[0], 0)),
        ),
        *(Y, S),
    ),
    "applying": (
        lambda c, s: (
            np.apply_along_axis(lambda lane, by: np.sum(lane**2) * by, 1, c, s),
            np.apply_along_axis(lambda lane: [lane[:2], lane[1:]], 1, c),
            np.apply_over_axes(np.sum, c, (0, -1)),
        ),
        *(CUBE, S),
    ),
    "draws from NumPy's stream": (drawing, Y[0, :3]),
    "questions": (asking, X),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "complex64"])
def test_dtypes_are_numpys(client, dtype):
    def function(x):
        return (
            (np.pad(x, 1, constant_values=1), np.tril(x), np.diag(x[0]), np.insert(x, 0, 1)),
            (np.hstack([x[0], 1]), np.r_[x[0], 1], np.array([x[0, 0], 0.5]), np.zeros_like(x)),
            (np.linspace(x[0], 3, 3), np.tile(x, 2), np.full(2, x[0, 0]), np.vander(x[0])),
        )

    x = numpy.abs(3 * X).astype(dtype)
    assert_same(client.run(function, x), results_of(function, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.split(x, 2),
        lambda x: np.stack([x, x.T]),
        lambda x: np.array([x[0], x[:, 0]]),
        lambda x: np.pad(x, -1),
        lambda x: np.pad(x[:0], 1, "edge"),
        lambda x: np.pad(x, 1, "edge", constant_values=1),
        lambda x: np.diag(x[None]),
        lambda x: np.diagonal(x).fill(0),
        lambda x: np.repeat(x, -1),
        lambda x: np.tile(x, -1),
        lambda x: np.delete(x, 12),
        lambda x: sliding_window_view(x, 5, 1),
        lambda x: x.astype("f4", casting="safe"),
        lambda x: np.concatenate([x, x], dtype=int),
        lambda x: np.array(x, "f4", copy=False),
        lambda x: x.copy("Z"),
    ],
)
def test_what_numpy_refuses_is_refused_alike(client, function):
    with pytest.raises((ValueError, TypeError, IndexError)) as plain:
        function(X.copy())
    with pytest.raises(plain.type):
        client.run(function, X)


def test_a_write_through_a_reshape_of_unknown_order_is_refused(client):
    with pytest.raises(TraceError, match="may be a view"):
        client.run(lambda x: (2 * x.T).ravel().fill(0), X)
