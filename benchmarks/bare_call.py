"""The least that a remote call can cost: `http.client`, a bare ASGI function and one CUDA graph."""

import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import numpy as np

NUMBERS = 360
SOURCE = """
extern "C" __global__ void twice(const float* x, float* out) {
  out[threadIdx.x] = 2 * x[threadIdx.x];
}
"""


def doubler(device):
    """An input, an output, and a function that fills the second from the first."""
    if device == "cpu":
        x, out = np.zeros((2, NUMBERS), np.float32)
        return x, out, lambda: np.multiply(x, 2, out)
    import cupy
    import cupyx

    # The kernel reads and writes pinned host memory, as the service's do for small tensors.
    x, out = cupyx.zeros_pinned((2, NUMBERS), np.float32)
    launch = (1,), (NUMBERS,), (np.uint64(x.ctypes.data), np.uint64(out.ctypes.data))
    kernel, stream = cupy.RawKernel(SOURCE, "twice"), cupy.cuda.Stream(non_blocking=True)
    with stream:
        kernel(*launch)
        stream.synchronize()
        stream.begin_capture()
        kernel(*launch)
        graph = stream.end_capture()

    # The graph does not keep its kernel loaded, so this function holds on to it.
    def replay(kernel=kernel):
        graph.launch(stream)
        stream.synchronize()

    return x, out, replay


def serve(device, descriptor):
    import uvicorn

    x, out, compute = doubler(device)
    headers = [(b"content-length", b"%d" % out.nbytes)]

    async def app(scope, receive, send):
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message["body"]
        x[:] = np.frombuffer(body, np.float32)
        compute()
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": out.tobytes()})

    quiet = {"log_level": "error", "access_log": False, "server_header": False}
    config = uvicorn.Config(app, lifespan="off", proxy_headers=False, ws="none", **quiet)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


@contextmanager
def bare_server(device):
    """Yields the port of a new server. A connection waits there until the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", "benchmarks.bare_call", device, str(descriptor)]
        process = subprocess.Popen(command, pass_fds=[descriptor])
    try:
        yield port
    finally:
        process.kill()
        process.wait()


@contextmanager
def bare_call(port):
    """Yields a call whose result has been checked."""
    x = np.arange(NUMBERS, dtype=np.float32)
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:

        def call():
            connection.request("POST", "/", x.tobytes())
            return np.frombuffer(connection.getresponse().read(), np.float32)

        np.testing.assert_array_equal(call(), 2 * x)
        yield call


if __name__ == "__main__":
    serve(*sys.argv[1:])
