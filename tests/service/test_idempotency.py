"""A request that stores or frees tensors takes effect once, however often it is sent."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import rigged
from gradserve import AsyncClient, Client
from rigged import rigged_server
from servers import MIB, assert_problem, eventually, gradients, pack, post, running_server, tagged
from stand_ins import losing_replies


@pytest.fixture(scope="module")
def small_store(device):
    """Each of its two keys has room for one tensor of a mebibyte, and not for a second."""
    flags = ["--device", device, "--max-key-bytes=1.5MiB"]
    with running_server(*flags, env={"GRADSERVE_API_KEYS": "a,b"}) as server:
        yield server


def refs(server):
    return server.metrics(Authorization="Bearer a")["refs"]


def await_empty(server):
    eventually(lambda: not server.metrics(Authorization="Bearer a")["device_bytes stored"])


STORES = {
    "put": lambda client: client.put(np.full(MIB // 8, 2.0)),
    "an op": lambda client: client.sum_grad(2, x_shape=[MIB // 8], keep=True),
    "a part of a run": lambda client: client.run(
        lambda x: (x + x, np.sum(x)), np.ones(MIB // 8), keep=(True, False)
    ),
    "a graph": lambda client: client.grad(lambda x: np.sum(x + x), keep=True)(np.ones(MIB // 8)),
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_replies_that_are_lost_leave_one_tensor(small_store, store, kind, monkeypatch):
    monkeypatch.setattr("gradserve.http.retries.FIRST_SECONDS", 0.001)

    async def finished(result):
        return await result if kind is AsyncClient else result

    async def main(url):
        handle = await finished(store(kind(url, "a")))
        if isinstance(handle, tuple):
            handle, total = handle
            assert total == MIB // 8
        assert refs(small_store) == 1
        assert (await finished(handle.numpy()) == 2).all()
        await finished(handle.free())

    with losing_replies(small_store.url, of_every=3) as (url, statuses):
        asyncio.run(main(url))
    assert statuses == [200] * 6 + [204] * 3
    await_empty(small_store)


def test_a_key_is_private_and_names_one_request(small_store):
    def send(method, path, api_key="a", name="first", **body):
        headers = {"Authorization": f"Bearer {api_key}", "Idempotency-Key": name}
        return httpx.request(method, small_store.url + path, headers=headers, **body)

    mine, again, theirs = (send("POST", "/tensors", key, json=[1, 2]).json() for key in "aab")
    assert mine == again != theirs
    for other in (send("POST", "/tensors", json=[1, 3]), send("DELETE", f"/tensors/{mine['ref']}")):
        assert_problem(other, 422, "invalid_argument", "Idempotency-Key", "another request")
    too_long = send("POST", "/tensors", name="k" * 201, json=1)
    assert_problem(too_long, 422, "invalid_argument", "Idempotency-Key", "200")

    # A request that failed has had no effect, so its key is still free.
    assert send("POST", "/tensors", name="second", json="text").status_code == 422
    request = {"out_grad": mine, "x_shape": [2, 1], "axis": 1, "keep": True}
    kept = send("POST", "/grad/sum", name="second", json=request).json()
    for made, key in ((mine, "a"), (theirs, "b"), (kept["x_grad"], "a")):
        path = f"/tensors/{made['ref']}"
        assert [send("DELETE", path, key, path).status_code for _ in "12"] == [204, 204]
        assert_problem(send("DELETE", path, key, "another"), 404, "unknown_ref")
    # A copy that a gateway held back comes after its input and its result were freed.
    assert send("POST", "/grad/sum", name="second", json=request).json() == kept
    assert refs(small_store) == 0


def test_a_repeat_waits_for_the_try_that_is_still_running(device):
    x, out_grad, _ = tagged(1, rigged.HANGS)
    body = pack({"x": x, "out_grad": out_grad, "axis": 1, "keep": True})
    with (
        rigged_server("--device", device) as (server, folder),
        httpx.Client(base_url=server.url, timeout=120) as http,
        ThreadPoolExecutor(3) as threads,
    ):
        key = {"Idempotency-Key": "one"}
        tries = [threads.submit(post, http, "cumprod", body, **key) for _ in range(3)]
        server.await_metrics({"in_flight": 3})
        (folder / "release").touch()
        assert len({gradients(each.result())["x_grad"]["ref"] for each in tries}) == 1
        assert server.metrics()["refs"] == 1


def test_a_key_is_forgotten_with_its_tensor():
    with running_server("--device=cpu", "--ttl-seconds=0.5") as server:

        def put():
            return httpx.post(f"{server.url}/tensors", json=1, headers={"Idempotency-Key": "k"})

        first = put().json()
        time.sleep(0.6)
        assert put().json()["ref"] != first["ref"]
