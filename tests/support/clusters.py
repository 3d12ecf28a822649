"""Real Ray clusters, which may start only under tests/cluster/isolated."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from servers import COMMAND, ROOT, Server, eventually

HEAD = "127.0.0.1:6379"


def check_isolated():
    names = [name for _, name in socket.if_nameindex()]
    assert names == ["lo"], "run it as `make test-cluster` does"


@contextmanager
def _process(command, env, says):
    """Yields it and its log, once that says so."""
    check_isolated()
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        path = Path(log.name)
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | env)
        try:
            eventually(
                lambda: says in path.read_text() or process.poll() is not None, path.read_text
            )
            assert process.poll() is None, path.read_text()
            yield process, path
        finally:
            process.terminate()
            process.wait(120)


@contextmanager
def two_nodes(**env):
    """Each declares a GPU that it does not have. Their workers are rigged; see rigged.py."""
    ray = [sys.executable, "-m", "ray.scripts.scripts"]
    check_isolated()
    subprocess.run([*ray, "get-auth-token", "--generate"], check=True, capture_output=True)
    start = [*ray, "start", "--block", "--num-cpus=2"]
    start += ["--num-gpus=1", "--object-store-memory=500000000", "--disable-usage-stats"]
    path = os.pathsep.join(
        filter(None, [str(ROOT / "tests/support"), os.environ.get("PYTHONPATH")])
    )
    env |= {
        "PYTHONPATH": path,
        "PYTHONUNBUFFERED": "1",
        "RAY_preload_python_modules": "rigged_worker",
    }
    with ExitStack() as stack:
        for role in (["--head", "--include-dashboard=false"], [f"--address={HEAD}"]):
            stack.enter_context(_process(start + role, env, "Ray runtime started"))
        yield


@contextmanager
def running_cluster(*flags, **env):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*COMMAND, "cluster", f"--port={port}", "--warm=none", *flags]
    with (
        tempfile.TemporaryDirectory() as cache,
        _process(command, {"GRADSERVE_CACHE_DIR": cache} | env, "Cluster running on") as started,
    ):
        process, log = started
        yield Server(f"http://127.0.0.1:{port}", process, log)
