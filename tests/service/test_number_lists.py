"""Long lists of numbers, which the server reads in pieces once their memory is claimed."""

import json
import tracemalloc

import httpx
import msgpack
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from gradserve import InvalidArgumentError
from gradserve_service.codec import number_lists
from gradserve_service.codec.number_lists import JsonList, MsgpackList
from servers import assert_problem, post_to, running_server, tensor

WRITERS = {
    "msgpack": (MsgpackList, msgpack.packb),
    "JSON": (JsonList, lambda value: json.dumps(value, separators=",:").encode()),
    "indented JSON": (JsonList, lambda value: json.dumps(value, indent=1).encode()),
}
each_encoding = pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)


def number_list(writer, value, dtype="f8"):
    kind, write = writer
    return kind("x", msgspec.Raw(write(value)), np.dtype(dtype))


def numpys_reading(value):
    try:
        return np.array(value, "f8")
    except ValueError:
        return None


NESTED = st.recursive(
    st.integers(-40, 300), lambda inner: st.lists(inner, max_size=3), max_leaves=9
)
REGULAR = array_shapes(max_dims=4, min_side=0, max_side=6).map(
    lambda shape: (np.arange(np.prod(shape)).reshape(shape) / 4).tolist()
)


@each_encoding
@settings(max_examples=400)
@given(value=st.lists(NESTED, max_size=3) | REGULAR | st.lists(REGULAR, max_size=2))
def test_a_list_is_read_as_numpy_reads_it(writer, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(number_lists, "PIECE_NUMBERS", 4)
        patch.setattr(number_lists, "PIECE_BYTES", 16)
        if (expected := numpys_reading(value)) is None:
            with pytest.raises(InvalidArgumentError, match="ragged"):
                number_list(writer, value).read()
        else:
            np.testing.assert_array_equal(number_list(writer, value).read(), expected, strict=True)


@each_encoding
@pytest.mark.parametrize(
    ("last", "dtype", "says"),
    [
        ("many", "f8", "'many'"),
        (None, "f8", "None"),
        ({"a": 1}, "f8", "holds"),
        ("1,[2]", "f8", "ragged|holds"),
        ([1] * 5000, "f8", "ragged"),
        (0.5, "i4", "fraction"),
        (1e9, "f2", "out of range"),
    ],
)
def test_a_fault_at_the_far_end_is_named(writer, last, dtype, says):
    with pytest.raises(InvalidArgumentError, match=says) as caught:
        number_list(writer, [1] * 9000 + [last], dtype).read()
    assert caught.value.field == "x"


@each_encoding
def test_long_integers_and_non_finite_numbers_stay_exact(writer):
    assert number_list(writer, [2**62 + 1] * 3000, "i8").read().tolist() == [2**62 + 1] * 3000
    found = number_list(writer, [["NaN", "-Infinity", True]] * 3000).read()
    np.testing.assert_array_equal(found, [[np.nan, -np.inf, 1]] * 3000)


@each_encoding
@pytest.mark.parametrize("row", [-7, 0.1, [[[[[[[[1]]]]]]]], [], [1.5] * 3000])
def test_reading_takes_no_more_than_is_claimed(writer, row):
    numbers = number_list(writer, [row] * (90_000 // (np.size(row) + np.ndim(row))))
    tracemalloc.start()
    try:
        array = numbers.read()
        assert tracemalloc.get_traced_memory()[1] <= array.nbytes + numbers.workspace
    finally:
        tracemalloc.stop()


def test_a_list_is_claimed_before_it_is_read():
    """Its last element is wrong, so a server that had read it would say that instead."""
    with (
        running_server("--device=cpu", "--max-host-bytes=20MiB") as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        numbers = tensor([3_000_001], [1] * 3_000_000 + ["many"], "float64")
        for response in (post_to(http, "/tensors", numbers), http.post("/tensors", json=numbers)):
            assert_problem(response, 413, "too_large", says="max_host_bytes")


def test_long_lists_in_every_place(http):
    rows = np.arange(6000.0).reshape(-1, 2)
    ref = http.post("/tensors", json=tensor([3000, 2], rows.ravel().tolist(), "float64")).json()
    steps = [{"name": "z", "op": "multiply", "x": "kept", "y": "listed"}]
    request = {"inputs": {"kept": ref, "listed": rows.tolist()}, "steps": steps, "output": "z"}
    request |= {"wrt": ["kept"], "out_grad": rows.tolist()}
    reply = http.post("/grad", json=request).json()
    assert reply["out"]["data"] == reply["grads"]["kept"]["data"] == (rows**2).ravel().tolist()
    request["inputs"]["unused"] = [1] * 9000 + [None]
    assert_problem(http.post("/grad", json=request), 422, "invalid_argument", "inputs.unused")


def test_a_million_inputs_are_refused_unread(http):
    request = {"inputs": dict.fromkeys(map(str, range(10**6)), 1), "steps": [], "output": "0"}
    request["wrt"] = []
    for response in (post_to(http, "/grad", request), http.post("/grad", json=request)):
        assert_problem(response, 413, "too_large", "inputs", "393,216")
