"""The part of the soak in which one key hogs the server, and another makes small calls."""

import asyncio
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing import get_context

import numpy as np
from tqdm import tqdm

import runaways
from gradserve import AsyncClient, BusyError, Client, functions
from servers import assert_own_answer, running_server

KEYS = {"GRADSERVE_API_KEYS": "greedy,modest"}
GREEDY, AS_MODEST = "Authorization: Bearer greedy\r\n", {"Authorization": "Bearer modest"}
PROBE_SECONDS, COPIES = 2.5, 4
FLOOD_PROCESSES, FLOOD_THREADS = 3, 100


def repeated(step, times, shape):
    def function(x):
        x = np.broadcast_to(x, shape) * 1.5
        for _ in range(times):
            x = step(x)
        return np.sum(x)

    return runaways.body_of(function, np.array(1e-5, "f4"))


def runaway_bodies(device):
    side, row = (16384, 2**27) if device == "cuda" else (4096, 2**24)
    return {
        "a broadcasting slip": runaways.body_of(
            lambda w, x, y: sum(runaways.slip(w, x + n, y) for n in range(20)),
            np.array(1, "f4"),
            *runaways.operands(10**6),
        ),
        "complex powers": runaways.hours_of_work(),
        "matrix products": repeated(lambda x: x @ x, 1000, (side, side)),
        "sorts of one row": repeated(lambda x: functions.topk(x, row)[0], 1000, (row,)),
        "scans of one row": repeated(lambda x: np.cumsum(x, 0), 1000, (16 * row,)),
    }


def small_calls(server):
    """Milliseconds of each call. A put on a new connection comes first; then a 1 KiB op and a
    small graph on that handle take turns.
    """
    times, end = [], time.perf_counter() + PROBE_SECONDS
    with Client(server.url, "modest", retries=0) as client:
        slope = client.grad(lambda rate: np.sum(np.cumprod(rate * cash)))
        while (start := time.perf_counter()) < end:
            if not times:
                cash = client.put(np.ones(360, "f4"))
            elif len(times) % 2:
                assert slope(np.float32(1)) == 360 * 361 / 2
            else:
                assert_own_answer(client, 2, 64)
            times.append(1000 * (time.perf_counter() - start))
            time.sleep(0.002)
    return times


def in_flight(server):
    return server.metrics(**AS_MODEST)["in_flight"]


def figures(times):
    return [len(times), *(f"{n:.1f}" for n in np.percentile(times, [50, 99, 100]))]


def beside_runaways(server, body, copies):
    """Gives the small calls' figures, and the milliseconds from a hang-up to an idle server."""
    with ExitStack() as stack:
        for _ in range(copies):
            stack.enter_context(server.begin(None, body, headers=GREEDY))
        # The first use of a kernel compiles it.
        time.sleep(1)
        times = small_calls(server)
        assert in_flight(server) == copies, "a runaway ended by itself"
    start = time.perf_counter()
    while in_flight(server):
        time.sleep(0.005)
    return [*figures(times), f"{1000 * (time.perf_counter() - start):.0f}"]


def flood(url, rows, until):
    def call_on(tag):
        while time.time() < until:
            with suppress(BusyError):
                assert_own_answer(client, tag, rows)

    with Client(url, "greedy") as client, ThreadPoolExecutor(FLOOD_THREADS) as threads:
        list(threads.map(call_on, range(FLOOD_THREADS)))


def beside_a_flood(server, pool, rows):
    until = time.time() + PROBE_SECONDS + 1.5
    floods = [pool.submit(flood, server.url, rows, until) for _ in range(FLOOD_PROCESSES)]
    time.sleep(1)
    times = small_calls(server)
    for each in floods:
        each.result()
    return [*figures(times), ""]


def gathered(server, count):
    async def main():
        async with AsyncClient(server.url, "modest") as client:
            await client.info()
            start = time.perf_counter()
            await asyncio.gather(*(client.sum_grad(n, x_shape=[2]) for n in range(count)))
            return time.perf_counter() - start

    return asyncio.run(main())


def measure(flags, device, env):
    """Gives the table's rows, the seconds of so many async calls, and a deadline's overrun."""
    with running_server(*flags, runaways.NO_DEADLINE, env=env | KEYS) as server:
        small_calls(server)
        rows = [["nothing", *figures(small_calls(server)), ""]]
        for name, body in tqdm(runaway_bodies(device).items()):
            for copies in (1, COPIES):
                rows.append([f"{name}, {copies} at once", *beside_runaways(server, body, copies)])
        with ProcessPoolExecutor(FLOOD_PROCESSES, get_context("spawn")) as pool:
            list(pool.map(flood, *zip(*[(server.url, 1, 0)] * 30, strict=True)))
            for name, count in {"1 KiB": 64, "1 MiB": 2**16}.items():
                threads = FLOOD_PROCESSES * FLOOD_THREADS
                rows.append([f"{threads} threads of {name}", *beside_a_flood(server, pool, count)])
        gathers = {count: gathered(server, count) for count in (100, 400, 1000)}
    with running_server(*flags, "--deadline-seconds=1", env=env) as server:
        # The first run compiles.
        *_, seconds = [runaways.run_out_of_time(Client(server.url)) for _ in range(2)][-1]
    return rows, gathers, seconds - 1
