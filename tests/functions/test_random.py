"""Random numbers, relu and stop_gradient."""

import ml_dtypes
import numpy as np
import pytest
import scipy.stats

from function_checks import check_function
from gradserve import InvalidArgumentError, grad, vmap
from gradserve.functions import normal, relu, stop_gradient, uniform
from gradserve.tracing.values import Traced
from gradserve_core.primitives.elementwise_random import philox

X = np.array([-1.5, 0.5, 2.0])
CASES = {
    "relu": (relu, X),
    "noise": (lambda x, seed: x * normal(seed, (2, 3)) + uniform((seed, 7), 3), X, np.int32(5)),
}


@pytest.mark.parametrize("name", CASES)
def test_against_plain_arrays(client, name):
    check_function(client, *CASES[name])


@pytest.mark.parametrize(
    "words",
    [
        "0 0 0 0 0 0 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff " * 6 + "408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ],
)
def test_philox_gives_random123s_known_answers(words):
    """The words are a counter of four, a key of two, and the four results."""
    numbers = np.array([[int(word, 16)] for word in words.split()])
    np.testing.assert_array_equal(philox(numbers[:4], numbers[4:6]), numbers[6:])


def test_the_first_number_of_seed_0_is_made_of_those_bits(client):
    assert client.run(lambda: uniform(0)) == (0xE169C58D_6627E8D5 >> 11) / 2**53


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_server_has_the_stream_of_plain_arrays(client, dtype):
    draws = [(3, ()), (-1, (0, 4)), (2**64 - 2, (7, 1, 90)), ([1, 2], 130_000), (np.uint8(9), 701)]
    for function, tolerance in (uniform, 0), (normal, 8 * float(ml_dtypes.finfo(dtype).eps)):
        found = client.run(lambda f=function: [f(*each, dtype) for each in draws])
        for one, each in zip(found, draws, strict=True):
            other = function(*each, dtype)
            assert (one.shape, one.dtype) == (other.shape, dtype)
            np.testing.assert_allclose(one.astype("f8"), other.astype("f8"), tolerance)
            assert function is normal or ((one >= 0) & (one < 1)).all()


def test_draws_have_their_distribution_and_are_unrelated():
    count = 100_000
    assert scipy.stats.kstest(uniform(1, count), "uniform").pvalue > 0.01
    assert scipy.stats.kstest(normal(1, count), "norm").pvalue > 0.01
    rows = [normal(seed, count) for seed in (1, 2, 2**32 + 1, (1, 2), (2, 1), (1, 0))]
    rows += [uniform(1, count), rows[0] ** 2, np.roll(rows[0], 1)]
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4 / count**0.5


def test_vmap_over_seeds_and_a_longer_draw_begin_alike(client):
    found = client.run(vmap(lambda seed: uniform(seed, (2, 3))), np.arange(4))
    np.testing.assert_array_equal(found.reshape(4, 6), [uniform(n, 50)[:6] for n in range(4)])


def test_a_constant_seed_in_a_trace_gives_a_traced_value(client):
    assert client.run(lambda: np.array(isinstance(normal(4, (5, 2)), Traced)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.0, 3), "must be an integer"),
        ((2**64, 3), "64 bits"),
        ((np.arange(17), 3), "use vmap"),
        ((1, -3), "negative"),
        ((1, 3, int), "real floats"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        normal(*arguments)


def test_a_shape_of_too_many_axes_is_refused(client):
    with pytest.raises(InvalidArgumentError, match="axes"):
        client.run(lambda: normal(1, (1,) * 17))


def test_relu_has_slope_0_at_0_and_keeps_nan(client):
    x = np.array([-1, 0, 2, np.nan], "f4")
    value, slope = client.run(lambda x: (relu(x), grad(lambda x: relu(x).sum())(x)), x)
    np.testing.assert_array_equal(value, np.maximum(x, 0), strict=True)
    assert slope[:3].tolist() == [0, 0, 1]


def test_stop_gradient_holds_a_tree_constant_at_every_order(client):
    def function(x):
        held = stop_gradient({"x": x, "rest": [x * 2, 3.0, None]})
        return x * x * held["x"] + held["rest"][0] * held["rest"][1]

    found = client.run(lambda x: (function(x), grad(function)(x), grad(grad(function))(x)), X[2])
    assert (function(X[2]), *found) == (20, 20, 8, 4)
