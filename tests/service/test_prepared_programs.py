"""Prepared programs on the wire: their privacy, their quotas, and the cache on disk.

Programs that differ only in their constants compile once, so most tests here use such programs.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import gradserve
from gradserve import Client
from gradserve_compiler.disk_cache import BLOCK_BYTES, DiskCache
from servers import MIB, assert_problem, eventually, gradients, post_to, running_server, tensor

X = np.array([1, 2, 3], np.float32)


def scaling(factor, **changes):
    return {
        "inputs": {"x": {"dtype": "float32", "shape": [3]}},
        "constants": {"factor": tensor([], factor)},
        "steps": [{"name": "y", "op": "multiply", "x": "x", "y": "factor"}],
        "outputs": ["y"],
    } | changes


def prepare(http, request):
    reply = http.post("/programs", json=request)
    assert reply.status_code == 200, reply.text
    return f"/programs/{reply.json()['program']}"


def call(http, path):
    return http.post(path, json={"inputs": {"x": X.tolist()}})


def result(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]["y"]["data"]


def test_a_program_is_named_by_its_contents_and_takes_either_encoding(server, http):
    path = prepare(http, scaling(2))
    spent, other = server.children_seconds(), prepare(http, scaling(5))
    assert prepare(http, scaling(2)) == path != other
    assert server.children_seconds() == spent
    assert (result(call(http, path)), result(call(http, other))) == ([2, 4, 6], [5, 10, 15])
    ref = gradients(post_to(http, path, {"inputs": {"x": X}, "keep": ["y"]}))["outputs"]["y"]
    found = gradients(post_to(http, path, {"inputs": {"x": ref}, "donate": [ref["ref"]]}))
    np.testing.assert_array_equal(found["outputs"]["y"], 4 * X, strict=True)
    assert_problem(http.get(f"/tensors/{ref['ref']}"), 404, "unknown_ref")


@pytest.mark.parametrize(
    ("request_", "field", "says"),
    [
        ({"inputs": {"x": X[:2]}}, "inputs.x", "float32 [2], but the program was prepared for"),
        ({"inputs": {"x": X.astype("i4")}}, "inputs.x", "is int32 [3]"),
        ({"inputs": {"x": tensor([3], b"1234")}}, "inputs.x", "has 4 bytes"),
        ({"inputs": {}}, "inputs", "'x' is required"),
        ({"inputs": {"x": X, "factor": 1}}, "inputs", "no input 'factor'"),
        ({"inputs": {"x": X}, "keep": ["z"]}, "keep", "some of the outputs"),
        ({"inputs": {"x": X}, "keep": 1}, "keep", "some of the outputs"),
        ({"inputs": {"x": X}, "donate": "x"}, "donate", "a list of refs"),
    ],
)
def test_a_wrong_call_is_named(http, request_, field, says):
    path = prepare(http, scaling(2))
    assert result(call(http, path)) == [2, 4, 6]
    assert_problem(post_to(http, path, request_), 422, "invalid_argument", field, says)


def test_a_wrong_program_is_named(client, http):
    with client.put(X) as handle:
        for changes, field, says in [
            ({"inputs": {"x": [1, 2]}}, "inputs.x", "must be a type"),
            ({"inputs": {"x": {"dtype": "f8", "shape": []}}}, "inputs.x", "use one of"),
            ({"inputs": {"x": {"dtype": "bool", "shape": [-1]}}}, "inputs.x", "negative"),
            ({"constants": {"x": 1}}, "constants", "an input too"),
            ({"constants": {"factor": {"ref": handle.ref}}}, "constants", "make it an input"),
            ({"steps": [{"name": "y", "op": "tan_", "x": "x"}]}, "steps[0].op", "tan"),
        ]:
            reply = http.post("/programs", json=scaling(2, **changes))
            assert_problem(reply, 422, "invalid_argument", field, says)
    huge = scaling(2, inputs={"x": {"dtype": "bool", "shape": [2**50]}})
    assert_problem(http.post("/programs", json=huge), 413, "too_large", "inputs")
    gone = {"inputs": {"x": X}, "donate": [handle.ref]}
    assert_problem(post_to(http, prepare(http, scaling(2)), gone), 404, "unknown_ref", "donate")


def test_a_reply_too_large_to_repeat_cannot_donate(client, http):
    wide = {"inputs": {"x": {"dtype": "float32", "shape": [MIB // 4 + 1]}}}
    path, handle = prepare(http, scaling(2, **wide)), client.put(np.ones(MIB // 4 + 1, "f4"))
    request = {"inputs": {"x": {"ref": handle.ref}}, "donate": [handle.ref]}
    refused = post_to(http, path, request, **{"Idempotency-Key": handle.ref})
    assert_problem(refused, 413, "too_large", "donate", "keep the large outputs")
    assert (gradients(post_to(http, path, request))["outputs"]["y"] == 2).all()


@pytest.fixture(scope="module")
def small(device):
    flags = ["--device", device, "--max-key-programs=2", "--max-key-bytes=1MiB"]
    with running_server(*flags, env={"GRADSERVE_API_KEYS": "a,b"}) as server:
        yield server


def http_of(server, key):
    return httpx.Client(
        base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=120
    )


def test_each_key_has_its_own_programs_and_its_least_used_goes_first(small):
    with http_of(small, "a") as a, http_of(small, "b") as b:
        first, second = prepare(a, scaling(1)), prepare(a, scaling(2))
        assert_problem(call(b, first), 404, "unknown_program", says="another key")
        theirs = prepare(b, scaling(7))
        assert result(call(a, first)) == [1, 2, 3]
        third = prepare(a, scaling(3))
        assert_problem(call(a, second), 404, "unknown_program")
        assert [result(call(a, path))[0] for path in (first, third)] == [1, 3]
        assert result(call(b, theirs))[0] == 7
    assert small.metrics(Authorization="Bearer a")["programs"] == 3


def test_constants_count_as_stored_and_make_way_and_a_lost_program_is_sent_again(small):
    def stored():
        return small.metrics(Authorization="Bearer a")["device_bytes stored"]

    tables = np.arange(MIB * 3 / 16).reshape(2, -1)
    totals = [np.sum(1 + table) for table in tables]

    with Client(small.url, "a") as client:
        functions = [client.jit(lambda x, table=table: np.sum(x + table)) for table in tables]
        for _ in range(2):
            assert [each(1.0) for each in functions] == totals
        assert MIB * 3 // 4 <= stored() < MIB
        with client.put(np.ones(MIB // 16)), pytest.raises(gradserve.StoreFullError):
            functions[0](1.0)
        eventually(lambda: stored() < 100)
        assert functions[0](1.0) == totals[0]


def test_the_disk_cache_outlasts_a_server_and_its_programs(device, tmp_path):
    flags = ["--device", device, f"--cache-dir={tmp_path}"]
    with running_server(*flags) as server, Client(server.url) as client:
        jitted = client.jit(np.square)
        with ThreadPoolExecutor(3) as pool:
            assert [each.tolist() for each in pool.map(jitted, [X] * 3)] == [[1, 4, 9]] * 3
        (file,) = tmp_path.glob("programs/*/*")
        server.process.kill()
        server.process.wait()
        again = [*flags, f"--port={httpx.URL(server.url).port}", "--ttl-seconds=1"]
        with running_server(*again) as server:
            assert jitted(X).tolist() == [1, 4, 9]
            assert server.children_seconds() == 0
            server.await_metrics({"programs": 0})
            file.write_bytes(damaged := file.read_bytes()[:-1] + b"?")
            assert jitted(2 * X).tolist() == [4, 16, 36]
            assert server.children_seconds() > 0
            assert file.read_bytes() != damaged


def test_compiling_is_limited_and_needs_no_cache(tmp_path):
    (blocked := tmp_path / "a file").touch()
    flags = [f"--cache-dir={blocked}", "--max-program-bytes=1000", "--max-host-bytes=1GiB"]
    steps = [{"name": f"y{n}", "op": "sin", "x": f"y{n - 1}" if n else "x"} for n in range(40_000)]
    with running_server("--device=cpu", *flags) as server, http_of(server, "") as http:
        del http.headers["Authorization"]
        assert_problem(http.post("/programs", json=scaling(2)), 413, "too_large", says="share")
        long = scaling(2, steps=steps, outputs=["y39999"])
        with pytest.raises(httpx.ReadTimeout):
            http.post("/programs", json=long, timeout=httpx.Timeout(30, read=0.5))
        server.await_idle()
        assert not server.children()


def test_the_cache_keeps_each_owner_to_its_share(tmp_path):
    cache, data = DiskCache(str(tmp_path), 4 * BLOCK_BYTES, 2), b"code"
    cache.save(2, "theirs", data)
    for name in "abc":
        cache.save(1, name, data)
        # Some file systems stamp times coarsely.
        time.sleep(0.02)
        assert cache.load(1, "a") == data
        time.sleep(0.02)
    cache.save(1, "large", bytes(2 * BLOCK_BYTES))
    assert sorted(path.name for path in tmp_path.glob("*/*/*")) == ["a", "c", "theirs"]
    assert (cache.load(2, "a"), cache.load(2, "theirs")) == (None, data)
    # A server with other keys shares the folder, and the total still holds.
    DiskCache(str(tmp_path), 2 * BLOCK_BYTES, 1).save(0, "new", data)
    assert sorted(path.name for path in tmp_path.glob("*/*/*")) == ["new", "theirs"]


def test_the_cache_is_per_user_and_trusts_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (cache := DiskCache("", MIB, 1)).save(0, "a", b"code")
    (file,) = tmp_path.glob("gradserve/programs/*/*")
    file.with_name("b").write_bytes(file.read_bytes())
    assert (cache.load(0, "a"), cache.load(0, "b")) == (b"code", None)
    monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    assert cache.load(0, "a") is None
