"""A GARCH likelihood's gradient, as a Python loop and by `scan`, at growing lengths."""

import threading
import time
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import psutil

from benchmarks.report import options_parser, server_hardware, table, write_page
from gradserve import Client
from gradserve.functions import scan
from servers import MIB, running_server

STEPS = (1_000, 10_000, 100_000)
STEPS_PER_TURN = 8
PARAMS = np.array([0.02, 0.05, 0.08, 0.88])


def unrolled(params, returns):
    mu, omega, alpha, beta = params
    e = returns - mu
    variance = np.zeros_like(e)
    variance[0] = e.var()
    for t in range(1, len(e)):
        variance[t] = omega + alpha * e[t - 1] ** 2 + beta * variance[t - 1]
    return np.sum(np.log(variance) + e**2 / variance)


def scanned(params, returns):
    mu, omega, alpha, beta = params
    e = returns - mu
    _, variance = scan(lambda v, x: (omega + alpha * x**2 + beta * v, v), e.var(), e)
    return np.sum(np.log(variance) + e**2 / variance)


@contextmanager
def watching(server):
    """Gives a dict that fills with the peak memory of the server's children, and health's times."""
    seen, done, process = (
        {"memory": 0, "health": []},
        threading.Event(),
        psutil.Process(server.process.pid),
    )

    def watch():
        with httpx.Client(base_url=server.url, timeout=60) as http:
            while not done.wait(0.02):
                with suppress(psutil.Error):
                    used = sum(child.memory_info().rss for child in process.children())
                    seen["memory"] = max(seen["memory"], used)
                start = time.perf_counter()
                http.get("/health/ready")
                seen["health"].append(1000 * (time.perf_counter() - start))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()


def measure(server, client, function, turns):
    returns, seconds = np.random.default_rng(0).standard_t(6, turns), []
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    with watching(server) as seen:
        for shift in (0, 0.001):
            start = time.perf_counter()
            value, _ = client.value_and_grad(function)(PARAMS + shift, returns)
            seconds.append(time.perf_counter() - start)
    np.testing.assert_allclose(value, unrolled(PARAMS + shift, returns), 1e-10)
    record = [each for each in server.records("request") if each["route"] == "graph"][-1]
    sizes = (seen["memory"], max(0, process.memory_info().rss - before))
    return [
        f"{turns:,}",
        f"{(record['received'] - returns.nbytes) / 1024:,.0f}",
        *(f"{each:.2f}" for each in (*seconds, record["ms"]["compute"] / 1000)),
        *(f"{each / MIB:,.0f}" for each in sizes),
        f"{np.percentile(seen['health'] or [0], 99):.0f}",
    ]


def main():
    parser = options_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    options = parser.parse_args()
    with running_server(f"--device={options.device}") as server, Client(server.url) as client:
        measure(server, client, unrolled, 9)
        turns = [steps // STEPS_PER_TURN for steps in STEPS]
        rows = {f: [measure(server, client, f, n) for n in turns] for f in (unrolled, scanned)}
        hardware = server_hardware(client.info())
    columns = ["turns", "steps, KiB", "first call, s", "later call, s", "its compute, s"]
    columns += ["planning process, MiB", "server grows by, MiB", "health p99, ms"]
    write_page(
        options.out / "loops.md",
        "# Loops",
        f"Written by `python -m benchmarks.loops --device {options.device}` on {hardware}. "
        "[The method](../performance.md#loops).",
        f"## A Python loop of {', '.join(f'{n:,}' for n in STEPS)} steps",
        table(columns, rows[unrolled]),
        "## The same turns by `scan`",
        table(columns, rows[scanned]),
    )


if __name__ == "__main__":
    main()
