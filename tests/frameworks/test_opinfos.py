"""PyTorch's own sample inputs for these ops, through the adapter, against its float64 autograd."""

import pytest
import torch

from gradserve.torch import Offload

pytest.importorskip("expecttest", reason="PyTorch's test modules need it")
from torch.testing._internal.common_methods_invocations import op_db

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]


def reduction(name):
    def call(ops, x, dim=None, keepdim=False):
        return getattr(ops, name)(x, dim, keepdim=keepdim)

    return call


def norm(ops, x, ord=2, dim=None, keepdim=False):
    return ops.p_norm(x, ord, dim, keepdim=keepdim)


def slice_scatter(ops, x, value, dim, start, end, step):
    return ops.set_value(x, (*[slice(None)] * (dim % x.ndim), slice(start, end, step)), value)


def select_scatter(ops, x, value, dim, index):
    return ops.set_value(x, (*[slice(None)] * (dim % x.ndim), index), value)


def topk(ops, x, *arguments):
    return ops.topk(x, *arguments)[0]


# By OpInfo's name and variant.
OPS = {
    ("cumprod", ""): (lambda ops, x, dim: ops.cumprod(x, dim), FLOATS + COMPLEX),
    **{(name, ""): (reduction(name), FLOATS + COMPLEX) for name in ("sum", "mean", "prod")},
    **{(name, ""): (reduction(name), FLOATS) for name in ("amax", "amin", "logsumexp")},
    **{(name, "reduction_no_dim"): (reduction(name), FLOATS) for name in ("max", "min")},
    ("linalg.vector_norm", ""): (norm, FLOATS),
    ("topk", ""): (topk, FLOATS),
    ("slice_scatter", ""): (slice_scatter, FLOATS),
    ("select_scatter", ""): (select_scatter, FLOATS),
}
CASES = [(key, dtype) for key, (_, dtypes) in OPS.items() for dtype in dtypes]


def leaves(values, dtype):
    return [v.detach().to(dtype).requires_grad_() if torch.is_tensor(v) else v for v in values]


@pytest.mark.parametrize(("key", "dtype"), CASES, ids=str)
def test_sample_inputs(client, key, dtype):
    (info,) = [each for each in op_db if (each.name, each.variant_test_name) == key]
    wide, ops, count = torch.promote_types(dtype, torch.float64), Offload(client), 0
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", dtype):
        if "dtype" in sample.kwargs:
            continue
        given = [sample.input, *sample.args]
        ours, theirs = leaves(given, dtype), leaves(given, wide)
        out, exact = OPS[key][0](ops, *ours, **sample.kwargs), info.op(*theirs, **sample.kwargs)
        if key[0] == "topk":
            # Which of equals it picks is the forward's business.
            picked = torch.topk(*ours)[1]
            exact = theirs[0].gather(sample.args[1] if sample.args[1:] else -1, picked)
        native = info.op(*ours, **sample.kwargs)
        torch.testing.assert_close(out, native[0] if key[0] == "topk" else native, equal_nan=True)
        out_grad = torch.randn_like(out)
        pairs = [
            torch.autograd.grad(
                y,
                [v for v in xs if torch.is_tensor(v)],
                out_grad.to(y.dtype),
                materialize_grads=True,
            )
            for y, xs in ((out, ours), (exact + 0 * theirs[0].sum(), theirs))
        ]
        for found, wanted in zip(*pairs, strict=True):
            torch.testing.assert_close(
                found, wanted.to(dtype), msg=lambda text, s=sample: f"{text}\n{s}"
            )
        count += 1
    assert count >= 2
