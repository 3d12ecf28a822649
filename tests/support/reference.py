"""Gradients by textbook formulas in extended precision. None of them is the kernels' method."""

import math

import numpy as np

from accuracy import Exact, extended


def cumprod(x, out_grad, axis, exclusive=False, reverse=False):
    def as_rows(array):
        return np.moveaxis(np.atleast_1d(array), axis, -1)[..., :: -1 if reverse else 1]

    def restore(rows):
        return np.moveaxis(rows[..., :: -1 if reverse else 1], -1, axis).reshape(x.shape)

    rows, grads = as_rows(x), as_rows(out_grad)
    if exclusive and x.size:
        grads = np.concatenate([grads[..., 1:], np.zeros_like(grads[..., :1])], -1)
    if x.dtype.kind == "i":
        return Exact(restore(_wrapping_cumprod(rows, grads)))
    rows, grads = extended(rows), extended(grads)
    value, size = _by_division(rows.conj(), grads), _by_division(abs(rows), abs(grads))
    return Exact(restore(value), restore(size), rows.shape[-1])


def _by_division(x, grads):
    def tail_sums(factors):
        return np.cumsum((np.cumprod(factors, -1) * grads)[..., ::-1], -1)[..., ::-1]

    # A lane's first zero is the only one with a gradient: the one it would have as a 1.
    first_zero = (x == 0) & (np.cumsum(x == 0, -1) == 1)
    usual = tail_sums(x) / np.where(x == 0, 1, x)
    return np.where(first_zero, tail_sums(np.where(first_zero, 1, x)), usual)


def _wrapping_cumprod(x, grads):
    """Reverse mode over y[i] = y[i - 1] * x[i], with the reach of each step doubling."""
    adjoints, slopes = grads.copy(), np.roll(x, -1, -1)
    reach = 1
    while reach < x.shape[-1]:
        adjoints[..., :-reach] += slopes[..., :-reach] * adjoints[..., reach:]
        slopes[..., :-reach] = slopes[..., :-reach] * slopes[..., reach:]
        reach *= 2
    adjoints[..., 1:] *= np.cumprod(x, -1, x.dtype)[..., :-1]
    return adjoints


def reduction(op, x, out_grad, axis=None, **options):
    """`axis` is None for all axes, or a list."""
    full = np.atleast_1d(x)
    axes = list(range(full.ndim)) if axis is None else [each % full.ndim for each in axis]
    last = range(-len(axes), 0)
    moved = np.moveaxis(full, axes, last)
    if op == "sum" or x.size == 0:
        weights, condition = np.ones((np.size(out_grad), x.size // max(1, np.size(out_grad)))), 0
    else:
        with np.errstate(all="ignore"):
            weights, condition = _WEIGHTS[op](extended(moved).reshape(out_grad.size, -1), **options)
    if x.dtype.kind == "i":
        value = weights.astype(x.dtype) * out_grad.reshape(-1, 1)
    else:
        value = weights * extended(out_grad).reshape(-1, 1)

    def restore(rows):
        return np.moveaxis(rows.reshape(moved.shape), last, axes).reshape(x.shape)

    size = abs(value) * np.where(value == 0, 0, condition)
    return Exact(restore(value), restore(size), weights.shape[1])


def _extremes(keys, ties="split"):
    hits = (keys == keys.max(1, keepdims=True)).astype(keys.dtype)
    return hits / (hits.sum(1, keepdims=True) if ties == "split" else 1), 1


def _products_of_the_others(x):
    padded = np.pad(x, [(0, 0), (1, 1)], constant_values=1)
    ahead, behind = np.cumprod(padded, 1)[:, :-2], np.cumprod(padded[:, ::-1], 1)[:, -3::-1]
    return (ahead * behind).conj(), 1


def _softmax(x):
    gaps = x.max(1, keepdims=True) - x
    return np.exp(-gaps) / np.exp(-gaps).sum(1, keepdims=True), 1 + gaps


def _norm_slopes(x, porder=2, epsilon=0, ties="split"):
    if porder == 0:
        return 0 * x, 0
    if math.isinf(porder):
        return np.sign(x) * _extremes(abs(x) if porder > 0 else -abs(x), ties)[0], 1
    order = np.longdouble(porder)
    norm = (abs(x) ** order).sum(1, keepdims=True) ** (1 / order)
    ratio = abs(x) / (norm + epsilon)
    slopes = np.where((x == 0) | (norm == 0), 0, np.sign(x) * ratio ** (order - 1))
    return slopes, max(abs(porder), 1 / abs(porder)) * (1 + abs(np.log(ratio)))


_WEIGHTS = {
    "mean": lambda x: (np.ones_like(x) / x.shape[1], 1),
    "prod": _products_of_the_others,
    "max": _extremes,
    "amax": _extremes,
    "min": lambda x, **options: _extremes(-x, **options),
    "amin": lambda x, **options: _extremes(-x, **options),
    "logsumexp": _softmax,
    "frobenius_norm": _norm_slopes,
    "p_norm": _norm_slopes,
}


def topk(indices, out_grad, x_shape, axis):
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    x_grad = np.zeros(x_shape, out_grad.dtype)
    x_grad[tuple(places)] = out_grad
    return x_grad


def set_value(out_grad, index, value_shape):
    """Lets NumPy do the assignment, with each of the value's elements replaced by its number."""
    count = math.prod(value_shape)
    source = np.full(out_grad.shape, count)
    source[index] = np.arange(count).reshape(value_shape)
    grads = out_grad if out_grad.dtype.kind == "i" else extended(out_grad)
    sums, sizes = np.zeros(count + 1, grads.dtype), np.zeros(count + 1, np.longdouble)
    np.add.at(sums, source.ravel(), grads.ravel())
    np.add.at(sizes, source.ravel(), abs(grads.ravel()))
    x_grad = np.where(source == count, out_grad, np.zeros_like(out_grad))
    terms = int((source < count).sum()) // max(1, count)
    return x_grad, Exact(sums[:-1].reshape(value_shape), sizes[:-1].reshape(value_shape), terms)
