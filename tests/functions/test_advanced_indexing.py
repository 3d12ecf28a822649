"""Reading and writing at arrays of indices, against NumPy."""

import numpy as np
import pytest

from function_checks import assert_same, check_function, results_of
from gradserve import InvalidArgumentError, TraceError, grad, vmap
from traced_jobs import job_of

RNG = np.random.default_rng(0)
X, M, V = RNG.normal(size=(3, 4, 5)), RNG.normal(size=(4, 3)), RNG.normal(size=6)
AT = np.array([2, -1, 0, 2, 1, -3])
LABELS, STARTS = np.array([3, 0, 3, 1, 3, 0]), np.array([1, 3, 3, 4])
ALONG = RNG.integers(-3, 3, (4, 2))
EDGES = np.array([-1, -0.2, 0.3, 0.9])
S = np.s_
INDICES = [
    S[[2, 0, 2]],
    S[:, [[0, -1], [1, 1]]],
    S[..., (4, 0)],
    S[[0, 2], :, [[1], [3], [1]]],
    S[1, :, [0, 0, 3]],
    S[:, 1, [0, 4]],
    S[::-1, [1, 3], 1:4],
    S[:, [1, 1, 0, 2, 3], ::2],
    S[None, [0, 1], None, ..., [2, 2]],
    S[:, [0], ..., [1, 2]],
    S[:, None, [3, 1], 2, None],
    S[X > 0],
    S[X[..., 0] > 0, 1:],
    S[:, X[0, :, 0] > -9, [0, 1, 2, 3]],
    S[[True, False, True]],
    S[True],
    S[1, False],
    S[:, True, [0, 1]],
    S[[]],
    S[:0, [1, 2]],
    S[range(2), np.uint8(1), np.array(3)],
]


def written(x, index, value):
    x[index] = value
    return x


def changed(function, x, *arguments):
    function(x := x.copy(), *arguments)
    return x


def updates(x, at, v):
    x[at, 1] += v
    x[at[0]][1:] *= 2
    row = x[at[1]]
    x[at[1], 0] = v[0] ** 2
    return x, row


def masked_updates(x, v):
    y, z, mask = x.copy(), x * x, x > 0
    y[mask] += v[0]
    y[~mask] = v[1] * np.exp(x[~mask]) - z[~mask]
    z[x[:, 0] > 0] = v[:3]
    z[:, x[0] < 0.2] *= 3
    z[x[:, 1] > 0, 2] = 0
    z[v[0] < 99] += 1
    return y, z


CASES = {
    "plain": (lambda x: [x[index] for index in INDICES], X),
    "traced": (
        lambda x, i: (
            x[i],
            x[:, i[:, None], i],
            x[i, 1:, i],
            x[i[0]],
            x[i[0], i[1], 2],
            x[[i[1], 0]],
        ),
        X,
        AT,
    ),
    "take": (
        lambda x, i: (
            np.take(x, i),
            x.take(i.reshape(2, 3), 1),
            np.take(x, 9 * i, -1, mode="wrap"),
            np.take(x, 9 * i, 0, mode="clip"),
            np.take(x, 7),
            np.take(x[0, 0, 0], [0, 0], 0),
            np.compress([True, False, True], x, 1),
            np.extract(X > 0, x),
        ),
        X,
        AT,
    ),
    "take_along_axis": (
        lambda x, m, i: (
            np.take_along_axis(m, i, 1),
            np.take_along_axis(m[:, :2], i, 0),
            np.take_along_axis(m[:1], i, -1),
            np.take_along_axis(m, i[:1], 1),
            np.take_along_axis(x, i.T[:, :, None], 0),
            np.take_along_axis(x, i[:3, :, None], 1),
            np.take_along_axis(x, i[None], 2),
            np.take_along_axis(x, i[0], None),
        ),
        X,
        M,
        ALONG,
    ),
    "search": (
        lambda v, edges: (
            np.searchsorted(edges, v),
            np.searchsorted(EDGES, v[0], "right"),
            np.searchsorted(v, 0.1, sorter=np.argsort(V)),
            np.digitize(v, edges),
            np.digitize(v, edges[::-1], True),
            np.digitize(v, EDGES),
        ),
        V,
        EDGES,
    ),
    "loop": (lambda m, i: sum(np.sin(m[j]) * m[j - 1, 0] + m[:2].sum() for j in i), M, AT),
    "updates": (updates, M, AT, V),
    "masked updates": (masked_updates, M, V),
    "put": (
        lambda m, i, v: (
            changed(np.put_along_axis, m, i, v[:2], 1),
            changed(np.put, m, 5 * i, v, "wrap"),
        ),
        M,
        ALONG,
        V,
    ),
    "at": (
        lambda m, i, v: [
            changed(ufunc.at, m, index, value)
            for ufunc in (np.add, np.subtract, np.multiply, np.maximum, np.minimum)
            for index, value in [((slice(1, 3), i), v), (i, 0.25)]
        ],
        M,
        AT,
        V,
    ),
    "reduceat": (
        lambda v, starts: [
            ufunc.reduceat(v * v[:2, None], each, 1)
            for ufunc in (np.add, np.multiply, np.maximum, np.minimum)
            for each in (starts, [4, 1, 5, 0])
        ],
        V,
        STARTS,
    ),
    "bincount": (
        lambda i, v: (
            np.bincount(i, v * v, 5),
            np.bincount(i, minlength=4),
            np.bincount(LABELS, v),
        ),
        LABELS,
        V,
    ),
}


def assert_as_numpy(client, function, *arrays):
    assert_same(client.run(traced(function), *arrays), results_of(function, *arrays))


def traced(function):
    """Integers and masks stay plain as a client's arguments, but vmap traces them."""
    batched = vmap(lambda *rows: function(*(each.copy() for each in rows)))
    return lambda *arrays: [x[0] for x in batched(*(each[None] for each in arrays))]


@pytest.mark.parametrize("name", CASES)
def test_against_numpy(client, name):
    check_function(client, *CASES[name])


def test_writes_at_every_kind_of_index(client):
    values = [RNG.normal(size=X[index].shape) for index in INDICES]

    def write_all(x, *values):
        given = [*values, *[1.5] * len(values)]
        return [written(x.copy(), *pair) for pair in zip(INDICES * 2, given, strict=True)]

    assert_as_numpy(client, write_all, X, *values)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "uint64", "float16", "complex64"])
def test_tables_of_any_dtype(client, dtype):
    def use(x, i):
        return x[i], x[:, i], written(x.copy(), i, x[0]), changed(np.add.at, x, i, x[1])

    assert_as_numpy(client, use, RNG.integers(-2, 3, (4, 3)).astype(dtype), AT)


def test_indices_of_any_dtype(client):
    indices = [LABELS.astype(each) for each in ("i1", "i2", "i4", "u1", "u4", "u8")]
    assert_as_numpy(client, lambda x, *given: [x[i, i] for i in given], X[0], *indices)


@pytest.mark.parametrize(
    ("rows", "inner", "count"), [(7, 1, 300_000), (3, 5, 700), (5000, 1, 90_000), (2500, 3, 40)]
)
def test_sums_are_wide_and_repeat_their_bits(client, rows, inner, count):
    """Half of the values go to one row. The sizes reach both of a GPU's ways to add them."""
    at = RNG.integers(rows, size=count) * RNG.integers(2, size=count)
    values = RNG.uniform(1, 2, (2, count, inner)).astype("f4")

    def totals(values):
        zeros = np.broadcast_to(values[:, :1] * 0, (2, rows, inner))
        return [changed(each.at, zeros, S[:, at], values) for each in (np.add, np.maximum)]

    found = client.run(totals, values)
    np.testing.assert_array_equal(found, np.float32(totals(values.astype("f8"))))
    np.testing.assert_array_equal(found, client.run(totals, values))


def test_only_the_last_of_repeated_writes_has_a_gradient(client):
    def total(x, v):
        return np.sum(written(x.copy(), [1, 0, 1], np.sqrt(v)))

    found = client.run(grad(total, (0, 1)), np.ones(3), np.array([0.0, 4, 1]))
    np.testing.assert_array_equal(found, [[0, 0, 1], [0, 0.25, 0.5]])


def test_an_element_that_is_not_picked_has_a_gradient_of_zero(client):
    x = np.array([[0.0, -1], [4, 1], [np.nan, 0]])

    def total(x):
        return np.sum(np.sqrt(x)[[1, 1]]) + np.sum(np.log(x)[[1, 0], [1, 0]][:1])

    np.testing.assert_array_equal(client.run(grad(total), x), [[0, 0], [0.5, 2], [0, 0]])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, i: x[i, 0], "index 4 is out of range for axis 0, whose length is 4"),
        (lambda x, i: x[0, i], "index 3 is out of range for axis 1, whose length is 3"),
        (lambda x, i: x[-i - 1], "index -5 is out of range for axis 0"),
        (lambda x, i: written(x.copy(), i, 0), "index 4 is out"),
        (lambda x, i: np.bincount(i - 1, minlength=9), "label -1 is out of range for 9 bins"),
        (lambda x, i: np.add.reduceat(x.ravel(), i[::-1]), "must not decrease"),
    ],
)
def test_the_first_bad_traced_index_is_reported(client, function, words):
    with client.put(np.array([0, 3, 4, 9])) as i, pytest.raises(InvalidArgumentError, match=words):
        client.run(function, M, i)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x[[0, 4]], IndexError, "index 4 is out of range for axis 0"),
        (lambda x: np.take(x, [-13]), IndexError, "index -13"),
        (lambda x: x[[0.5]], IndexError, "integers"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        (lambda x: x[[True, False]], IndexError, "does not match"),
        (lambda x: written(x, [0, 1], x), ValueError, "does not broadcast"),
        (lambda x: x[x > 0], TraceError, "np.where"),
        (lambda x: x[x > 0].mean(), TraceError, "np.where"),
        (lambda x: written(x, x > 0, x[x > 1]), TraceError, "np.where"),
        (lambda x: written(x, x > 0, x[0]), TraceError, "np.where"),
        (lambda x: x[np.argmax(x) :], TraceError, "np.arange"),
        (lambda x: np.extract(x > 0, x), TraceError, "np.where"),
        (lambda x: np.bincount(np.argmax(x, 1)), TraceError, "minlength"),
    ],
)
def test_what_cannot_be_traced_says_why(client, function, error, words):
    with pytest.raises(error, match=words):
        client.run(function, M)


def test_a_loop_of_look_ups_costs_what_it_touches():
    def work(turns):
        def total(table):
            return sum(table[np.argmax(table[turn])][0] for turn in range(turns))

        return job_of(grad(total), np.zeros((100_000, 4))).work

    assert work(40) < 1.2 * work(2)
