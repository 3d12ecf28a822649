"""cumprod's gradient through a real server."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import reference
from accuracy import COMPLEX, DTYPES, FLOATS, assert_near, assert_right, factors, normal
from regimes import cumprod_problems

KNOWN = {
    "one zero": ("float32", [3, 0, 5, 2], [1, 1, 1, 1], [1, 48, 0, 0]),
    "prefix underflows": ("float32", [1e-25, 1e-25, 7], [1, 1, 1], [1, 8e-25, 0]),
    "only the forward overflows": ("float32", [1e20, 1e20], [1, 1], [1e20, 1e20]),
    "only the double forward overflows": ("float64", [1e200, 1e200], [1, 1], [1e200, 1e200]),
    "suffix overflows": (
        "float32",
        [1e-30, 1e-30, 1e30, 1e30],
        [0, 0, 0, 1],
        [1e30, 1e30, 1e-30, 1e-30],
    ),
    "scaled half loss": ("float16", [1e-4, 1e-4, 0.5], [0, 0, 1024], [0.0512, 0.0512, 1.024e-5]),
    "the gradient overflows": ("float32", [2] * 1500, [1] * 1500, [np.inf] * 1500),
    "the forward wraps": ("int32", [70000, 70000], [1, 1], [70001, 70000]),
    "the gradient wraps": ("int32", [70000] * 3, [0, 0, 1], [70000**2 - 2**32] * 3),
    "conjugate": ("complex128", [1 + 2j, 3 - 1j], [1j, 2], [6 + 3j, 2 - 4j]),
    "0-d": ("float32", 5, 3, 3),
    "empty": ("float32", [[], [], []], [[], [], []], [[], [], []]),
}


@pytest.mark.parametrize(("dtype", "x", "out_grad", "expected"), KNOWN.values(), ids=KNOWN)
def test_known_values(client, dtype, x, out_grad, expected):
    assert_near(client.cumprod_grad(np.array(x, dtype), out_grad, axis=-1), expected, dtype)


def test_exclusive_with_a_zero(client):
    got = client.cumprod_grad([2, 0, 3, 5], [1, 10, 100, 1000], dim=0, exclusive=True)
    assert got.tolist() == [10, 6200, 0, 0]


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
@pytest.mark.parametrize("shape", [(1502,), (1502, 40), (150_000,)])
def test_a_zero_wins_over_a_product_past_float64(client, dtype, shape):
    x, ones, first = np.full(shape, 2, dtype), np.ones(shape, dtype), np.zeros(shape, dtype)
    first[0] = 1
    np.testing.assert_array_equal(client.cumprod_grad(x, first, axis=0), first)
    x[:2] = 0
    np.testing.assert_array_equal(client.cumprod_grad(x, ones, axis=0), first)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_launch_regime(client, dtype):
    rng = np.random.default_rng(1)
    for number, (shape, _) in enumerate(cumprod_problems(dtype)):
        x = factors(rng, shape, dtype, shape[1], zeros=number % 3 == 2)
        out_grad = normal(rng, shape, dtype)
        for reverse in (False, True):
            options = {"axis": 1, "exclusive": (number + reverse) % 2 == 1, "reverse": reverse}
            got = client.cumprod_grad(x, out_grad, **options)
            assert_right(got, reference.cumprod(x, out_grad, **options), dtype)
        assert client.cumprod_grad(x, out_grad, **options).tobytes() == got.tobytes()


@pytest.mark.parametrize(("dtype", "factor"), [("float64", 0.9999), ("complex128", 0.9999j + 0.01)])
@pytest.mark.parametrize("shape", [(400_000,), (200_000, 8)])
def test_equal_factors_do_not_pile_up_equal_rounding_errors(client, dtype, factor, shape):
    x, out_grad = np.full(shape, factor, dtype), np.zeros(shape, dtype)
    out_grad[-1] = 1
    got = client.cumprod_grad(x, out_grad, axis=0)
    assert_right(got, reference.cumprod(x, out_grad, 0), dtype)


def test_enough_long_lanes_to_fill_a_gpu(client):
    rng, shape = np.random.default_rng(5), (1, 700, 256)
    x, out_grad = factors(rng, shape, "float32", 700), normal(rng, shape, "float32")
    got = client.cumprod_grad(x.repeat(100, 0), out_grad.repeat(100, 0), axis=1)
    assert_right(got[:1], reference.cumprod(x, out_grad, 1), "float32")
    assert (got == got[0]).all()


@given(
    shape=array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=12),
    dtype=st.sampled_from(DTYPES),
    flags=st.fixed_dictionaries({"exclusive": st.booleans(), "reverse": st.booleans()}),
    data=st.data(),
)
def test_random_cases(client, shape, dtype, flags, data):
    rank = max(1, len(shape))
    axis = data.draw(st.integers(-rank, rank - 1))
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    x, out_grad = factors(rng, shape, dtype, 4, zeros=True), normal(rng, shape, dtype)
    got = client.cumprod_grad(x, out_grad, axis=axis, **flags)
    assert_right(got, reference.cumprod(x, out_grad, axis, **flags), dtype)


def test_rank_16(client):
    rng, shape = np.random.default_rng(2), (2, 1) * 7 + (3, 2)
    x, out_grad = normal(rng, shape, "float32"), normal(rng, shape, "float32")
    got = client.cumprod_grad(x, out_grad, axis=14)
    assert_right(got, reference.cumprod(x, out_grad, 14), "float32")


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("shape", [(9, 5, 1), (9, 16, 1), (3, 50, 3), (2, 700, 40), (3, 70001, 1)])
def test_a_non_finite_input_stays_in_its_lane(client, poison, shape):
    rng = np.random.default_rng(3)
    x, out_grad = factors(rng, shape, "float32", shape[1]), normal(rng, shape, "float32")
    clean = client.cumprod_grad(x, out_grad, axis=1)
    x[1, 2, 0] = out_grad[1, -1, 0] = poison
    got = client.cumprod_grad(x, out_grad, axis=1)
    assert not np.isfinite(got[1, :, 0]).all()
    got[1, :, 0] = clean[1, :, 0]
    np.testing.assert_array_equal(got, clean)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_converts_and_rounds_to_nearest(client, dtype):
    values = np.arange(2**16, dtype="uint16").view(dtype)
    scale = np.random.default_rng(4).uniform(0.1, 3, values.shape).astype(dtype)
    x = np.stack([np.ones_like(scale), scale], 1)
    out_grad = np.stack([np.zeros_like(values), values], 1)
    got = client.cumprod_grad(x, out_grad, axis=1).astype("float32")
    with np.errstate(all="ignore"):
        product = (values.astype("float32") * scale.astype("float32")).astype(dtype)
    np.testing.assert_array_equal(got[:, 0], product.astype("float32"))
    np.testing.assert_array_equal(got[:, 1], values.astype("float32"))
