"""Arrays that a traced function makes with `gradserve.numpy`, held to NumPy's own run."""

import copy
import pickle
import random

import numpy
import pandas as pd
import pytest
import scipy.linalg
import scipy.special

import gradserve.numpy as np
from function_checks import assert_same, check_function, results_of
from gradserve import TraceError, grad, vmap
from gradserve.functions import scan
from gradserve.tracing.capture import capture_run

V = numpy.array([0.3, -1.2, 0.8])


def computed(v):
    a = 2 * np.eye(3) + np.exp(numpy.ones(3))
    a[0, 1] = v[0]
    b = np.linalg.inv(np.diag([1.0, 2, 4])).T.copy()
    b[2] -= v
    return a @ b


def accumulated(v):
    total = alias = np.zeros(3)
    total += v
    total *= v
    counts, scalar = np.ones(2), np.zeros(())
    np.add.at(counts, [0, 1, 0], v)
    scalar += v[0]
    return alias, counts, scalar, np.exp(v, out=np.empty(3)), np.cumsum(v, out=np.zeros(3))


def through_views(v):
    flat = np.arange(12.0)
    table = flat.reshape(3, 4)
    row, turned, diagonal, before = table[0], table.T[::-1], table.diagonal(), table.copy()
    row[1] = v[0]
    for each, value in zip(table, v, strict=True):
        each[2:] *= value
    table[2, 2] = 5
    return flat, turned, diagonal, before


def looked_up(v):
    table, place = np.array([[1.0, 2], [3, 4], [5, 6]]), np.argmax(v)
    chosen = np.zeros(3)
    chosen[place] = 1
    found = (
        table[place],
        table[place, 1],
        np.take(V, place),
        table.take(place),
        np.asarray(V)[place],
    )
    return *found, chosen * v, table.T.dot(v), table[:, 0].clip(v, None)


def rows_chosen_by_data(v):
    table, other, place = np.ones((3, 3)), np.ones((3, 3)), np.argmax(v)
    table[place] += v
    row, (whole, _) = other[place], np.broadcast_arrays(other, v)
    other += 1
    doubled = row * v
    other[:, 0] = v
    return table, doubled, row, whole


def through_flat(v):
    a, b = np.eye(3), np.outer(v, v)
    elements = a.flat
    a.flat[1:3] = 7
    a.flat[::4] = v[:2]
    b.flat[::4] += 0.5
    c = np.ones(3)
    c @= b
    return a, b, c, sum(elements), np.sum(a, 0, None, np.empty(3))


def beside_a_series(v):
    a = np.ones(3)
    a[0] = v[0]
    return (pd.Series(V) * a).std()


def recurrence(v):
    var = np.empty(20)
    var[0] = v[0]
    for t in range(1, 20):
        var[t] = v[1] + v[2] * var[t - 1]
    return var


def truncated(v):
    whole = np.zeros(3, int)
    whole[:] = 3 * v
    return whole


def inside_a_transformation(v):
    def inner(x):
        out = np.zeros(2)
        out[0] = x * v[0]
        return out

    return vmap(inner)(v) if not isinstance(v, np.ndarray) else np.stack([*map(inner, v)])


@pytest.mark.parametrize(
    "function",
    [
        computed,
        accumulated,
        through_views,
        looked_up,
        rows_chosen_by_data,
        through_flat,
        beside_a_series,
        recurrence,
        truncated,
        inside_a_transformation,
    ],
)
def test_against_numpy(client, function):
    check_function(client, function, V)


VIEWS = [
    lambda a: a[1:],
    lambda a: a[::-2],
    lambda a: a[..., ::3],
    lambda a: a[None],
    lambda a: a[-1] if a.ndim > 1 and len(a) else a,
    lambda a: a.T,
    lambda a: a.reshape(-1),
    lambda a: a.reshape(2, -1) if a.size and not a.size % 2 else a,
    lambda a: a.reshape(-1, 3) if a.size and not a.size % 3 else a,
    lambda a: np.swapaxes(a, 0, -1),
    lambda a: np.broadcast_to(a, (2, *a.shape)),
    lambda a: np.diagonal(a) if a.ndim > 1 else a,
    lambda a: a * 2,
    np.asarray,
    copy.copy,
]


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_views_all_see_a_write(client, first):
    def program(x):
        found = []
        for seed in range(first, first + 20):
            rng = random.Random(seed)
            arrays = [np.array(np.arange(24.0).reshape(2, 3, 4), order=rng.choice("CF"))]
            for _ in range(6):
                arrays.append(rng.choice(VIEWS)(rng.choice(arrays)))
            for target in rng.choices([each for each in arrays if each.flags.writeable], k=2):
                target += x * np.arange(target.size).reshape(target.shape)
            found.append(np.concatenate(arrays, None))
        return found

    assert_same(client.run(program, 0.5), results_of(program, 0.5))


def test_until_it_is_written_it_is_a_plain_array(client):
    def program(x):
        a, rng = np.arange(6.0).reshape(3, 2), np.random.default_rng(0)
        rng.shuffle(a)
        rng.random(out=a[0])
        assert isinstance(a, numpy.ndarray)
        assert repr(np.arange(2)) == "array([0, 1])"
        assert type(pickle.loads(pickle.dumps(a))) is numpy.ndarray
        shape, mask = np.array([1, 2]), a > 2
        found = [float(a[0, 0]), a.tolist()[1][1], 1 if a.any() else 2, numpy.ones(shape).sum()]
        found += [a[mask].sum(), V[shape].sum(), pd.DataFrame(a).std().sum()]
        found += [scipy.linalg.norm(a), scipy.special.logsumexp(a), pd.Series(a[0]).mean()]
        found.append((a * a[:2].view(numpy.matrix)).sum())
        a[0, 0] = x
        return np.array(found) * x, a

    assert_same(client.run(program, 0.5), results_of(program, 0.5))


@pytest.mark.parametrize(
    "read",
    [
        lambda a: numpy.asarray(a) * 2,
        lambda a: numpy.array(a, float),
        lambda a: numpy.exp(numpy.array([a, a])),
        lambda a: numpy.ones(3).dot(a),
        lambda a: numpy.ones(3).__setitem__(slice(None), a),
        lambda a: scipy.special.softmax(a),
        lambda a: pd.Series(a).sum(),
        lambda a: numpy.random.default_rng(0).normal(a),
        lambda a: a.tolist(),
        lambda a: a.tobytes(),
        lambda a: float(a[2]),
        lambda a: float(a.flat[0]),
    ],
)
def test_nothing_reads_the_elements_that_a_write_has_outdated(client, read):
    def program(x):
        table = np.ones((2, 3))
        row = table[0]
        table[0, 0] = x
        read(row)

    with pytest.raises((TypeError, ValueError)):
        client.run(program, 0.5)


@pytest.mark.parametrize(
    "share",
    [
        numpy.asarray,
        lambda a: numpy.asarray(a[0])[1:],
        lambda a: pd.DataFrame(a, copy=False),
        lambda a: a.data,
        lambda a: a.view("i8"),
    ],
)
def test_a_write_that_a_plain_alias_would_miss_is_refused(client, share):
    def program(x):
        table = np.ones((2, 3))
        alias = share(table)
        table[0, 0] = x
        return alias

    with pytest.raises(TraceError, match="memory is shared"):
        client.run(program, 0.5)


def test_the_callers_arrays_are_never_written(client):
    kept = []
    returned = client.run(lambda x: kept.append(np.ones(3)) or np.arange(3.0), 0.5)
    for array in (V, kept[0], returned):
        with pytest.raises(TraceError, match="memory is shared"):
            client.run(lambda x, a=array: np.asarray(a).fill(x), 0.5)
    assert type(kept[0] + returned) is numpy.ndarray
    assert client.run(np.dot, kept[0], returned) == 3


def scanning(function):
    return lambda v: scan(lambda carry, x: (carry, function(x)), 0.0, v)


@pytest.mark.parametrize("transformation", [grad, vmap, scanning])
@pytest.mark.parametrize("make", [lambda v: np.zeros(3), np.zeros_like])
@pytest.mark.parametrize("value", [lambda x: x.sum(), lambda x: 1.0])
def test_a_write_from_inside_a_transformation_is_refused(client, transformation, make, value):
    def program(v):
        outer = make(v)

        def inner(x):
            outer[1:] += value(x)
            return x.sum()

        return transformation(inner)(v)

    with pytest.raises(TraceError, match="from outside it"):
        client.run(program, V)


def test_an_array_of_one_number_is_not_sent():
    def program(x):
        big = np.empty(10**5)
        big[0] = x
        return big + np.full(10**5, 2.5) * x + np.concatenate([np.ones(10**5 - 1), [x]])

    graph, _ = capture_run(program, [0.5], False)
    assert sum(each.size for each in graph.inputs.values()) == 1
