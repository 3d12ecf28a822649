"""Gradients by textbook formulas in extended precision. None of them is the kernels' method."""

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
