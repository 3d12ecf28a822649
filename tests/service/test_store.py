"""Resident tensors."""

import multiprocessing
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import gradserve
import gradserve_kernels
import rigged
from accuracy import DTYPES
from gradserve import Client
from rigged import rigged_server
from servers import MIB, assert_problem, eventually, pack, running_server, tagged
from stand_ins import Answer, answering


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (300, 301)])
def test_a_tensor_comes_back_as_it_was_put(client, dtype, shape):
    tensor = np.asarray(9 * np.random.default_rng(0).random(shape)).astype(dtype)
    with client.put(tensor) as handle:
        assert (handle.shape, handle.dtype) == (shape, tensor.dtype)
        np.testing.assert_array_equal(handle.numpy(), tensor, strict=True)
    with pytest.raises(gradserve.UnknownRefError, match="put it again"):
        handle.numpy()
    handle.free()


def test_the_routes_in_json(http):
    made = http.post("/tensors", json={"dtype": "float32", "data": [3, 0, 5]}).json()
    assert made == {"ref": made["ref"], "dtype": "float32", "shape": [3], "expires_in": 3600}
    for x in (made, {"ref": made["ref"]}):
        request = {"x": x, "out_grad": [1, 1, 1], "axis": 0, "keep": True}
        path = f"/tensors/{http.post('/grad/cumprod', json=request).json()['x_grad']['ref']}"
        read = http.get(path, headers={"Accept": "application/json"}).json()
        assert read == {"dtype": "float32", "shape": [3], "data": [1, 18, 0]}
    wrong = http.post("/grad/cumprod", json=request | {"x": made | {"shape": [1, 3]}})
    assert_problem(wrong, 422, "invalid_argument", "x", "float32 [3]")
    assert http.delete(path).status_code == 204
    assert_problem(http.delete(path), 404, "unknown_ref")
    lost = http.post("/grad/cumprod", json=request | {"out_grad": {"ref": "gone"}})
    assert_problem(lost, 404, "unknown_ref", "out_grad")


def test_every_gradient_call_takes_handles_and_can_keep(client):
    x = np.array([[4, 0, 3], [2, 2, 1]], "f4")
    tensors = {"cumprod": (x, x), "topk": (np.array([[2], [0]]), x[:, :1]), "set_value": (x,)}
    tensors |= dict.fromkeys(["sum", "mean"], (x[:, 2],))
    for op in client.info()["ops"]:
        given = tensors.get(op, (x, x[:, 2]))
        options = {"axis": 1} | ({"x_shape": x.shape} if op in ("sum", "mean", "topk") else {})
        options = {"index": 0, "value_shape": [1]} if op == "set_value" else options
        method, handles = getattr(client, f"{op}_grad"), [client.put(each) for each in given]
        plain, kept = method(*given, **options), method(*handles, **options, keep=True)
        for array, handle in (
            zip(plain, kept, strict=True) if op == "set_value" else [(plain, kept)]
        ):
            np.testing.assert_array_equal(handle.numpy(), array, strict=True)
        assert all((handle.numpy() == a).all() for handle, a in zip(handles, given, strict=True))
    with pytest.raises(gradserve.InvalidArgumentError, match="into"):
        client.cumprod_grad(x, x, axis=0, keep=True, into=x)
    with pytest.raises(gradserve.InvalidArgumentError, match="server"):
        gradserve_kernels.cumprod_grad(x, x, axis=0, keep=True)


def test_keys_quotas_and_the_budget(device):
    flags = ["--max-device-bytes=8MiB", "--max-store-bytes=3MiB", "--max-key-bytes=2MiB"]
    env = {"GRADSERVE_API_KEYS": "a,b", "GRADSERVE_MAX_KEY_REFS": "3"}
    with running_server("--device", device, *flags, env=env) as server:
        first, second, block = *(Client(server.url, k, retries=0) for k in "ab"), np.ones(MIB // 8)
        mine = [first.put(block), first.put(block)]
        with pytest.raises(gradserve.StoreFullError, match="max_key_bytes"):
            first.sum_grad(1, x_shape=[1], keep=True)
        with second.put(block), pytest.raises(gradserve.StoreFullError, match="max_store_bytes"):
            second.put(1)
        with pytest.raises(gradserve.BusyError, match="resident tensors have 2,097,152"):
            second.sum_grad(1, x_shape=[6 * MIB // 8])
        with pytest.raises(gradserve.StoreFullError, match="max_key_refs"):
            [second.put(1) for _ in range(4)]

        with pytest.raises(gradserve.UnknownRefError):
            second.max_grad(mine[0], 1)
        for method in ("GET", "DELETE"):
            url, key = f"{server.url}/tensors/{mine[0].ref}", {"Authorization": "Bearer b"}
            assert_problem(httpx.request(method, url, headers=key), 404, "unknown_ref")
        assert all(handle.numpy().all() and not handle.free() for handle in mine)
        assert first.sum_grad(1, x_shape=[6 * MIB // 8]).all()
        assert mine[0].ref not in server.log


def test_each_use_renews_the_time_to_live(device):
    with running_server("--device", device, "--ttl-seconds=3") as server:
        client = Client(server.url)
        client.sum_grad(1, x_shape=[1])
        used, unused = client.put(1), client.put(np.ones(100))
        while server.metrics()["refs"] == 2:
            assert client.sum_grad(used, x_shape=[1]) == 1
            time.sleep(0.05)
        assert used.numpy() == 1
        with pytest.raises(gradserve.UnknownRefError, match="unused for 3 seconds"):
            unused.numpy()
        server.await_metrics({"refs": 0, "device_bytes stored": 0})


def test_the_time_to_live_is_counted_from_the_jobs_end(device):
    x, out_grad, _ = tagged(3, rigged.HANGS)
    with (
        rigged_server("--device", device, "--ttl-seconds=3") as (server, folder),
        ThreadPoolExecutor() as threads,
    ):
        client = Client(server.url)
        used, _ = client.put(x), client.put(1)
        running = threads.submit(client.cumprod_grad, used, out_grad, axis=1)
        server.await_metrics({"refs": 1, "in_flight": 1})
        (folder / "release").touch()
        running.result()
        assert used.numpy().all()
        server.await_metrics({"refs": 0})


def test_freeing_a_tensor_that_a_running_request_uses(device):
    x, out_grad, expected = tagged(3, rigged.HANGS)
    with rigged_server("--device", device) as (server, folder), ThreadPoolExecutor() as threads:
        client = Client(server.url)
        with client.put(x) as handle:
            running = threads.submit(client.cumprod_grad, handle, out_grad, axis=1)
            eventually((folder / "held").exists)
        server.await_metrics({"refs": 0, "device_bytes stored": x.nbytes})
        (folder / "release").touch()
        np.testing.assert_array_equal(running.result(), expected)
        server.await_metrics({"device_bytes stored": 0})


def test_a_handle_goes_to_another_process(client):
    with client.put([1, 2]) as handle, multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(gradserve.Handle.numpy, [handle]).tolist() == [1, 2]
        assert handle in [None, handle]


def test_the_session_goes_with_every_request_that_makes_or_uses_a_ref():
    ref = {"ref": "r", "dtype": "float64", "shape": []}
    answers = [ref, {"x_grad": np.ones(1)}, {"x_grad": ref}]
    with answering(*(Answer(200, pack(each)) for each in answers)) as (url, seen):
        maker, other = Client(url), Client(url)
        handle = pickle.loads(pickle.dumps(maker.put(1)))
        maker.sum_grad(1, x_shape=[1])
        maker.sum_grad(1, x_shape=[1], keep=True)
        other.sum_grad(other.sum_grad(handle, x_shape=[1], keep=True), x_shape=[1], keep=True)
        other.sum_grad(1, x_shape=[1], keep=True)
    own, absent, *rest, others = [headers["X-Session-ID"] for headers in seen]
    assert (absent, rest) == (None, [own] * 3)
    assert others not in (None, own)


def test_a_lost_handle_is_named_as_the_argument_that_it_was(client):
    (lost := client.put([1.0])).free()
    for title, call in {
        r"argument 1\['w'\]": lambda: client.grad(lambda x, p: x * p["w"][0])(1.0, {"w": lost}),
        "argument data": lambda: client.grad(lambda x, data: x * data[0])(1.0, data=lost),
        "argument 0": lambda: client.run(np.exp, lost),
        "a handle that the function closes over": lambda: client.vjp(lambda x: x * lost, 1.0),
    }.items():
        with pytest.raises(gradserve.UnknownRefError, match=f"does not hold {title}, ref"):
            call()


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "uint8", "uint16", "uint32", "uint64"])
def test_masks_and_small_integers_are_resident_as_they_are(client, http, dtype):
    top = 1 if dtype == "bool" else np.iinfo(dtype).max
    array = np.array([[0, 1, top]], dtype)
    with client.put(array) as handle, client.run(np.flip, handle, keep=True) as flipped:
        np.testing.assert_array_equal(flipped.numpy(), np.flip(array), strict=True)
        slopes = client.grad(lambda w, x: np.sum(w * x))([1.0, 1, 1], handle)
        np.testing.assert_array_equal(slopes, array[0].astype("f8"))
    tensor = {"dtype": dtype, "shape": [1, 3], "data": array.ravel().tolist()}
    ref = http.post("/tensors", json=tensor).json()["ref"]
    assert http.get(f"/tensors/{ref}", headers={"Accept": "application/json"}).json() == tensor
    for misfit in (-129 if dtype == "int8" else -(2**15) - 1, top + 1, 0.5):
        assert http.post("/tensors", json=tensor | {"data": [0, 0, misfit]}).status_code == 422
