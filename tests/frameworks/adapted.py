"""What the three adapters' tests share: calls with their exact gradients, and a small model."""

import numpy as np
import pytest

from gradserve import InvalidArgumentError, functions

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4, 5))
X[0, 1, 2] = X[1, :, 0] = 0
X[2, 0, :2] = 7

# Each has an adapter's call, and the same in NumPy.
CALLS = {
    "cumprod": (
        lambda ops, x: ops.cumprod(x, dim=1, exclusive=True, reverse=True),
        lambda x: functions.cumprod(x, 1, exclusive=True, reverse=True),
    ),
    "plain cumprod": (lambda ops, x: ops.cumprod(x, -1), lambda x: np.cumprod(x, -1)),
    "sum": (lambda ops, x: ops.sum(x, [0, -1]), lambda x: x.sum((0, 2))),
    "mean": (lambda ops, x: ops.mean(x, 1, keepdim=True), lambda x: x.mean(1, keepdims=True)),
    "prod": (lambda ops, x: ops.prod(x, (2, 0)), lambda x: x.prod((0, 2))),
    "max": (lambda ops, x: ops.max(x), np.max),
    "amin": (lambda ops, x: ops.amin(x, axis=0), lambda x: x.min(0)),
    "logsumexp": (lambda ops, x: ops.logsumexp(x, 2), lambda x: np.logaddexp.reduce(x, 2)),
    "frobenius_norm": (
        lambda ops, x: ops.frobenius_norm(x, (1, 2)),
        lambda x: np.linalg.norm(x, axis=(1, 2)),
    ),
    "p_norm": (lambda ops, x: ops.p_norm(x, porder=3), lambda x: np.linalg.norm(x, 3, -1)),
    "topk": (
        lambda ops, x: ops.topk(x[:1], 2, axis=1, largest=False)[0],
        lambda x: np.sort(x[:1], 1)[:, :2],
    ),
    "set_value": (
        lambda ops, x: ops.set_value(x, np.s_[1, None, ..., ::-2], x[0, :1, :3] * 2),
        lambda x: functions.set_value(x, np.s_[1, None, ..., ::-2], x[0, :1, :3] * 2),
    ),
    "a constant value": (
        lambda ops, x: ops.set_value(x, np.s_[::2], 3),
        lambda x: functions.set_value(x, np.s_[::2], 3),
    ),
    "0-d": (
        lambda ops, x: (
            ops.cumprod(ops.prod(x[0, 0, 0], 0), 0) * ops.set_value(x[0, 0, 1], ..., x[0, 0, 2])
        ),
        lambda x: x[0, 0, 0] * x[0, 0, 2],
    ),
}


def exact(name):
    """The result, weights for it, and the gradient of its weighted sum by central differences.

    At ties those give an even split, as the ops do.
    """
    forward = CALLS[name][1]
    out = np.asarray(forward(X))
    weights = np.random.default_rng(1).normal(size=out.shape)
    steps = 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    slopes = [np.sum((forward(X + step) - forward(X - step)) * weights) / 2e-6 for step in steps]
    return out, np.asarray(weights), np.reshape(slopes, X.shape)


def assert_close(found, wanted):
    np.testing.assert_allclose(np.asarray(found), wanted, 1e-6, 1e-6)
    assert np.shape(found) == np.shape(wanted)


def assert_lists_of_tensors_are_refused(ops, x):
    scaled = ops.function(lambda x, weights: x * np.stack(weights))
    for call in (
        lambda: ops.set_value(x, np.s_[:1], [x[0]]),
        lambda: scaled(x, [x]),
        lambda: scaled(x, weights={"first": (x,)}),
    ):
        with pytest.raises(InvalidArgumentError, match="stack them"):
            call()


def book(shift, hazard, cash, scale=1):
    return np.sum(np.cumprod(1 - hazard * np.exp(shift), axis=1) * cash, axis=1) * scale


HAZARD, CASH = np.array([[0.5, 0.5], [1, 0.25]]), np.array([[8.0, 16], [32, 64]])
# At a shift of 0: each row's value, and its slope.
BOOK, BY_SHIFT = np.array([8.0, 0]), np.array([-12.0, -80])

FEATURES, TARGETS = RNG.normal(size=(16, 6)), RNG.normal(size=16)
WEIGHTS = RNG.normal(size=(6, 8)) / 3


def loss(ops, tanh, weights, features, targets):
    """`ops` is an adapter, or the same calls on the framework's own ops."""
    hidden = ops.cumprod(1 + tanh(features @ weights) / 2, 1)
    hidden = ops.set_value(hidden, np.s_[:, ::4], hidden[:, 1:3])
    score = (
        ops.logsumexp(ops.topk(hidden, 3)[0], 1) - ops.amax(hidden, 1) + ops.prod(hidden[:, :3], 1)
    )
    return ops.mean((score - targets) ** 2) + 0.1 * ops.sum(ops.p_norm(weights, 3, 0))


def assert_same_curve(train, ours, native):
    """`train(ops)` gives the loss at each step."""
    found, wanted = train(ours), train(native)
    np.testing.assert_allclose(found, wanted, 1e-8)
    assert wanted[-1] < 0.7 * wanted[0]
