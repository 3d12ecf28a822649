"""Checks each gradient, then times gradserve, PyTorch, JAX and a plain copy in one run."""

import os
from statistics import geometric_mean
from typing import NamedTuple

# Or JAX takes most of the GPU's memory from the other two.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import torch
import torch._functorch.config
from tqdm import tqdm

from benchmarks.report import options_parser, plot_bars, table, write_page
from benchmarks.timing import as_torch, copy_rate, machine, milliseconds, waiter
from benchmarks.workloads import WORKLOADS

OURS, EAGER, COMPILED, JAX = "gradserve", "PyTorch", "torch.compile", "JAX"


class Result(NamedTuple):
    floor: float
    times: dict[str, float]
    errors: dict[str, float]


def torch_backward(forward, inputs, out_grad):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = forward(*leaves)

    def backward():
        # sum's gradient is a broadcast view until something needs its elements.
        gradients = torch.autograd.grad(out, leaves, out_grad, retain_graph=True)
        return [gradient.contiguous() for gradient in gradients]

    return backward


def jax_backward(forward, inputs, out_grad):
    _, pullback = jax.jit(lambda *xs: jax.vjp(forward, *xs))(*map(jax.dlpack.from_dlpack, inputs))
    apply, cotangent = jax.jit(lambda f, g: f(g)), jax.dlpack.from_dlpack(out_grad)
    return lambda: apply(pullback, cotangent)


def peers(workload, inputs, out_grad, device):
    """Each peer's name, its call, and how to wait for it."""
    wait = waiter(device)
    yield EAGER, torch_backward(workload.torch_forward, inputs, out_grad), wait
    if device == "cuda":
        if workload.compiles:
            torch.compiler.reset()
            compiled = torch.compile(workload.torch_forward, dynamic=False)
            yield COMPILED, torch_backward(compiled, inputs, out_grad), wait
        yield JAX, jax_backward(workload.jax_forward, inputs, out_grad), jax.block_until_ready


def error(gradients, exact):
    pairs = zip(gradients, exact, strict=True)
    return max(float((as_torch(got) - want).norm() / want.norm()) for got, want in pairs)


def measure(workload, device, rate):
    torch.manual_seed(0)
    inputs = workload.inputs(device)
    out_grad = torch.randn_like(workload.torch_forward(*inputs)).contiguous()
    doubles = [tensor.double() for tensor in inputs]
    exact = torch_backward(workload.torch_forward, doubles, out_grad.double())()
    ours, read = workload.ours(inputs, out_grad)
    moved = sum(tensor.nbytes for tensor in (*read, *inputs))

    result = Result(moved / rate, {}, {})
    for name, call, wait in [
        (OURS, ours, waiter(device)),
        *peers(workload, inputs, out_grad, device),
    ]:
        wait(gradients := call())
        result.errors[name] = error(gradients, exact)
        if name == OURS and not result.errors[name] < 8 * torch.finfo(workload.dtype).eps:
            raise SystemExit(f"{workload.name} is wrong: its error is {result.errors[name]:.1e}")
        result.times[name] = milliseconds(call, wait)
    return result


def report(workloads, results, device, rate, folder):
    names = [OURS, EAGER, COMPILED, JAX] if device == "cuda" else [OURS, EAGER]

    def cells(values, form):
        return [format(values[name], form).rstrip(".") if name in values else "" for name in names]

    times, errors, reach, leads = [], [], {}, {}
    for workload, result in zip(workloads, results, strict=True):
        reach[workload.name] = {name: 100 * result.floor / ms for name, ms in result.times.items()}
        lead = min(ms for name, ms in result.times.items() if name != OURS) / result.times[OURS]
        leads.setdefault("cumprod" if workload.op == "cumprod" else "the rest", []).append(lead)
        row = [workload.name, workload, *cells(result.times, "#.3g")]
        row.append(f"{lead:.2f}" if lead >= 1 else f"**{lead:.2f}, behind**")
        if device == "cuda":
            row += [
                f"{result.floor:.3f}",
                f"{reach[workload.name][OURS]:.0f}%",
                f"{workload.target}%",
            ]
        times.append(row)
        errors.append([workload.name, *cells(result.errors, ".0e")])

    means = ", ".join(f"{geometric_mean(each):.2f} for {ops}" for ops, each in leads.items())
    extra = ["floor", "reach", "target"] if device == "cuda" else []
    stem = folder / f"kernels-{device}"
    write_page(
        stem.with_suffix(".md"),
        f"# Kernels on the {'GPU' if device == 'cuda' else 'CPU'}",
        f"Written by `python -m benchmarks.kernels --device {device}` on {machine(device)}. "
        f"A copy moved {rate / 1e6:,.0f} GB/s. [The method](../performance.md).",
        "## Milliseconds for one backward call",
        table(["workload", "input", *names, "lead", *extra], times),
        f"The lead is the fastest peer's time over ours. Its geometric mean is {means}.",
        f"![Each one's share of the memory limit]({stem.name}.png)",
        "## Error",
        "The norm of the difference from PyTorch's float64 gradient, over that gradient's norm.",
        table(["workload", *names], errors),
    )
    plot_bars(stem.with_suffix(".png"), machine(device), "floor / time, %; longer is better", reach)


def main():
    parser = options_parser(__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("prefix", nargs="*", help="run only the workloads that start so")
    options = parser.parse_args()
    # retain_graph, which lets one forward serve every timed backward, rules out donated buffers.
    torch._functorch.config.donated_buffer = False

    workloads = [each for each in WORKLOADS if each.name.startswith(tuple(options.prefix) or "")]
    if options.device == "cpu":
        workloads = [workload.quartered() for workload in workloads]
    rate = copy_rate(options.device)
    results = [measure(workload, options.device, rate) for workload in tqdm(workloads)]
    report(workloads, results, options.device, rate, options.out)


if __name__ == "__main__":
    main()
