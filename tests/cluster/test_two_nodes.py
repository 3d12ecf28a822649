"""`gradserve cluster` on an existing Ray cluster of two nodes, through each ingress."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import pytest
from prometheus_client.utils import floatToGoString

import gradserve
import rigged
import runaways
import traced_functions
from clusters import HEAD, running_cluster, two_nodes
from gradserve import Client
from problems import check_reduction, check_set_value, check_topk, reduction_inputs
from servers import (
    MIB,
    answer_on,
    assert_own_answer,
    assert_problem,
    eventually,
    gradients,
    post,
    tagged,
    tagged_body,
)

KEY = "a-key"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with two_nodes(RIG=str(tmp_path_factory.mktemp("rig"))):
        yield


@pytest.fixture(scope="module", params=["direct", "proxy"])
def server(request, nodes):
    flags = [f"--address={HEAD}", f"--ingress={request.param}", "--max-request-bytes=40MiB"]
    with running_cluster(*flags, runaways.NO_DEADLINE, GRADSERVE_API_KEYS=KEY) as running:
        yield running


@pytest.fixture
def http(server):
    with httpx.Client(
        base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60
    ) as http:
        yield http


@pytest.fixture
def client(server):
    with Client(server.url, KEY) as client:
        yield client


def replicas(http, **headers):
    """As "node/process", of those that answer."""
    found = set()
    for _ in range(40):
        # HAProxy drops idle connections when it reloads.
        with suppress(httpx.TransportError):
            if (reply := http.get("/health/ready", headers=headers)).status_code == 200:
                found.add(reply.headers["X-Replica"])
    return found


@pytest.fixture(autouse=True)
def both_replicas_answer(http):
    eventually(lambda: len(replicas(http)) == 2)


def test_a_replica_for_each_gpu_and_right_answers_from_both_nodes(http):
    nodes = set()
    for tag in range(40):
        response = post(http, "cumprod", tagged_body(tag), **{"X-Request-ID": f"call {tag}"})
        assert (gradients(response)["x_grad"] == tagged(tag, 1)[2]).all()
        assert response.headers["X-Request-ID"] == f"call {tag}"
        nodes.add(response.headers["X-Replica"].partition("/")[0])
    assert len(nodes) == len(replicas(http)) == 2


def test_the_ops_keys_and_limits_are_a_single_servers(server, http, client):
    rng = np.random.default_rng(0)
    for op in ("sum", "mean", "prod", "max", "min", "logsumexp", "frobenius_norm", "p_norm"):
        check_reduction(client, op, *reduction_inputs(rng, op, (9, 300), [1], "float32"), [1])
    check_topk(client, rng, (9, 300), 1, 5, "float32", "int64")
    check_set_value(client, rng, (9, 300), np.s_[::-2, 3:], (297,), "float32")
    assert_own_answer(client, 1, MIB)
    with pytest.raises(gradserve.TooLargeError):
        assert_own_answer(client, 1, 2 * MIB)
    assert_problem(httpx.get(f"{server.url}/info"), 401, "unauthorized")
    assert_problem(post(http, "sum", {}), 422, "invalid_argument", "out_grad")
    long_list = {"out_grad": [2] * 200_000, "x_shape": [200_000, 1], "axis": 1}
    assert http.post("/grad/sum", json=long_list).json()["x_grad"]["data"] == long_list["out_grad"]
    assert "gradserve_ready 1.0" in http.get("/metrics").text
    assert http.get("/docs-assets/swagger-ui.css").status_code == 200


def test_a_jit_function_follows_its_handles_to_any_replica(server, http, client):
    step, homes = (
        client.jit(lambda x: (x + x, x.sum()), keep=(True, False), donate_argnums=0),
        set(),
    )
    for number in range(20):
        with Client(server.url, KEY) as owner:
            doubled, total = step(owner.put(np.full(3, float(number))))
            doubled, again = step(doubled)
            assert (total, again) == (3 * number, 6 * number)
            with doubled:
                assert doubled.numpy().tolist() == [4 * number] * 3
            homes |= replicas(http, **{"X-Session-ID": owner._session})
    assert len(homes) == 2


def test_each_clients_refs_stay_together(server, http):
    homes = set()
    for _ in range(20):
        with Client(server.url, KEY) as client, client.put(traced_functions.HAZARD) as hazard:
            kept = client.grad(traced_functions.book, keep=True)(
                0.0, hazard, client.put(traced_functions.CASH)
            )
            assert kept.numpy() == traced_functions.BY_SHIFT
            (home,) = replicas(http, **{"X-Session-ID": hazard._session})
            homes.add(home)
    assert len(homes) == 2


def test_a_hang_up_stops_the_job_on_its_replica(server, http):
    session = {"X-Session-ID": "runaway"}

    def in_flight():
        return "gradserve_in_flight 1.0" in http.get("/metrics", headers=session).text

    # The clients send this header, which makes Ray hand the connection's end to the app itself.
    headers = f"Authorization: Bearer {KEY}\r\nX-Session-ID: runaway\r\n"
    for more in ("", "X-Request-Disconnect-Disabled: ?1\r\n"):
        with server.begin(None, runaways.hours_of_work(), headers=headers + more):
            eventually(in_flight)
        eventually(lambda: not in_flight())


def test_an_offer_to_upgrade_is_ignored(server, request):
    if "proxy" in request.node.callspec.id:
        pytest.skip("Ray's Python proxy refuses the request before a replica sees it")
    headers = f"Authorization: Bearer {KEY}\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
    with server.begin("cumprod", tagged_body(2), headers=headers) as connection:
        assert (gradients(answer_on(connection))["x_grad"] == tagged(2)[2]).all()


def test_a_replica_killed_under_load(server, http, client):
    before, has_ended, handle = replicas(http), threading.Event(), client.put([1, 2])
    (home,) = replicas(http, **{"X-Session-ID": handle._session})

    def load(first):
        for count in range(20_000):
            assert_own_answer(client, first + count, 5000)
            if has_ended.is_set():
                break
        return count

    with ThreadPoolExecutor(4) as threads:
        counts = threads.map(load, range(0, 400_000, 100_000))
        try:
            assert replicas(http) == before
            os.kill(int(home.partition("/")[2]), signal.SIGKILL)
            with pytest.raises(gradserve.UnknownRefError, match="put it again"):
                client.sum_grad(handle, x_shape=[2, 1], axis=1)
            eventually(lambda: len(replicas(http) - {home}) == 2)
        finally:
            has_ended.set()
        assert min(counts) > 5


def test_a_replica_that_loses_its_device_is_replaced(server, http, client):
    response = post(http, "cumprod", tagged_body(1, rigged.FAULTS))
    assert_problem(response, 503, "device_lost")
    for tag in range(5):
        assert_own_answer(client, tag)
    eventually(lambda: len(replicas(http) - {response.headers["X-Replica"]}) == 2)


def test_calls_on_named_tensors_spread_and_a_fit_outlasts_a_replica(server, http, client):
    points, losses, has_ended = np.random.default_rng(0).normal(3, 1, (MIB, 2)), [], False
    slope = client.jit(gradserve.value_and_grad(lambda c, x: np.mean((x - c) ** 2)))
    handle = client.put(points, "points")

    def loaded():
        replies = [http.get("/metrics", headers={"X-Session-ID": str(n)}) for n in range(40)]
        line = f'gradserve_device_bytes{{kind="named"}} {floatToGoString(points.nbytes)}'
        return {each.headers["X-Replica"] for each in replies if line in each.text}

    def fit():
        centre = np.zeros(2)
        while len(losses) < 200 or (not has_ended and len(losses) < 100_000):
            loss, gradient = slope(centre, handle)
            centre = centre - 0.2 * gradient
            losses.append(loss)
        return centre

    with ThreadPoolExecutor() as threads:
        fitting = threads.submit(fit)
        try:
            eventually(lambda: len(loaded()) == 2 or fitting.done())
            killed = min(loaded())
            os.kill(int(killed.partition("/")[2]), signal.SIGKILL)
            np.testing.assert_array_equal(client.get("points").numpy(), points)
            eventually(lambda: len(replicas(http) - {killed}) == 2)
        finally:
            has_ended = True
        np.testing.assert_allclose(fitting.result(), points.mean(0))
    distances = 0.8 ** np.arange(len(losses))[:, None] * points.mean(0)
    np.testing.assert_allclose(losses, points.var(0).mean() + np.mean(distances**2, axis=1))
    client.delete("points")
