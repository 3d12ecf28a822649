"""Times round trips on loopback beside raw TCP, with peak memory and throughput. Needs Linux."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from benchmarks.wire_peers import ASYNC, INTO, OBVIOUS, OURS, RAW, TESSERACT, UNIX, caller
from gradserve import Client

KIB, MIB = 2**10, 2**20
SIZES = {"1 KiB": KIB, "1 MiB": MIB, "64 MiB": 64 * MIB, "640 MiB": 640 * MIB}
LANE = 256
PEERS = (RAW, OBVIOUS, TESSERACT)


class Trip(NamedTuple):
    """Memory is the peak's growth over idle, as a multiple of request plus reply."""

    milliseconds: float
    client_memory: float = 0
    server_memory: float = 0


@contextmanager
def server(way, device):
    """Yields the URL and the process id of a new server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        address, url = ("127.0.0.1", port), f"http://127.0.0.1:{port}"
        command = ["gradserve_service", "serve", f"--device={device}", f"--port={port}"]
        command.append("--warm=float32")
        if way == UNIX:
            address, url = f"{folder}/socket", f"unix://{folder}/socket"
            command.append(f"--uds={address}")
        elif way == TESSERACT:
            command = ["tesseract_core.runtime.cli", "serve", "--host=127.0.0.1", f"--port={port}"]
        elif way in (RAW, OBVIOUS):
            command = ["benchmarks.wire_peers", "raw" if way == RAW else "obvious", str(port)]
        settings = {
            "TESSERACT_API_PATH": str(Path(__file__).with_name("tesseract_api.py")),
            "TESSERACT_OUTPUT_FORMAT": "json+base64",
            "TESSERACT_OUTPUT_PATH": folder,
        }
        with open(f"{folder}/log", "w+") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *command], env=os.environ | settings, stdout=log, stderr=log
            )
            try:
                while not listening(address):
                    if process.poll() is not None:
                        raise SystemExit(Path(log.name).read_text())
                    time.sleep(0.05)
                while way not in PEERS and '"ready"' not in Path(log.name).read_text():
                    time.sleep(0.05)
                yield url, process.pid
            finally:
                process.kill()
                process.wait()


def listening(address):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as probe:
        return probe.connect_ex(address) == 0


def memory(pid, field):
    return KIB * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def checked_caller(way, url, size):
    rng = np.random.default_rng(0)
    x, out_grad = (rng.random((size // 4 // LANE, LANE), np.float32) for _ in range(2))
    x *= 0.02
    x += 0.99
    call = caller(way, url, x, out_grad)
    rows = slice(None, None, max(1, len(x) // 50))
    sample, grads = x[rows].astype(float), out_grad[rows]
    exact = sample * grads
    if way not in PEERS:
        exact = np.cumsum((np.cumprod(sample, 1) * grads)[:, ::-1], 1)[:, ::-1] / sample
    np.testing.assert_allclose(call()[rows], exact, 1e-6)
    return call


def durations(call, seconds, fewest):
    times, end = [], time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return times


def round_trip(way, url, server_pid, server_idle, size):
    """Runs in a new process, whose peak memory is therefore this size's."""
    checked_caller(way, url, KIB)
    idle = {"self": memory("self", "VmRSS"), server_pid: server_idle}
    times = durations(
        checked_caller(way, url, size),
        0.7,
        3 if size > 64 * MIB or way in (OBVIOUS, TESSERACT) else 9,
    )
    return Trip(np.median(times), *((memory(pid, "VmHWM") - idle[pid]) / 3 / size for pid in idle))


def taking_turns(urls, size):
    """Each way's median. Short trips take turns, so that a machine's drift meets all alike."""
    calls = {way: checked_caller(way, url, size) for way, url in urls.items()}
    turns = [[np.median(durations(call, 0.05, 5)) for call in calls.values()] for _ in range(11)]
    return {way: Trip(median) for way, median in zip(calls, np.median(turns, 0), strict=True)}


def load(url, threads, start):
    calls = [checked_caller(OURS, url, MIB) for _ in range(threads)]
    time.sleep(max(0, start - time.time()))
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(lambda call: durations(call, 2, 1), calls)))


def throughput(url, pool, clients):
    processes, start = min(clients, 8), time.time() + 1
    parts = [pool.submit(load, url, clients // processes, start) for _ in range(processes)]
    times = np.concatenate([part.result() for part in parts])
    rate = 1000 * clients / times.mean()
    percentiles = [f"{value:.1f}" for value in np.percentile(times, [50, 99])]
    return [clients, f"{rate:,.0f}", f"{rate * 3 * MIB / 1e9:.1f}", *percentiles]


def report(trips, loads, info, options):
    from benchmarks.report import ms_text, plot_bars, server_hardware, table, write_page

    def rows(cell, sizes):
        return [
            [way, *(cell(by[n]) if n in by else "" for n in sizes)] for way, by in trips.items()
        ]

    def ratio(slower, faster, size, other_size=None):
        first, second = trips[slower][size], trips[faster][other_size or size]
        return f"{first.milliseconds / second.milliseconds:.2f}"

    large = list(SIZES)[2:]
    targets = [
        ["`Client` over raw TCP, 64 MiB", ratio(OURS, RAW, "64 MiB"), "at most 1.6"],
        ["the obvious build over `Client`, 64 MiB", ratio(OBVIOUS, OURS, "64 MiB"), "at least 10"],
        ["the same, 1 MiB", ratio(OBVIOUS, OURS, "1 MiB"), "at least 3"],
        ["the same, 1 KiB", ratio(OBVIOUS, OURS, "1 KiB"), "at least 1"],
        ["`Client`, 640 MiB over 64 MiB", ratio(OURS, OURS, "640 MiB", "64 MiB"), "about 10"],
    ]
    on_gpu = options.device == "cuda"
    hardware = server_hardware(info)
    peer = f", with tesseract-core {version('tesseract-core')}" if options.tesseract else ""
    command = f"python -m benchmarks.wire --device {options.device}" + " --tesseract" * bool(peer)
    stem = options.out / f"wire-{options.device}"
    write_page(
        stem.with_suffix(".md"),
        f"# The wire, to a {'GPU' if on_gpu else 'CPU'} server",
        f"Written by `{command}` on {hardware}{peer}. [The method](../performance.md#the-wire).",
        "## Milliseconds for a round trip, by the size of one tensor",
        table(["", *SIZES], rows(lambda trip: ms_text(trip.milliseconds), SIZES)),
        f"![Each way's speed beside raw TCP]({stem.name}.png)",
        *[table(["ratio of times", "measured", "target"], targets)] * on_gpu,
        "## Peak memory",
        "Growth over idle as a multiple of request plus reply: the client's, then the server's. "
        "The client's includes its own inputs. The target is at most 1.25.",
        table(
            ["", *large],
            rows(lambda trip: f"{trip.client_memory:.2f}, {trip.server_memory:.2f}", large),
        ),
        "## Throughput with 1 MiB tensors",
        table(["clients", "requests/s", "GB/s", "p50, ms", "p99, ms"], loads),
    )
    bars = {
        way: {n: 100 * trips[RAW][n].milliseconds / trip.milliseconds for n, trip in by.items()}
        for way, by in trips.items()
        if way != RAW
    }
    plot_bars(
        stem.with_suffix(".png"), hardware, "raw TCP's time / time, %; longer is better", bars
    )


def main():
    # Late, or every client process would load matplotlib.
    from benchmarks.report import options_parser

    parser = options_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--tesseract", action="store_true", help="needs tesseract-core[runtime]")
    options, spawn = parser.parse_args(), get_context("spawn")

    ways = [RAW, OURS, INTO, UNIX, ASYNC, OBVIOUS] + [TESSERACT] * options.tesseract
    trips = {way: {} for way in ways}
    with ExitStack() as stack:
        servers = {way: stack.enter_context(server(way, options.device)) for way in ways}
        urls = {way: url for way, (url, _) in servers.items()}
        fresh = stack.enter_context(ProcessPoolExecutor(1, spawn, max_tasks_per_child=1))
        for name, size in tqdm(SIZES.items()):
            if size <= MIB:
                found = fresh.submit(taking_turns, urls, size).result()
                if size == KIB:
                    servers = {w: (*servers[w], memory(servers[w][1], "VmRSS")) for w in ways}
            else:
                chosen = ways if size <= 64 * MIB else [RAW, OURS]
                found = {w: fresh.submit(round_trip, w, *servers[w], size).result() for w in chosen}
            for way, trip in found.items():
                trips[way][name] = trip
        url, pool = urls[OURS], stack.enter_context(ProcessPoolExecutor(8, spawn))
        list(pool.map(time.sleep, [0.5] * 8))
        loads = [throughput(url, pool, clients) for clients in (1, 8, 64)]
        report(trips, loads, Client(url).info(), options)


if __name__ == "__main__":
    main()
