"""The references themselves, against the definition of a derivative."""

import numpy as np
import pytest

import reference


@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumprod_reference_matches_exact_differences(dtype, exclusive, reverse):
    def loss(x):
        products = np.cumprod(x[::-1] if reverse else x)
        products = np.r_[1, products[:-1]] if exclusive else products
        return (products[::-1] if reverse else products) @ out_grad

    rng = np.random.default_rng(0)
    for x, out_grad in rng.integers(-3, 4, (50, 2, 6)):
        # The loss is linear in each element, so a step of 1 gives the derivative exactly.
        steps = [loss(x + step) - loss(x) for step in np.eye(6, dtype=int)]
        exact = reference.cumprod(x.astype(dtype), out_grad.astype(dtype), 0, exclusive, reverse)
        np.testing.assert_array_equal(exact.value, steps)


def norm(order):
    return lambda x: np.linalg.norm(x, order, axis=1)


FORWARDS = [
    ("sum", {}, lambda x: x.sum(1)),
    ("mean", {}, lambda x: x.mean(1)),
    ("prod", {}, lambda x: x.prod(1)),
    ("max", {}, lambda x: x.max(1)),
    ("amin", {}, lambda x: x.min(1)),
    ("logsumexp", {}, lambda x: np.logaddexp.reduce(x, 1)),
    ("frobenius_norm", {}, norm(2)),
    *(("p_norm", {"porder": p}, norm(p)) for p in (0, 0.5, 1, 3, -2, np.inf, -np.inf)),
]


@pytest.mark.parametrize(("op", "options", "forward"), FORWARDS)
def test_reduction_references_match_central_differences(op, options, forward):
    rng = np.random.default_rng(1)
    x, out_grad = rng.standard_normal((2, 4, 3)), rng.standard_normal((2, 3))
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [np.sum((forward(x + step) - forward(x - step)) * out_grad) / 2e-6 for step in steps]
    exact = reference.reduction(op, x, out_grad, [1], **options)
    np.testing.assert_allclose(exact.value.ravel(), slopes, atol=1e-7)
