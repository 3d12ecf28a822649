"""A lost device, SIGTERM, and compilation."""

import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest

import gradserve
import rigged
from gradserve import Client
from rigged import rigged_server
from servers import (
    COMMAND,
    MIB,
    answer_on,
    assert_own_answer,
    assert_problem,
    eventually,
    gradients,
    running_server,
    tagged,
    tagged_body,
)


def test_a_lost_device_gives_no_wrong_answer_and_ends_the_process(device):
    with (
        rigged_server("--device", device) as (server, _),
        Client(server.url, retries=0) as client,
        ThreadPoolExecutor(4) as threads,
    ):

        def ask_until_refused(tag):
            with pytest.raises(gradserve.DeviceLostError):  # noqa: PT012
                for _ in range(10_000):
                    assert_own_answer(client, tag)

        assert_own_answer(client, 1)
        others = threads.map(ask_until_refused, range(4))
        with pytest.raises(gradserve.DeviceLostError, match=r"ILLEGAL|Illegal|stands in"):
            assert_own_answer(client, 1, rigged.FAULTS)
        assert_problem(httpx.get(f"{server.url}/health/ready"), 503, "device_lost")
        list(others)
        assert server.process.wait(60) == 70
        assert '"device lost"' in server.log


def test_sigterm_finishes_accepted_work_and_refuses_more(device):
    with rigged_server("--device", device) as (server, folder):
        body = tagged_body(2, MIB // 4)
        with (
            server.begin("cumprod", tagged_body(1, rigged.HANGS)) as running,
            server.begin("cumprod", body, MIB) as uploading,
        ):
            server.await_metrics({"in_flight": 2})
            server.process.send_signal(signal.SIGTERM)
            server.await_metrics({"ready": 0})
            assert_problem(httpx.get(f"{server.url}/health/ready"), 503, "draining")
            with pytest.raises(gradserve.DrainingError):
                assert_own_answer(Client(server.url, retries=0), 3)
            uploading.sendall(body[MIB:])
            (folder / "release").touch()
            for tag, connection in enumerate((running, uploading), 1):
                assert (gradients(answer_on(connection))["x_grad"] == tagged(tag, 1)[2]).all()
        assert server.process.wait(60) == 0
        assert server.records("drained")


def test_sigterm_keeps_its_deadline_despite_a_stalled_upload_and_a_stuck_kernel(device):
    with (
        rigged_server("--device", device, "--drain-seconds=1", "--stall-seconds=999") as (
            server,
            _,
        ),
        server.begin("cumprod", tagged_body(1, rigged.HANGS)),
        server.begin("cumprod", tagged_body(1), 100),
    ):
        server.await_metrics({"in_flight": 2})
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert not server.records("drained")


def test_sigterm_keeps_its_deadline_when_nothing_reads_the_log():
    command = [*COMMAND, "serve", "--device=cpu", "--warm=none", "--port=0", "--drain-seconds=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"http://[\d.:]+", n) for n in process.stderr)))[0]
            with pytest.raises(httpx.TimeoutException), httpx.Client(timeout=2) as http:
                [http.get(f"{url}/info") for _ in range(10_000)]
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_helper_for_number_lists_outlives_sigterm_and_is_replaced_if_killed():
    request = {"out_grad": [1] * 200_000, "x_shape": [200_000, 1], "axis": 1}
    with running_server("--device=cpu") as server, httpx.Client(timeout=120) as http:
        for number in (None, signal.SIGTERM, signal.SIGKILL):
            helpers = psutil.Process(server.process.pid).children()
            for helper in helpers:
                helper.send_signal(number)
            status = http.post(f"{server.url}/grad/sum", json=request).status_code
            assert status == 200 or (number, status) == (signal.SIGKILL, 503)
            assert number != signal.SIGTERM or helpers[0].is_running()


def test_a_slow_compilation_holds_up_no_other_request(device):
    with rigged_server("--device", device) as (server, folder), ExitStack() as stack:
        client = stack.enter_context(Client(server.url, timeout=60))
        assert_own_answer(client, 1)
        body = tagged_body(2, rigged.COMPILES_SLOWLY)
        rare = [stack.enter_context(server.begin("cumprod", body)) for _ in range(6)]
        eventually((folder / "held").exists)
        assert_own_answer(client, 3)
        (folder / "release").touch()
        assert [answer_on(each).status_code for each in rare] == [200] * 6


def ask_in_many_shapes(client, dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = [int(n) for n in 2 ** rng.uniform(0, rng.permutation([12, 5, 2]))]
        x, axis = np.ones(shape, dtype), int(rng.integers(3))
        grads = x.sum(axis)
        client.cumprod_grad(x, x, axis=axis, reverse=bool(rng.integers(2)))
        client.p_norm_grad(x, grads, axis=axis, porder=rng.choice([1, 2, np.inf, rng.random()]))
        for method in (client.prod_grad, client.logsumexp_grad):
            method(x, grads, axis=axis)
        client.mean_grad(grads, x_shape=shape, axis=axis)
        client.topk_grad(np.zeros_like(x[..., :1], "i8"), x[..., :1], x_shape=shape)
        client.set_value_grad(x, np.s_[:: int(rng.integers(1, 9))], value_shape=shape[axis + 1 :])
    client.cumprod_grad(*np.ones((2, 10**6), dtype), axis=0)


def test_once_ready_no_request_compiles_and_a_restart_finds_the_cache(device, tmp_path):
    def cached():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    env, caches = dict.fromkeys(["CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"], str(tmp_path)), []
    for _ in range(2):
        with running_server("--device", device, "--warm=float32", env=env) as server:
            if not caches:
                assert_problem(httpx.get(f"{server.url}/health/ready"), 503, "busy", says="compil")
            eventually(lambda: httpx.get(f"{server.url}/health/ready").is_success)
            warm = server.metrics()["kernels"]
            caches.append(cached())
            with Client(server.url) as client:
                ask_in_many_shapes(client, "float32")
            assert server.metrics()["kernels"] == warm
    assert caches[0]
    assert caches[0] == caches[1] == cached()
