"""Unrolled loops: a process of its own plans them, once, within the server's limits."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from gradserve import Client, DeadlineExceededError, InvalidArgumentError, TooLargeError, grad
from gradserve_compiler.long_programs import LONG_BYTES
from servers import eventually, running_server
from traced_jobs import job_of

DATA = np.random.default_rng(0).uniform(0.5, 1.5, 800)


def discounted(rate, data=DATA):
    total = 0
    for each in data:
        total = total * rate + each
    return total


def doubling(count):
    return [{"name": f"s{n + 1}", "op": "multiply", "x": f"s{n}", "y": 1.001} for n in range(count)]


def request_of(steps):
    return {"inputs": {"s0": 1}, "steps": steps, "output": f"s{len(steps)}", "wrt": ["s0"]}


def test_a_long_loop_is_right_and_is_planned_once(server, client):
    for rate, data in [(0.9, DATA), (0.8, DATA), (0.8, DATA + 1)]:
        before = server.children_seconds()
        found = client.value_and_grad(discounted)(rate, data)
        polynomial = np.poly1d(data)
        np.testing.assert_allclose(found, [polynomial(rate), polynomial.deriv()(rate)], 1e-12)
        is_repeat = rate == 0.8 and data is DATA
        assert (server.children_seconds() == before) == is_repeat


def test_in_json_and_with_a_fault(http):
    steps = doubling(LONG_BYTES // 50)
    reply = http.post("/grad", json=request_of(steps)).json()
    assert reply["grads"]["s0"]["data"] == pytest.approx([1.001 ** len(steps)])
    steps[-2]["op"] = "multiplied"
    problem = http.post("/grad", json=request_of(steps)).json()
    assert (problem["code"], problem["field"]) == (
        InvalidArgumentError.code,
        f"steps[{len(steps) - 2}].op",
    )


def test_a_loops_turns_share_their_bytecode():
    def loop(x):
        return sum(np.exp(x[t] * t) * x[t - 1] for t in range(3, len(x)))

    schedule = job_of(grad(loop), np.ones(800)).spec.schedule
    assert len({call.spec for call in schedule.calls}) < len(schedule.calls) / 10


@pytest.fixture(scope="module")
def limited():
    flags = ["--max-steps=40000", "--deadline-seconds=2", "--max-json-bytes=3MiB"]
    with running_server("--device=cpu", *flags) as server:
        yield server


def test_past_a_limit_the_error_shows_scan(limited):
    client = Client(limited.url)
    for count, words in [
        (40_001, "40,001 steps; the most is 40,000"),
        (80_000, "steps and number"),
    ]:
        with pytest.raises(TooLargeError, match=f"{words}.*loop is unrolled.*scan\\(step, init"):
            client._post_graph("grad", request_of(doubling(count)), dict)


def test_planning_ends_at_the_deadline_or_at_a_hang_up(limited):
    request = request_of(doubling(40_000))
    with pytest.raises(DeadlineExceededError, match=r"planning was stopped.*scan"):
        Client(limited.url)._post_graph("grad", request, dict)
    assert not limited.children()
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(f"{limited.url}/grad", json=request, timeout=httpx.Timeout(30, read=0.5))
    limited.await_idle()
    assert not limited.children()
    assert limited.metrics()["host_bytes claimed"] == 0


def test_planning_that_outgrows_the_host_budget_is_stopped():
    def rotations(a):
        for _ in range(1500):
            a = np.linalg.eigh(np.linalg.inv(a))[1]
        return a.sum()

    with running_server("--device=cpu", "--max-host-bytes=160MiB") as server:
        client = Client(server.url)
        with pytest.raises(TooLargeError, match=r"more memory than --max-host-bytes.*scan"):
            client.grad(rotations)(np.eye(3))
        server.await_idle()
        assert not server.children()
        assert client.grad(discounted)(0.0) == DATA[-2]


def test_equal_requests_at_once_start_one_process(server, client):
    data, seen = DATA[:777], set()
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(client.grad(discounted), 0.0, data) for _ in range(3)]
        eventually(lambda: seen.update(server.children()) or all(x.done() for x in calls))
    assert [each.result() for each in calls] == [data[-2]] * 3
    assert len(seen) == 1
