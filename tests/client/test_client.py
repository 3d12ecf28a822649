import asyncio
import inspect
import json
import pickle
import socket

import numpy as np
import pytest

import gradserve
import gradserve_kernels
import reference
from accuracy import assert_right, factors, normal
from gradserve import AsyncClient, Client
from servers import pack
from stand_ins import Answer, answering

GRID = np.array([[1, 2, 3], [4, 0, 6]], "float32")
HELD = {
    "Fortran order": np.asfortranarray(GRID),
    "strided": np.repeat(GRID, 2, 1)[:, ::2],
    "reversed": GRID[::-1, ::-1],
    "broadcast": np.broadcast_to(GRID[0], (2, 3)),
    "big-endian": GRID.astype(">f4"),
    "big-endian complex": (GRID * 1j).astype(">c16"),
    "bfloat16": GRID.astype("bfloat16").T,
    "a NumPy scalar": np.float16(3),
    "a buffer": memoryview(GRID),
}


@pytest.mark.parametrize("held", HELD.values(), ids=HELD)
def test_arrays_as_users_hold_them(client, held):
    x = np.asarray(held)
    got = client.cumprod_grad(held, held, axis=np.int64(-1), exclusive=np.False_)
    assert_right(got, reference.cumprod(x, x, -1), x.dtype.name)


@pytest.mark.parametrize(
    ("x", "out_grad", "dtype", "expected"),
    [
        ([2, 3], (1, 10), "float64", [31, 20]),
        (range(2, 4), np.array([1, 10], "int32"), "int32", [31, 20]),
        (np.array([2, 3], "bfloat16"), [1, np.float64(10)], "bfloat16", [31, 20]),
        ([2, 3j], [1, 10], "complex128", [1 - 30j, 20]),
        ([np.array([2]), np.array([3])], [[1], [2**53]], "int64", [[3 * 2**53 + 1], [2**54]]),
    ],
)
def test_lists_take_the_dtype_of_the_array_beside_them(client, x, out_grad, dtype, expected):
    got = client.cumprod_grad(x, out_grad, axis=0)
    assert (got.dtype, got.tolist()) == (dtype, expected)


@pytest.mark.parametrize("length", [3, 300_000])
def test_results_are_writable_and_independent(client, length):
    ones = np.ones(length)
    first, second = (client.cumprod_grad(ones, ones, axis=0) for _ in range(2))
    assert first.flags.aligned
    first[:] = 0
    np.testing.assert_array_equal(second, np.arange(length, 0, -1))


def test_async_calls_each_get_their_own_answer(server):
    rng = np.random.default_rng(0)
    cases = [
        (factors(rng, length, "float32", length), normal(rng, length, "float32"))
        for length in (5, 200_000, 64, 1000, 150_000)
    ]

    async def main():
        async with AsyncClient(server.url) as client:
            assert "cumprod" in (await client.info())["ops"]
            with pytest.raises(gradserve.InvalidArgumentError):
                await client.cumprod_grad([1], [1], axis=2)
            return await asyncio.gather(*(client.cumprod_grad(*case, axis=0) for case in cases))

    for case, got in zip(cases, asyncio.run(main()), strict=True):
        assert_right(got, reference.cumprod(*case, 0), "float32")


def test_a_refusal_carries_the_servers_words(client):
    with pytest.raises(gradserve.InvalidArgumentError) as caught:
        client.cumprod_grad(GRID, GRID, axis=2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.status, error.field) == ("invalid_argument", 422, "axis")
    assert str(error) == error.detail == "axis must be from -2 to 1 for a tensor of rank 2, not 2"
    assert error.request_id


@pytest.mark.parametrize(
    ("arguments", "field", "says"),
    [
        ({"x": GRID.astype("uint8")}, "x", "'uint8'"),
        ({"x": np.ma.masked_equal(GRID, 0)}, "x", "masked"),
        ({"x": [GRID[0], np.ma.masked_equal(GRID[1], 0)]}, "x", "masked"),
        ({"x": [1j, 10**400]}, "x", "out of range"),
        ({"x": None}, "x", "not NoneType"),
        ({"out_grad": [[1j] * 3] * 2}, "out_grad", "complex"),
        ({"axis": object()}, "axis", "cannot be"),
    ],
)
def test_what_cannot_be_sent_is_named(client, arguments, field, says):
    with pytest.raises(gradserve.InvalidArgumentError, match=says) as caught:
        client.cumprod_grad(**{"x": GRID, "out_grad": GRID, "axis": 0} | arguments)
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("status", "code", "name"),
    [
        (400, "malformed_body", "MalformedBodyError"),
        (401, "unauthorized", "UnauthorizedError"),
        (404, "unknown_op", "UnknownOpError"),
        (404, "unknown_ref", "UnknownRefError"),
        (408, "stalled", "StalledError"),
        (413, "too_large", "TooLargeError"),
        (415, "unsupported_media_type", "UnsupportedMediaTypeError"),
        (422, "deadline_exceeded", "DeadlineExceededError"),
        (503, "busy", "BusyError"),
        (503, "draining", "DrainingError"),
        (503, "device_lost", "DeviceLostError"),
        (507, "store_full", "StoreFullError"),
        (409, "from_a_later_server", "GradserveError"),
    ],
)
def test_each_code_has_its_exception(status, code, name):
    problem = json.dumps({"code": code, "detail": "why"}).encode()
    with (
        answering(Answer(status, problem)) as (url, seen),
        Client(url, api_key="secret", retries=0) as client,
        pytest.raises(gradserve.GradserveError, match="why") as caught,
    ):
        client.cumprod_grad(1, 1, axis=0)
    assert type(caught.value) is getattr(gradserve, name)
    assert (caught.value.code, caught.value.status) == (code, status)
    assert seen[0]["Authorization"] == "Bearer secret"


@pytest.mark.parametrize("status", [200, 502])
def test_an_answer_from_something_else(status):
    with (
        answering(Answer(status, b"<h1>Gateway</h1>", {"Content-Type": "text/html"})) as (url, _),
        Client(url, retries=0) as client,
        pytest.raises(gradserve.TransportError, match=f"{status}.*Gateway"),
    ):
        client.cumprod_grad(1, 1, axis=0)


@pytest.mark.parametrize(
    ("body", "says"),
    [(pack({"x_grad": GRID})[:-1], "cut short"), (b"\x91\x01", "list"), (b"\x80", "x_grad")],
)
def test_a_broken_reply_is_never_a_result(body, says):
    with (
        answering(Answer(200, body)) as (url, _),
        Client(url) as client,
        pytest.raises(gradserve.TransportError, match=says),
    ):
        client.cumprod_grad(1, 1, axis=0)


@pytest.mark.parametrize(("listening", "says"), [(False, "refused"), (True, "Timeout")])
def test_no_answer(listening, says):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        with (
            Client(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1, retries=0) as client,
            pytest.raises(gradserve.TransportError, match=says),
        ):
            client.info()


def test_the_commands_variable_is_not_read_and_the_error_says_so(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        default = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr("gradserve.http.destination.DEFAULT_URL", default)
        monkeypatch.setenv("GRADSERVE_URL", "unix:///nowhere")
        with pytest.raises(gradserve.TransportError, match="only the commands read GRADSERVE_URL"):
            Client(default, retries=0).info()


def test_a_bad_url_or_key_is_named_at_once():
    with pytest.raises(gradserve.InvalidArgumentError, match="must look like http://"):
        Client("localhost:8000")
    with pytest.raises(gradserve.InvalidArgumentError, match="or None"):
        Client(timeout=float("inf"))
    for arguments in ({"api_key": "secret\n"}, {"url": "http://me:secret@127.0.0.1"}):
        with pytest.raises(gradserve.InvalidArgumentError, match="api_key") as caught:
            Client(**arguments)
        assert "secret" not in str(caught.value)


def test_methods_match_the_spec(http):
    # What only the wire has, and for set_value what `index` stands for.
    wire_only = {"out", "x", "k", "largest", "sorted"}
    index = {"axes", "starts", "ends", "steps", "decrease_axes", "none_axes"}
    paths = http.get("/openapi.json").json()["paths"]
    for op in http.get("/info").json()["ops"]:
        method = getattr(Client, f"{op}_grad")
        assert method is getattr(AsyncClient, f"{op}_grad")
        assert method is getattr(gradserve_kernels, f"{op}_grad").__func__
        body = paths[f"/grad/{op}"]["post"]["requestBody"]["content"]["application/msgpack"]
        on_wire = body["schema"]["properties"]
        parameters = dict(inspect.signature(method).parameters)
        assert set(parameters) - set(on_wire) <= {"self", "index", "into"}
        assert set(on_wire) - set(parameters) <= wire_only | index
        for name in set(parameters) & set(on_wire):
            assert parameters[name].default in (
                inspect.Parameter.empty,
                on_wire[name].get("default"),
            )
