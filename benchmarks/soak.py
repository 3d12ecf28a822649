"""Memory over 5,000 random requests, and latency beside the worst neighbours. Needs Linux."""

import json
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import httpx
import numpy as np
from tqdm import trange

from benchmarks import sharing
from gradserve import Client
from servers import MIB, assert_own_answer, running_server, tagged_body
from traffic import WITH_PROGRAMS, send_random_requests

MOST_BYTES = 16 * MIB
GAUGES = {
    "process, MiB": "process_resident_memory_bytes",
    "buffers, MiB": "host_bytes held",
    "device, MiB": "device_bytes held",
}


def levels(server, when):
    metrics = server.metrics()
    sizes = (f"{metrics[name] / MIB:,.0f}" for name in GAUGES.values())
    return [when, *sizes, int(metrics["process_open_fds"])]


def soak(server):
    rows = [levels(server, "at the start")]
    for seed in trange(5):
        send_random_requests(server, seed, 1000, MOST_BYTES, WITH_PROGRAMS)
        server.await_idle()
        rows.append(levels(server, f"after {seed + 1},000"))
    return rows


def largest_msgpack(url):
    assert_own_answer(Client(url), 1, 2**26 - 16)


def chunked(url):
    body = memoryview(tagged_body(1, 2**24))
    chunks = (body[start : start + MIB] for start in range(0, len(body), MIB))
    headers = {"Content-Type": "application/msgpack"}
    httpx.post(
        f"{url}/grad/cumprod", content=chunks, headers=headers, timeout=300
    ).raise_for_status()


def largest_json(url):
    numbers = np.random.default_rng(0).uniform(0.1, 1, 2_000_000).round(1).tolist()
    body = json.dumps({"x": numbers, "out_grad": numbers, "axis": 0}, separators=(",", ":"))
    headers = {"Content-Type": "application/json"}
    httpx.post(f"{url}/grad/cumprod", content=body, headers=headers, timeout=300).raise_for_status()


def first_use(url):
    for dtype in ("int32", "int64", "complex64", "complex128"):
        Client(url).cumprod_grad(*np.ones((2, 99), dtype), axis=0)


LOADS = {
    "2 GiB in, 1 GiB out": largest_msgpack,
    "512 MiB in chunks": chunked,
    "16 MB of JSON": largest_json,
    "first use of four dtypes": first_use,
}


def probe_during(server, pool, name):
    times, busy = [], pool.submit(LOADS[name], server.url)
    with httpx.Client(base_url=server.url, timeout=60) as http:
        while not busy.done():
            start = time.perf_counter()
            http.get("/health/ready").raise_for_status()
            times.append(1000 * (time.perf_counter() - start))
            time.sleep(0.01)
    busy.result()
    return [name, len(times), *(f"{n:.1f}" for n in np.percentile(times, [50, 99, 100]))]


def main():
    from benchmarks.report import options_parser, server_hardware, table, write_page

    parser = options_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    options = parser.parse_args()
    flags = [f"--device={options.device}", "--warm=float32,float64", "--trim-seconds=9999"]
    with TemporaryDirectory() as cache:
        env, starts = dict.fromkeys(["CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"], cache), []
        for is_last in (False, True):
            start = time.perf_counter()
            with running_server(*flags, env=env) as server:
                server.await_metrics({"ready": 1})
                starts.append(time.perf_counter() - start)
                if is_last:
                    info, rows = Client(server.url).info(), soak(server)
                    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                        pool.submit(int).result()
                        probes = [probe_during(server, pool, name) for name in LOADS]
        shared, gathers, overrun = sharing.measure(flags, options.device, env)
    hardware = server_hardware(info)
    write_page(
        options.out / "soak.md",
        "# Under load",
        f"Written by `python -m benchmarks.soak --device {options.device}` on {hardware}. "
        "[The method](../operation.md#how-it-is-checked).",
        f"Ready after {starts[0]:.1f} s with no kernels on disk, and {starts[1]:.1f} s with them.",
        "## Memory and descriptors",
        table(["requests", *GAUGES, "descriptors"], rows),
        "## `/health/ready`, in milliseconds",
        "The target is a p99 under 100.",
        table(["during", "probes", "p50", "p99", "worst"], probes),
        "## A small call beside another key, in milliseconds",
        "The target on a GPU is a p99 under 50. The last column is the time from the other key's "
        "hang-up until its jobs have stopped, for which the target is 1,000.",
        table(["the other key runs", "calls", "p50", "p99", "worst", "stops in"], shared),
        f"A job that met its deadline was answered {1000 * overrun:.0f} ms after it.",
        "## Tiny calls at once from one `AsyncClient`",
        table(["calls", "seconds"], [[f"{n:,}", f"{each:.2f}"] for n, each in gathers.items()]),
    )


if __name__ == "__main__":
    main()
