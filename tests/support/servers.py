"""Real server processes on loopback, and requests made without the project's client."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path

import httpx
import msgpack
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import gradserve
from gradserve import AsyncClient, Client

ROOT = Path(__file__).parents[2]
MIB = 2**20
COMMAND = (sys.executable, "-m", "gradserve_service")


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text()

    def records(self, message):
        lines = self.log.splitlines(keepends=True)
        records = [json.loads(line) for line in lines if line.endswith("\n")]
        return [record for record in records if record["message"] == message]

    def metrics(self, **headers):
        """By name and then the labels' values, as in "host_bytes claimed"."""
        text = httpx.get(f"{self.url}/metrics", headers=headers, verify=False).text
        return {
            " ".join([each.name.removeprefix("gradserve_"), *each.labels.values()]): each.value
            for family in text_string_to_metric_families(text)
            for each in family.samples
        }

    def children(self):
        """The ids of the server's child processes, such as one that plans or compiles."""
        return [each.pid for each in psutil.Process(self.process.pid).children()]

    def children_seconds(self):
        """The CPU time that the server's child processes took, counting only those that ended."""
        times = psutil.Process(self.process.pid).cpu_times()
        return times.children_user + times.children_system

    def await_metrics(self, wanted):
        def found():
            metrics = self.metrics()
            return {name: metrics.get(name, 0) for name in wanted}

        eventually(lambda: found() == wanted, found)

    def await_idle(self):
        held = ["in_flight", "host_bytes claimed", "host_bytes lent", "device_bytes claimed"]
        self.await_metrics(dict.fromkeys(held, 0))

    def begin(self, op, body, sent=None, length=None, headers=""):
        """A socket on which a request has been sent, or its first `sent` bytes.

        With None for `op`, the request is a graph's.
        """
        path = httpx.URL(self.url).path.rstrip("/") + (f"/grad/{op}" if op else "/grad")
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), 60)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/msgpack\r\n"
        head += f"{headers}Content-Length: {length or len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body[:sent])
        return connection


def eventually(holds, explain=lambda: ""):
    deadline = time.monotonic() + float(os.environ.get("TEST_PATIENCE", 180))
    while not holds():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)


def answer_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def tagged(tag, rows=40_000):
    """cumprod's inputs along axis 1, and the gradient that only this tag has."""
    ones = np.ones((rows, 4), "float32")
    return ones, tag * ones, tag * ones * np.array([4, 3, 2, 1], "float32")


def tagged_body(tag, rows=40_000):
    x, out_grad, _ = tagged(tag, rows)
    return pack({"x": x, "out_grad": out_grad, "axis": 1})


def assert_own_answer(client, tag, rows=40_000):
    x, out_grad, expected = tagged(tag, rows)
    found = client.cumprod_grad(x, out_grad, axis=1)
    assert np.array_equal(found, expected), (tag, found)


def assert_both_clients_work(url):
    async def with_asyncio():
        x, out_grad, expected = tagged(9, 300_000)
        async with AsyncClient(url) as client:
            assert await client.cumprod_grad(x, out_grad, axis=1, into=x) is x
        np.testing.assert_array_equal(x, expected)

    with Client(url) as client:
        for rows in (1, 300_000, 2):
            assert_own_answer(client, 4, rows)
        with pytest.raises(gradserve.InvalidArgumentError):
            client.sum_grad(1, x_shape=[-1])
        assert "sum" in client.info()["ops"]
    asyncio.run(with_asyncio())


@contextmanager
def running_server(*flags, command=COMMAND, env=None, cwd=None):
    with tempfile.NamedTemporaryFile(suffix=".log") as log, tempfile.TemporaryDirectory() as cache:
        own = {"GRADSERVE_WARM": "none", "GRADSERVE_CACHE_DIR": cache}
        own["GRADSERVE_DATA_DIR"] = f"{cache}/data"
        process = subprocess.Popen(
            [*command, "serve", "--port", "0", *flags],
            stdout=log,
            stderr=log,
            env=os.environ | own | (env or {}),
            cwd=cwd,
        )
        try:
            yield Server(_await_url(process, Path(log.name)), process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def _await_url(process, log_path):
    deadline = time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        if match := re.search(r"running on (https?://[\d.:]+)", log_path.read_text()):
            return match[1]
        if match := re.search(r"running on unix socket (\S+)", log_path.read_text()):
            return f"unix://{match[1]}"
        time.sleep(0.02)
    raise AssertionError(f"the server did not start:\n{log_path.read_text()}")


def tensor(shape, data, dtype="float32"):
    return {"dtype": dtype, "shape": shape, "data": data}


def pack(arguments):
    return msgpack.packb(arguments, default=lambda a: tensor(a.shape, a.tobytes(), a.dtype.name))


def post_to(http, path, request, content_type="application/msgpack", **headers):
    body = pack(request) if isinstance(request, dict) else request
    return http.post(path, content=body, headers={"Content-Type": content_type, **headers})


def post(http, op, *arguments, **headers):
    return post_to(http, f"/grad/{op}", *arguments, **headers)


def gradients(response):
    def as_array(fields):
        if not isinstance(fields.get("data"), bytes):
            return fields
        return np.frombuffer(fields["data"], fields["dtype"]).reshape(fields["shape"])

    assert response.status_code == 200, response.text
    return msgpack.unpackb(response.content, object_hook=as_array)


def graph_request(inputs, steps, output, wrt, **more):
    return {"inputs": inputs, "steps": steps, "output": output, "wrt": wrt, **more}


def run_graph(http, *arguments, **more):
    return gradients(post_to(http, "/grad", graph_request(*arguments, **more)))


def assert_problem(response, status, code, field=None, says=""):
    assert response.headers["Content-Type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"]) == (status, status), problem
    assert (problem["code"], problem.get("field")) == (code, field), problem
    assert says in problem["detail"]
    assert len(response.content) < 1000
