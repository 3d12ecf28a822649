"""The book job through the client, beside PyTorch on the CPU and the GPU; and forward steps."""

import os
import statistics
from functools import partial

import numpy as np
import torch

from benchmarks.report import ms_text, options_parser, table, write_page
from benchmarks.timing import as_ours, as_torch, copy_rate, machine, milliseconds, waiter
from benchmarks.wire import durations
from examples.fit_book import book
from gradserve import Client
from gradserve_kernels.devices import open_device
from servers import running_server
from traced_jobs import graph

SHAPE = (100_000, 360)
STEPS = {
    "cumprod, 16384 x 4096, axis 1": ((16384, 4096), "cumprod", 1),
    "cumprod, 524288 x 128, axis 1": ((524288, 128), "cumprod", 1),
    "cumprod, 32 x 2048 x 1024, axis 1": ((32, 2048, 1024), "cumprod", 1),
    "cumsum, 16384 x 4096, axis 1": ((16384, 4096), "cumsum", 1),
    "cumsum, 1048576 x 64, axis 0": ((1048576, 64), "cumsum", 0),
    "cumsum, 2^26, axis 0": ((2**26,), "cumsum", 0),
}
FUSED = [
    {"name": "a", "op": "multiply", "x": "x", "y": 0.5},
    {"name": "b", "op": "subtract", "x": 1, "y": "a"},
    {"name": "out", "op": "exp", "x": "b"},
]


def torch_book(hazard, cash, device):
    hazard, cash = (torch.from_numpy(each).to(device) for each in (hazard, cash))

    def call():
        shift = torch.tensor(0.1, dtype=hazard.dtype).to(device).requires_grad_()
        value = (torch.cumprod(1 - hazard * shift.exp(), 1) * cash).sum()
        return value.item(), torch.autograd.grad(value, shift)[0].item()

    return call


def median_ms(call, count):
    return statistics.median(durations(call, 0, count + 1)[1:])


def book_rows(device):
    rng = np.random.default_rng(0)
    hazard, cash = rng.random(SHAPE, np.float32) * 0.004, rng.random(SHAPE, np.float32)
    exact = torch_book(hazard.astype("f8"), cash.astype("f8"), device)()
    with running_server(f"--device={device}") as server, Client(server.url) as client:
        kept, function = (client.put(hazard), client.put(cash)), client.value_and_grad(book)
        np.testing.assert_allclose(function(0.1, *kept), exact, 1e-5)
        trip = median_ms(lambda: function(0.1, *kept), 500 if device == "cuda" else 5)
        records = [each for each in server.records("request") if each["route"] == "graph"]
    compute = statistics.median(each["ms"]["compute"] for each in records)
    bodies = records[-1]["received"] + records[-1]["sent"]
    rows = [["gradserve, the whole round trip", trip], ["of which the server's compute", compute]]
    if device == "cuda":
        rows.append(["PyTorch on the same GPU", median_ms(torch_book(hazard, cash, device), 100)])
    for threads in sorted({2, os.cpu_count()}, reverse=True):
        torch.set_num_threads(threads)
        on_cpu = median_ms(torch_book(hazard, cash, "cpu"), 3)
        rows.append([f"PyTorch on {threads} CPU threads", on_cpu])
    return [[name, ms_text(ms)] for name, ms in rows], bodies


def step_row(device, name, shape, steps, native, rate):
    x, wait = 1 + 1e-4 * torch.randn(shape, device=device), waiter(device)
    runner, job = open_device(device), graph({"x": as_ours(x)}, steps, "out", [])
    torch.testing.assert_close(as_torch(runner.run(job, {})["out"]), native(x.double()).float())
    ours, theirs = (
        milliseconds(lambda: runner.run(job, {}), wait),
        milliseconds(lambda: native(x), wait),
    )
    return [name, f"{ours:.3f}", f"{2 * x.nbytes / rate / ours:.0%}", f"{theirs:.3f}"]


def step_rows(device):
    rate, rows = copy_rate(device), []
    for name, (shape, op, axis) in STEPS.items():
        steps = [{"name": "out", "op": op, "x": "x", "axis": axis}]
        rows.append(
            step_row(device, name, shape, steps, partial(getattr(torch, op), dim=axis), rate)
        )
    name = "exp(1 - x * 0.5), 2^26"
    return [*rows, step_row(device, name, (2**26,), FUSED, lambda x: (1 - x * 0.5).exp(), rate)]


def main():
    parser = options_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    options = parser.parse_args()
    hardware, steps = machine(options.device), step_rows(options.device)
    rows, bodies = book_rows(options.device)
    write_page(
        options.out / "graphs.md",
        "# Graphs",
        f"Written by `python -m benchmarks.graphs --device {options.device}` on {hardware}. "
        "[The method](../performance.md#graphs).",
        "## The book's value and gradient, 100,000 x 360 in float32",
        table(["", "ms"], rows),
        f"The request's and the reply's bodies have {bodies:,} bytes between them. The targets "
        "are 2.5 ms for the round trip, a compute time under PyTorch's on the GPU, and 8 KiB.",
        "## Forward steps in float32",
        table(["step", "ms", "reach", "PyTorch, ms"], steps),
    )


if __name__ == "__main__":
    main()
