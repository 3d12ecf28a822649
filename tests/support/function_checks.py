"""Holds a traced function to the same function on plain arrays, where NumPy or SciPy computes it.

A case is a function and its arguments. Each array among those is traced, and each floating one is
differentiated. Keep the arguments away from corners and ties, since derivatives are compared with
central differences.
"""

import numpy as np
import optree

from gradserve import grad, jvp, vmap

STEP = 1e-4


def results_of(function, *arguments):
    # Copies, since the function may write into its arguments.
    return [np.asarray(x) for x in optree.tree_leaves(function(*map(np.copy, arguments)))]


def assert_same(found, expected, tolerance=1e-11):
    """The shapes and dtypes must be equal too."""
    for one, other in zip(optree.tree_leaves(found), expected, strict=True):
        if other.dtype.kind in "fc":
            allowed = max(tolerance, 16 * float(np.finfo(other.dtype).eps))
            np.testing.assert_allclose(one, other, allowed, allowed / 100, strict=True)
        else:
            np.testing.assert_array_equal(one, other, strict=True)


def check_function(client, function, *arguments):
    """Checks the values, vmap, and the first and second derivatives, in one request."""
    rng, arguments = np.random.default_rng(0), [np.asarray(each) for each in arguments]
    expected = results_of(function, *arguments)
    weights = [_like(rng, each) for each in expected]
    varying = [n for n, x in enumerate(arguments) if x.dtype in (np.float64, np.complex128)]
    varying *= any(each.dtype.kind in "fc" for each in expected)
    ways = [_like(rng, arguments[n]) * np.fmin(np.abs(arguments[n]) + 0.1, 1) for n in varying]

    def moved(by):
        found = {n: arguments[n] + by * way for n, way in zip(varying, ways, strict=True)}
        return [np.asarray(found.get(*pair)) for pair in enumerate(arguments)]

    def leaves(*given):
        return optree.tree_leaves(function(*[each.copy() for each in given]))

    def score(*given):
        terms = zip(leaves(*given), expected, weights, strict=True)
        total = sum(np.sum(np.where(np.isfinite(at), x, 0) * w) for x, at, w in terms)
        return total.real if total.dtype.kind == "c" else total

    def everything(given, batch):
        found = [leaves(*given), vmap(leaves)(*batch)]
        if not varying:
            return found

        def of_varying(*some):
            by_place = dict(zip(varying, some, strict=True))
            return score(*(by_place.get(*pair) for pair in enumerate(given)))

        gradient = grad(of_varying, tuple(range(len(varying))))
        return [*found, *jvp(gradient, [given[n] for n in varying], ways)]

    rows = [arguments, moved(STEP)]
    batch = [np.stack(each) for each in zip(*rows, strict=True)]
    values, stacked, *derivatives = client.run(everything, arguments, batch)
    assert_same(values, expected)
    looped = zip(*(results_of(function, *row) for row in rows), strict=True)
    assert_same(stacked, [np.stack(each) for each in looped])
    if not varying:
        return
    far_down, down, here, up, far_up = (score(*moved(n * STEP)) for n in range(-2, 3))
    slope = (8 * (up - down) - (far_up - far_down)) / (12 * STEP)
    curvature = (16 * (up + down) - (far_up + far_down) - 30 * here) / (12 * STEP**2)
    size = sum(np.abs(x[np.isfinite(x)] * 1.0).sum() for x in expected) + 1e-3
    for found, wanted, noise in zip(derivatives, (slope, curvature), (1e-9, 1e-5), strict=True):
        along = sum(np.vdot(way, each).real for way, each in zip(ways, found, strict=True))
        np.testing.assert_allclose(along, wanted, 1e-6, noise * size)


def _like(rng, array):
    real, imaginary = rng.uniform(0.5, 1.5, (2, *array.shape)) * rng.choice([-1, 1], array.shape)
    return np.asarray(real + 1j * imaginary if array.dtype.kind == "c" else real)
