"""Real server processes on loopback, and requests made without the project's client."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgpack
import numpy as np

ROOT = Path(__file__).parent.parent
COMMAND = (sys.executable, "-m", "gradserve_service")


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text()


@contextmanager
def running_server(*flags, command=COMMAND, env=None, cwd=None):
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*command, "serve", "--port", "0", *flags],
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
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


def post(http, op, request, content_type="application/msgpack", **headers):
    body = pack(request) if isinstance(request, dict) else request
    return http.post(f"/grad/{op}", content=body, headers={"Content-Type": content_type, **headers})


def gradients(response):
    assert response.status_code == 200, response.text
    return {
        name: np.frombuffer(each["data"], each["dtype"]).reshape(each["shape"])
        for name, each in msgpack.unpackb(response.content).items()
    }


def assert_problem(response, status, code, field=None, says=""):
    assert response.headers["Content-Type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"]) == (status, status), problem
    assert (problem["code"], problem.get("field")) == (code, field), problem
    assert says in problem["detail"]
    assert len(response.content) < 1000
