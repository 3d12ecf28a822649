"""What the tests of tracing share with those of the adapters and of the cluster."""

import math

import numpy as np

from gradserve import functions

RNG = np.random.default_rng(0)
X, Y, ROW = RNG.normal(size=(3, 4)), RNG.uniform(0.5, 2, (3, 4)), RNG.normal(size=4)


def accumulating(x, y):
    total, same = np.zeros_like(x), x.copy()
    alias = total
    for row in y:
        total += x * row
    same[1, ::2] = y[0, :2]
    same[0] = 7
    return alias * same


def through_views(x, y):
    z, scalar = x * y, np.zeros_like(x[0, 0, ...])
    column, same = z[:, 1], z.astype("f8", copy=False)
    z[1:] += y[:-1]
    column[::2] *= x[0, :2]
    same[0] = z[2]
    scalar[...] = column[1]
    return z * column[:, None] + scalar


def reusing_a_buffer(x, y):
    weights, total = np.ones(4), 0
    for _ in range(2):
        total = total + x * weights + y * np.broadcast_to(weights, (3, 4))
        weights *= 3
    return total * y


CASES = {
    "operators": lambda x, y: (-x + 2) * y / (1 - y * 9) - +(y**x) + 2**x + abs(x) ** 3,
    "functions": lambda x, y: np.exp(x) * np.expm1(x) + np.log(y) * np.log1p(y) + np.sqrt(y),
    "more functions": lambda x, y: np.tanh(x) + np.square(x) * np.log2(y) + np.log10(y),
    "logaddexp": lambda x, y: np.logaddexp(x, y) + np.logaddexp(x, x) + np.logaddexp(0, 800 * y),
    "extremes": lambda x, y: np.maximum(x, y - 1) * np.minimum(0.3, x),
    "clip": lambda x, y: x.clip(-0.5, 0.5) + np.clip(y, x, None) + np.clip(x, min=y - 2, max=y - 1),
    "masks": lambda x, y: np.where((x > 0) & ~(y <= 1) | (x == y), x, 2 * y) + (x < 0) * y,
    "a mask's sum": lambda x, y: x / np.sum(y >= 1) + np.where(ROW > 0, x, y) * np.mean(x != 0),
    "constants": lambda x, y: ROW * x + [1, 2, 3, 4] * y + np.arange(4, dtype="u1") * x,
    "long integers": lambda x, y: x * 10**20 / 2**64 + np.clip(y, None, 2**63) + (y > -(2**70)),
    "reductions": lambda x, y: x.sum(0) * y.mean() + np.prod(x, axis=0) + x.max() - np.amin(y, 0),
    "keepdims": lambda x, y: x / np.sum(y, (-1,), keepdims=True) + np.sum(x, axis=()),
    "spread": lambda x, y: x.var(1, ddof=1) + np.std(y),
    "scans": lambda x, y: np.cumprod(x, axis=1) * y.cumsum(0) + np.cumsum(x).reshape(3, -1),
    "norms": lambda x, y: np.linalg.norm(x, axis=0) + np.linalg.norm(y) * np.linalg.norm(x, 3, 0),
    "matrix norms": lambda x, y: sum(np.linalg.norm(x * y, n) for n in ("fro", 1, -1, np.inf)),
    "vector norms": lambda x, y: sum(np.linalg.vector_norm(x * y, ord=n) for n in (0, -2, -np.inf)),
    "products": lambda x, y: x @ y.T @ x @ ROW + np.dot(ROW, y.T) + x[0].dot(y[1]),
    "stacks": lambda x, y: (
        (x.reshape(2, 1, 2, 3) @ y.reshape(2, 3, 2)) * (x[0, :3] @ y.reshape(2, 3, 2))
    ),
    "views": lambda x, y: x.T[::-2, None, 1:] * np.flip(y, 1).transpose(1, 0)[:2, 0, ..., None],
    "axes": lambda x, y: np.moveaxis(np.expand_dims(x, 1), 0, -1).squeeze() * y.swapaxes(0, 1),
    "joining": lambda x, y: np.concatenate([np.diff(x), np.ones_like(y[:, :1]), y], 1).ravel(),
    "stacking": lambda x, y: np.stack([x, y], -1) * np.broadcast_to(y[..., None], (5, 3, 4, 2)),
    "complex": lambda x, y: (
        np.abs(np.exp(x * 1j + 0.5) * y + np.sqrt(x + 2j)) + np.linalg.norm(x + 1j)
    ),
    "through views": through_views,
    "in place": accumulating,
    "a buffer that changes": reusing_a_buffer,
    "own scans": lambda x, y: (
        functions.cumprod(x, 1, exclusive=True)
        * functions.cumsum(y, 0, exclusive=True, reverse=True)
    ),
    "own functions": lambda x, y: (
        functions.softmax(x, 0) * functions.sigmoid(y) + functions.logsumexp(x * y, 0)
    ),
    "topk": lambda x, y: math.prod(functions.topk(x, 2)) + functions.topk(y, 2, largest=False)[0],
    "set_value": lambda x, y: functions.set_value(x, np.s_[::-2, 1:], y[0, 1:]) * x,
    "a long integer set": lambda x, y: functions.set_value(x, 0, 10**20) / 2**66 * y,
    "a mask set": lambda x, y: functions.set_value(x > 9, np.s_[:2], (y * (x > 0) / 4)[:2]) * x,
    "a result's dtype": lambda x, y: np.mean(9 * y, 0, int) * x + np.sum(x, 0, bool) * y,
    "flat scans": lambda x, y: functions.cumsum(x, None, reverse=True) * y.ravel(),
    "one unused": lambda x, y: x,
}


def book(shift, hazard, cash):
    return np.sum(np.cumprod(1 - hazard * np.exp(shift), axis=1) * cash)


HAZARD, CASH = np.array([[0.5, 0.5], [1, 0.25]], "f4"), np.array([[8, 16], [32, 64]], "f4")
# With e = exp(shift): 8 (1 - e/2) + 16 (1 - e/2)^2 + 32 (1 - e) + 64 (1 - e) (1 - e/4), at e = 1.
BOOK, BY_SHIFT, BY_CASH = 8, -4 - 8 - 32 - 48, [[0.5, 0.25], [0, 0]]


def differences(function, arguments, place, weights):
    def at(index, shift):
        moved = [each.copy() for each in arguments]
        moved[place][index] += shift
        return np.sum(function(*moved) * weights)

    shape = arguments[place].shape
    return np.reshape([(at(i, 1e-6) - at(i, -1e-6)) / 2e-6 for i in np.ndindex(shape)], shape)


def aliased(s):
    """3 s^2 for a scalar and 9 s^2 for an array. At 2, each equals its own slope."""
    old = s
    s *= 3
    return old * s
