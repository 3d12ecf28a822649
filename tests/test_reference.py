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
