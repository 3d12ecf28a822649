"""Random problems for each family. Each is solved by `on`, a client or the kernels, and checked."""

import math

import numpy as np

import reference
from accuracy import assert_right, assert_same_bits, factors, normal, on_host


def unchanged(array):
    return array


def out_shape(shape, axes, keepdim=False):
    axes = range(len(shape)) if axes is None else [axis % max(1, len(shape)) for axis in axes]
    return [1 if n in axes else size for n, size in enumerate(shape) if keepdim or n not in axes]


def reduction_inputs(rng, op, shape, axes, dtype, zeros=False, keepdim=False):
    out_grad = normal(rng, out_shape(shape, axes, keepdim), dtype)
    length = math.prod(shape) // max(1, out_grad.size)
    if op == "prod":
        return factors(rng, shape, dtype, length, zeros), out_grad
    x = rng.standard_normal(shape) * (rng.random(shape) > zeros / (length + 1))
    # Coarse values, so that there are ties.
    coarse = op in ("max", "amax", "min", "amin") or rng.random() < 0.3
    return np.asarray(np.round(2 * x) + (not zeros) / 2 if coarse else x).astype(dtype), out_grad


def check_reduction(on, op, x, out_grad, axes, place=unchanged, **options):
    def solve():
        if op in ("sum", "mean"):
            return getattr(on, f"{op}_grad")(place(out_grad), x_shape=x.shape, axis=axes)
        return getattr(on, f"{op}_grad")(place(x), place(out_grad), axis=axes, **options)

    got = on_host(solve())
    assert_right(got, reference.reduction(op, x, out_grad, axes, **options), x.dtype)
    assert_same_bits(solve(), got)


def check_topk(on, rng, shape, axis, k, dtype, index_dtype, place=unchanged):
    indices = np.argsort(rng.random(shape), axis).take(range(k), axis).astype(index_dtype)
    out_grad = normal(rng, indices.shape, dtype)
    got = on.topk_grad(place(indices), place(out_grad), x_shape=shape, axis=axis)
    assert_same_bits(got, reference.topk(indices, out_grad, shape, axis))


def check_set_value(on, rng, shape, index, value_shape, dtype, place=unchanged):
    out_grad = normal(rng, shape, dtype)
    x_grad, value_grad = on.set_value_grad(place(out_grad), index, value_shape=value_shape)
    exact_x_grad, exact_value_grad = reference.set_value(out_grad, index, value_shape)
    assert_same_bits(x_grad, exact_x_grad)
    assert_right(value_grad, exact_value_grad, dtype)
    absent, again = on.set_value_grad(
        place(out_grad), index, value_shape=value_shape, wrt=["value"]
    )
    assert absent is None
    assert_same_bits(again, on_host(value_grad))
