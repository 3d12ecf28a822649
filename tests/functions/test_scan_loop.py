"""`functions.scan`, against the Python loop that it stands for."""

import numpy as np
import pytest

from function_checks import assert_same, check_function
from gradserve import InvalidArgumentError, TraceError, grad, hessian, jacobian, vmap
from gradserve.functions import scan
from traced_jobs import job_of

RNG = np.random.default_rng(0)
XS, W, H = RNG.normal(size=(6, 3)), RNG.normal(size=(3, 3)) / 2, RNG.normal(size=3)


def network(xs, w, h, reverse=False):
    return scan(lambda h, x: (np.tanh(h @ w + x), h * x), h, xs, reverse)


def with_trees(xs, w, h):
    def step(carry, x):
        level = carry["level"] * np.exp(-(x["rate"] ** 2)) + x["rows"][0] * w[0]
        new = {"level": level, "count": carry["count"] + 1, "total": carry["total"] + level.sum()}
        return new, (level[0] > 0, {"scaled": level / new["count"]}, None)

    return scan(step, {"level": h, "count": 0, "total": 0}, {"rate": xs[:, 0], "rows": [xs]})


def nested(xs, w, h):
    def outer(h, x):
        return scan(lambda c, row: (np.tanh(c * row + x), c.sum()), h, w, True)

    return scan(outer, h, xs)


def passing_along(xs, w, h):
    """A tangent reaches each carry one turn later than the one before."""
    return scan(lambda c, x: ((c[1], c[2] * x, np.tanh(w[0])), c[0]), (np.ones(3),) * 3, XS)


def writing(xs, w, h):
    def step(h, x):
        h[1:] += h[:-1] * x[0]
        return h, h

    return scan(step, h, xs)


CASES = {
    "a network": (network, XS, W, H),
    "in reverse": (lambda *x: network(*x, reverse=True), XS, W, H),
    "trees and integers": (with_trees, XS, W, H),
    "nested": (nested, XS[:3], W, H),
    "carries that pass a value along": (passing_along, XS, W, H),
    "a step that writes": (writing, XS, W, H),
    "no xs": (lambda h: scan(lambda c, _: (np.tanh(c) * h, c), h, None, length=4), H),
    "no carry": (lambda xs, w: scan(lambda _, x: (None, np.exp(x @ w)), None, xs), XS, W),
    "no turns": (lambda xs, w, h: network(xs[:0], w, h), XS, W, H),
    "complex": (lambda z: scan(lambda c, x: (c * x + 1j, c), 1.0, z)[0], XS[:, 0] + 1j * XS[:, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_against_plain_arrays(client, name):
    check_function(client, *CASES[name])


def test_on_plain_arrays_it_is_the_loop():
    last, ys = scan(lambda c, x: (c + x, c * x), 1, np.array([2, 3, 4]), reverse=True)
    assert (last, ys.tolist()) == (10, [16, 15, 4])


@pytest.mark.parametrize(("turns", "reverse"), [(36, False), (41, False), (41, True)])
def test_a_loop_whose_backward_goes_in_blocks(client, turns, reverse):
    xs, w, h = RNG.normal(size=(turns, 300)), RNG.uniform(0.5, 1, 300), RNG.normal(size=300)

    def function(xs, w, h):
        return scan(lambda h, x: (np.tanh(h * w + x / 4), np.sum(h * x)), h, xs, reverse)

    check_function(client, function, xs, w, h)


def test_the_body_is_traced_once_and_the_backwards_memory_grows_as_a_root():
    calls = []

    def loss(w, xs):
        def step(h, x):
            calls.append(x)
            return np.tanh(h * w + x), None

        return np.sum(scan(step, w, xs)[0])

    few, many = (
        job_of(grad(loss), np.ones(1000), np.ones((turns, 1000))) for turns in (103, 10_007)
    )
    assert len(calls) == 2
    assert many.scratch_bytes < 12 * few.scratch_bytes
    assert many.scratch_bytes < 10_007 * 8000 / 25


def test_transformations_around_a_loop_and_inside_it(client):
    def newton(target):
        def cost(x):
            return x**4 / 4 - target * x

        return scan(lambda x, _: (x - grad(cost)(x) / hessian(cost)(x), None), 2.0, None, length=9)[
            0
        ]

    np.testing.assert_allclose(client.run(vmap(newton), np.array([8.0, 27])), [2, 3])
    np.testing.assert_allclose(client.run(jacobian(newton), 27.0), 1 / 27)
    squares = client.run(
        hessian(lambda x: scan(lambda c, v: (c * v, None), 1.0, x)[0]), H * [1, 0, 1]
    )
    np.testing.assert_allclose(squares, [[0, H[2], 0], [H[2], 0, H[0]], [0, H[0], 0]])


def test_a_carry_that_starts_as_a_number_takes_the_dtype_of_the_data(client):
    x = np.full(3000, 0.1, "f4")
    for start in (0, 0.0):
        found = client.run(lambda x, c=start: scan(lambda c, v: (c + v, c), c, x[:3]), x)
        assert_same(found, [np.asarray(x[:3].sum()), np.array([0, 0.1, 0.2], "f4")])
    # The terms of a shared value's gradient are added in float64.
    slope = client.grad(lambda w: scan(lambda c, v: (c + w * v, None), 0.0, x)[0])(np.float32(1))
    assert slope == np.float32(3000 * float(x[0]))


def test_what_a_step_did_not_select_adds_exactly_0(client):
    def total(x):
        return scan(lambda c, v: (c + np.where(v > 0, np.sqrt(v), 0), None), 0.0, x)[0]

    assert client.grad(total)(np.array([0.0, 4, -1])).tolist() == [0, 0.25, 0]


@pytest.mark.parametrize("turns", [5, 900])
def test_ys_that_are_used_beside_a_selection_and_a_look_up(client, turns):
    x, codes = np.resize([0.0, 4, -1], turns), np.arange(turns) % 4

    def total(x, table):
        def step(c, row):
            v, code = row
            c = np.maximum(c / 2 + np.where(v > 0, np.sqrt(v), 0), 0) + table[code] * (c > -1)
            return c, c

        return np.sum(scan(step, 0.0, (x, codes))[1])

    # Each turn's input reaches its own y, and half as much of each later one.
    reach = 2 - 0.5 ** np.arange(turns)[::-1]
    slopes, entries = client.grad(total, (0, 1))(x, np.ones(4))
    np.testing.assert_allclose(slopes, reach * (x > 0) / 4)
    np.testing.assert_allclose(entries, np.bincount(codes, reach))


def embedded(table, codes):
    def step(h, code):
        h = np.tanh(h + table[code] * table[code // 2, 0])
        return h, h[0]

    last, ys = scan(step, np.zeros(table.shape[1], table.dtype), codes)
    return np.sum(last) + np.sum(ys**2)


@pytest.mark.parametrize(("turns", "width"), [(5, 3), (41, 300), (60, 3)])
def test_look_ups_in_a_large_table(client, turns, width):
    check_function(client, embedded, RNG.normal(size=(50, width)) / 2, RNG.integers(0, 9, turns))


def test_a_turns_look_up_does_not_cost_the_whole_table():
    table, codes = np.ones((100_000, 8), "f4"), np.arange(900)
    job = job_of(lambda table: embedded(table, codes), table, wrt=[0])
    assert job.work < 50 * table.size


@pytest.mark.parametrize(
    ("step", "init", "xs", "words"),
    [
        (lambda c, x: c + x, H, XS, "must return a pair"),
        (lambda c, x: (c + x, c), 0.0, XS, r"must keep its shape.*float64\[3\]"),
        (lambda c, x: ({"h": c}, c), (H, H), XS, "must be a tree like"),
        (lambda c, x: (c, c), H, (XS, W), "one number of turns"),
        (lambda c, x: (c, c), H, [1.0, 2.0], "pass np.array"),
        (lambda c, x: (c, c), H, None, "neither xs nor a length"),
    ],
)
def test_mistakes_are_named(client, step, init, xs, words):
    with pytest.raises((TraceError, InvalidArgumentError), match=words):
        client.run(lambda: scan(step, init, xs))
