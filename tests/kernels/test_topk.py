"""topk's gradient through a real server."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from accuracy import FLOATS, INTEGERS
from problems import check_topk
from servers import assert_problem, gradients, post

PICK = {"x_shape": [5], "indices": [3, 1, 0], "out_grad": np.array([10, 20, 30], "float32")}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (PICK, [30, 20, 0, 10, 0]),
        (PICK | {"k": 3, "largest": False, "sorted": False, "out": [0] * 3}, [30, 20, 0, 10, 0]),
        (PICK | {"x_shape": None, "x": [0] * 4}, [30, 20, 0, 10]),
        ({"x_shape": [2], "indices": [], "out_grad": []}, [0, 0]),
        ({"x_shape": [], "indices": 0, "out_grad": 7}, 7),
    ],
)
def test_known_values(http, arguments, expected):
    assert gradients(post(http, "topk", arguments))["x_grad"].tolist() == expected


@given(shape=array_shapes(max_dims=4, min_side=0, max_side=9), data=st.data())
def test_random_cases(client, shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    k = data.draw(st.integers(0, shape[axis]))
    dtypes = data.draw(st.tuples(st.sampled_from(FLOATS + INTEGERS), st.sampled_from(INTEGERS)))
    check_topk(client, np.random.default_rng(k), shape, axis, k, *dtypes)


@pytest.mark.parametrize(
    ("change", "field", "says"),
    [
        ({"indices": [0, 1, 5]}, "indices", "indices[2] is 5"),
        ({"indices": [0, -1, 1]}, "indices", "from 0 to 4"),
        ({"indices": [1, 2, 1]}, "indices", "holds 1 twice"),
        ({"indices": [0, 1.5, 2]}, "indices", "fraction"),
        ({"indices": np.zeros(3)}, "indices", "'float64'"),
        ({"indices": [True, False, True]}, "indices", "mask"),
        ({"x_shape": [2]}, "indices", "as long or shorter"),
        ({"x_shape": [1, 5]}, "indices", "[1, 5]"),
        ({"indices": [0, 1]}, "out_grad", "[2]"),
        ({"k": 2}, "k", "must be 3"),
        ({"out_grad": np.zeros(3, "complex64")}, "out_grad", "'complex64'"),
    ],
)
def test_invalid_arguments(http, change, field, says):
    assert_problem(post(http, "topk", PICK | change), 422, "invalid_argument", field, says)
