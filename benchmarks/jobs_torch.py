"""The jobs in PyTorch: eager, under torch.compile, and in float64 as the reference.

A form takes the job, the library, a compiler and the resident tensors. It gives the loss and the
tensors that the loss wants, which may include some that it has worked out in advance.
"""

from functools import partial

import ml_dtypes
import numpy as np
import torch

from benchmarks import jobs_tuned as tuned
from benchmarks.job_measures import flat
from benchmarks.jobs_base import HVP, LEARNING_RATE, TRAINING, Library

# All 252 days in one graph would take minutes to compile.
DAYS_PER_GRAPH = 6

torch.set_float32_matmul_precision("highest")


def as_written(job, xp, compiled, large):
    return compiled(lambda *tensors: job.loss(xp, *tensors)), large


def flat_lookup(job, xp, compiled, large):
    """The gradient of index_select adds atomically, and that of indexing sorts first."""

    def loss(table, interest, age, sex, benefit, premium):
        places = (sex * table.shape[1] + age)[:, None] + xp.arange(tuned.POLICY_YEARS)
        deaths = table.flatten().index_select(0, places.flatten()).view(places.shape)
        return tuned.reserve(xp, deaths, interest, benefit, premium)

    return compiled(loss), large


def loop_of_days(job, xp, compiled, large):
    @compiled
    def days(parameters, price, variance):
        model = parameters[1:].unbind()
        for _ in range(DAYS_PER_GRAPH):
            shocks = torch.randn_like(price), torch.randn_like(price)
            price, variance = tuned.heston_day(xp, model, price, variance, *shocks)
        return price, variance

    def loss(spot, parameters, seed):
        state = spot.repeat(job.rows), parameters[0].repeat(job.rows)
        for _ in range(tuned.HESTON_DAYS // DAYS_PER_GRAPH):
            state = days(parameters, *state)
        return tuned.heston_payoff(xp, state[0])

    return loss, large


def _by_pairs(a, b):
    """Halves the sequence by joining neighbours. Its length must be a power of two."""
    if a.shape[1] == 1:
        return b
    (a_even, a_odd), (b_even, b_odd) = (x.unflatten(1, (-1, 2)).unbind(2) for x in (a, b))
    odd = _by_pairs(a_odd * a_even, torch.addcmul(b_odd, a_odd, b_even))
    return torch.stack([torch.addcmul(b_even, a_even, _delayed(odd)), odd], 2).flatten(1, 2)


def _by_associative_scan(a, b):
    from torch._higher_order_ops.associative_scan import associative_scan

    def joined(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    return associative_scan(joined, (a, b), 1)[1]


def _delayed(x):
    return torch.nn.functional.pad(x[:, :-1], (0, 0, 1, 0))


def recurrence_by(solve, job, xp, compiled, large):
    class Recurrence(torch.autograd.Function):
        """Its gradient is the same recurrence backwards, which is cheaper than autograd's."""

        @staticmethod
        def forward(context, a, b):
            h = solve(a, b)
            context.save_for_backward(a, h)
            return h

        @staticmethod
        def backward(context, out_grad):
            a, h = context.saved_tensors
            b_grad = solve(_delayed(a.flip(1)), out_grad.flip(1)).flip(1)
            return b_grad * _delayed(h), b_grad

    return compiled(lambda *tensors: tuned.recurrence_loss(xp, Recurrence.apply, *tensors)), large


def one_long_cumsum(job, xp, compiled, large):
    """PyTorch has no segmented scan. One sum over all rays needs float64 to keep its digits."""

    def loss(gain, tint, density, rgb, photo, ray, offsets):
        def sum_before(x):
            before = torch.cumsum(x, 0, dtype=torch.float64) - x
            return (before - before.index_select(0, offsets).index_select(0, ray)).to(x.dtype)

        def sum_by_ray(x):
            return torch.zeros_like(photo).index_add(0, ray, x)

        return tuned.packed_rays_loss(xp, sum_before, sum_by_ray, gain, tint, density, rgb, photo)

    *floats, starts, ray = large
    return compiled(loss), [*floats, ray, torch.nonzero(starts)[:, 0].int()]


FORMS = {
    "life_table": {"index_select": flat_lookup, "as written": as_written},
    "heston": {"a loop of days": loop_of_days},
    "recurrence": {"a scan by pairs": partial(recurrence_by, _by_pairs)},
    "packed_rays": {"one float64 cumsum": one_long_cumsum},
}
# These go before the others, and work only under torch.compile on a GPU.
COMPILED_FORMS = {"recurrence": {"associative_scan": partial(recurrence_by, _by_associative_scan)}}


def forms(name, device, is_compiled=False):
    special = COMPILED_FORMS.get(name, {}) if is_compiled and device == "cuda" else {}
    return special | FORMS.get(name, {"as written": as_written})


def on_device(array, device, dtype=None):
    if array.dtype == ml_dtypes.bfloat16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    else:
        tensor = torch.from_numpy(array).to(device, copy=True)
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def library_on(device):
    return Library(
        torch,
        arange=partial(torch.arange, device=device),
        astype=lambda x, dtype: x.to(dtype),
        softplus=torch.nn.functional.softplus,
    )


def prepare(job, arrays, form, device, is_compiled=False, dtype=None):
    """Gives a function that makes a first call, and returns its flat results and a later call."""
    xp = library_on(device)
    compiled = partial(torch.compile, dynamic=False) if is_compiled else _unchanged
    large = [on_device(each, device, dtype) for each in arrays.large]
    # A compiled graph has no second backward pass, so there the whole product is compiled.
    loss, large = form(job, xp, _unchanged if job.kind == HVP else compiled, large)

    def uploaded(arrays):
        return [on_device(each, device, dtype) for each in arrays]

    def parameters():
        return [each.requires_grad_() for each in uploaded(arrays.small)]

    def gradient():
        value = loss(*(small := parameters()), *uploaded(arrays.sent), *large)
        return _on_host([value.detach(), *torch.autograd.grad(value, small)])

    def backward_twice():
        slopes = torch.autograd.grad(
            loss(*(small := parameters()), *large), small, create_graph=True
        )
        return _on_host(torch.autograd.grad(slopes, small, uploaded(arrays.sent)))

    @compiled
    def forward_over_reverse(small, direction):
        slopes = torch.func.grad(lambda small: loss(*small, *large))
        return torch.func.jvp(slopes, (small,), (direction,))[1]

    def compiled_product():
        return _on_host(forward_over_reverse(uploaded(arrays.small), uploaded(arrays.sent)))

    def start_training():
        small = parameters()

        def step():
            value = loss(*small, *uploaded(arrays.sent), *large)
            slopes = torch.autograd.grad(value, small)
            with torch.no_grad():
                torch._foreach_add_(small, slopes, alpha=-LEARNING_RATE)
            return value.item()

        value = step()
        return flat([_on_host([each.detach() for each in small]), value]), step

    if job.kind == TRAINING:
        return start_training
    product = compiled_product if is_compiled else backward_twice
    call = product if job.kind == HVP else gradient
    return lambda: (flat([call()]), call)


def reference(name, job, arrays, device):
    form = next(iter(forms(name, device).values()))
    return prepare(job, arrays, form, device, dtype=torch.float64)()[0]


def _unchanged(function):
    return function


def _on_host(tensors):
    """One copy for all results costs less than one for each."""
    return torch.cat([each.reshape(-1) for each in tensors]).cpu().numpy()
