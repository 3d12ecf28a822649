"""A forward computation and its backward, as one job.

steps/ has each step's rules, written in nodes. `tape` runs through a request's steps and back,
`fusion` joins elementwise nodes, and `schedule` orders the kernels and their buffers.
"""

from collections.abc import Mapping, Sequence
from threading import Lock
from typing import Any

import msgspec
from cachetools import LRUCache, cached

from gradserve_core.checks import check_flag
from gradserve_core.dtypes import Tensor, TensorType
from gradserve_core.options import pack_options
from gradserve_kernels.graph.schedule import Schedule, schedule
from gradserve_kernels.graph.tape import Tape
from gradserve_kernels.runtime.job import Culprit, Job

# The plans that are kept may have this many kernel runs and kilobytes of requests between them.
MOST_CACHED = 20_000


def graph(
    inputs: Mapping[str, Tensor],
    steps: Sequence[Mapping[str, Any]],
    output: str,
    wrt: Sequence[str],
    out_grad: Tensor | None = None,
    return_out: bool = True,
) -> Job:
    """Runs `steps` on `inputs`, and gives `output` and its gradients for the inputs in `wrt`.

    A step has a `name`, an `op`, and operands that are earlier names or numbers. `out_grad` is
    needed unless the output is 0-d or `wrt` is empty.
    """
    options = pack_options({"steps": steps, "output": output, "wrt": wrt})
    outlines = tuple((name, TensorType(each.shape, each.dtype)) for name, each in inputs.items())
    seed = None if out_grad is None else TensorType(out_grad.shape, out_grad.dtype)
    plan, used, heaviest, _ = _plan(options, outlines, seed, check_flag("return_out", return_out))
    tensors = {f"inputs.{name}": tensor for name, tensor in inputs.items()} | {"out_grad": out_grad}
    needed = {name: tensor for name, tensor in tensors.items() if name in used}
    costs = (plan.peak_bytes, plan.work, len(plan.runs), heaviest)
    return Job(__name__, plan, needed, plan.outputs, *costs)


def arranged(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """A graph's outputs, or what stands for them, in the form of its reply."""
    grads = {name.removeprefix("grads."): each for name, each in outputs.items() if name != "out"}
    return {name: outputs[name] for name in outputs.keys() & {"out"}} | {"grads": grads}


@cached(LRUCache(MOST_CACHED, getsizeof=lambda entry: entry[-1]), lock=Lock())
def _plan(
    options: bytes,
    inputs: tuple[tuple[str, TensorType], ...],
    out_grad: TensorType | None,
    return_out: bool,
) -> tuple[Schedule, set[str], Culprit | None, int]:
    """With the names of the buffers that it uses, its heaviest step and its weight in the cache."""
    request, tape = msgspec.msgpack.decode(options), Tape(dict(inputs))
    tape.record(request["steps"])
    out = tape.output(request["output"])
    grads = tape.gradients(request["output"], request["wrt"], out_grad)
    wanted = {f"grads.{name}": node for name, node in grads.items()}
    plan = schedule({"out": out} | wanted if return_out else wanted)
    used = {name for run in plan.runs for _, name, _ in run.tensors}
    weight = 1 + len(plan.runs) + len(inputs) + len(options) // 1024
    return plan, used, tape.heaviest_step(request["output"]), weight
