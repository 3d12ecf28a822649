"""Runs small, hard inputs through gradserve, PyTorch, JAX and Paddle, beside the exact answer."""

from importlib.metadata import version
from math import inf, nan
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import torch

import gradserve_kernels as kernels
from benchmarks.report import options_parser, table, write_page

jax.config.update("jax_enable_x64", True)


class Case(NamedTuple):
    """`exact` was worked out on paper. For set_value, `x` is the value and the gradient is its."""

    op: str
    x: list
    out_grad: object
    exact: list
    dtype: str = "float32"
    porder: float = 2
    index: tuple = ()

    def __str__(self):
        detail = {"p_norm": f", p={self.porder}", "set_value": f" `[{show_index(self.index)}]`"}
        return f"{self.op}{detail.get(self.op, '')}, {self.dtype}"


GRID = [[1, 2, 3], [4, 5, 6]]
# The derivative exists here and fits the dtype, so any other answer is an error.
DEFINED = [
    Case("cumprod", [3, 0, 5, 2], [1, 1, 1, 1], [1, 48, 0, 0]),
    Case("cumprod", [1e-25, 1e-25, 7], [1, 1, 1], [1, 8e-25, 0]),
    Case("cumprod", [1e20, 1e20], [1, 1], [1e20, 1e20]),
    Case("cumprod", [1e-30, 1e-30, 1e30, 1e30], [0, 0, 0, 1], [1e30, 1e30, 1e-30, 1e-30]),
    Case("cumprod", [1e-4, 1e-4, 0.5], [0, 0, 1024], [0.0512, 0.0512, 1.024e-5], "float16"),
    Case("prod", [5, 0, 3], 1, [0, 15, 0]),
    Case("prod", [1e-30, 1e-30, 1e30], 1, [1, 1, 0]),
    Case("prod", [1e300, 1e300, 1e-300, 1e-300], 1, [1e-300, 1e-300, 1e300, 1e300], "float64"),
    Case("p_norm", [3e20, 4e20], 1, [0.6, 0.8]),
    Case("p_norm", [3e-30, 4e-30], 1, [0.6, 0.8]),
    Case("p_norm", [30, 40], 1, [2.38068e-4, 0.999827], porder=30),
    Case("p_norm", [2e-4, 2e-4], 1, [0.62996, 0.62996], "float16", porder=3),
    Case("logsumexp", [1e8, 1e8], 1, [0.5, 0.5]),
    Case("logsumexp", [0, -110], 1e30, [1e30, 1.68891e-18]),
    Case("set_value", [0, 0, 0], GRID, [5, 7, 9], index=np.s_[::-1, :]),
    Case("set_value", [[0], [0], [0]], GRID, [[5], [7], [9]], index=np.s_[:, :, None]),
]
# There is no derivative here, or the libraries define the op differently. `exact` is our rule.
CONVENTIONS = {
    "ties": Case("max", [4, 4, 0], 1, [0.5, 0.5, 0]),
    "ties of magnitudes": Case("p_norm", [5, -5, 2], 1, [0.5, -0.5, 0], porder=inf),
    "a NaN": Case("max", [1, nan, 3], 1, [nan, nan, nan]),
    "a norm of 0": Case("p_norm", [0, 0], 1, [0, 0]),
    "an infinite slope": Case("p_norm", [0, 1, -4], 1, [0, 3, -1.5], porder=0.5),
    "an added epsilon": Case("p_norm", [3e-13, 4e-13], 1, [0.6, 0.8], "float64"),
    "a masked lane": Case("logsumexp", [-inf, -inf], 1, [0, 0]),
    "an infinite entry": Case("logsumexp", [inf, 1], 1, [1, 0]),
    "conjugation": Case("cumprod", [1 + 2j, 3 - 1j], [0, 1], [3 + 1j, 1 - 2j], "complex64"),
    "conjugation in prod": Case("prod", [1 + 2j, 3 - 1j], 1, [3 + 1j, 1 - 2j], "complex64"),
}


def forward(library, norm, logsumexp, case, x):
    if case.op == "set_value":
        target = library.zeros(np.shape(case.out_grad), dtype=x.dtype)
        if library is jnp:
            return target.at[case.index].set(x)
        target[case.index] = x
        return target
    if case.op == "cumprod":
        return library.cumprod(x, 0)
    if case.op == "p_norm":
        return norm(x, case.porder, 0)
    return logsumexp(x, 0) if case.op == "logsumexp" else getattr(library, case.op)(x)


def with_gradserve(case, x, out_grad):
    if case.op == "set_value":
        return kernels.set_value_grad(out_grad, case.index, value_shape=x.shape)[1]
    options = {"porder": case.porder} if case.op == "p_norm" else {}
    return getattr(kernels, f"{case.op}_grad")(x, out_grad, axis=0, **options)


def with_torch(case, x, out_grad):
    leaf = torch.tensor(x, requires_grad=True)
    out = forward(torch, torch.linalg.vector_norm, torch.logsumexp, case, leaf)
    return torch.autograd.grad(out, leaf, torch.tensor(out_grad))[0].resolve_conj().numpy()


def with_jax(case, x, out_grad):
    _, pullback = jax.vjp(lambda x: forward(jnp, jnp.linalg.norm, jax.nn.logsumexp, case, x), x)
    return np.asarray(pullback(out_grad)[0])


def with_paddle(case, x, out_grad):
    leaf = paddle.to_tensor(x, stop_gradient=False)
    out = forward(paddle, paddle.linalg.vector_norm, paddle.logsumexp, case, leaf)
    return paddle.grad(out, leaf, paddle.to_tensor(out_grad))[0].numpy()


LIBRARIES = {
    "gradserve": with_gradserve,
    "PyTorch": with_torch,
    "JAX": with_jax,
    "Paddle": with_paddle,
}


def show(values):
    numbers = (f"{value + 0:.4g}" for value in np.ravel(values).tolist())
    return ", ".join(numbers).replace("e+", "e")


def show_index(index):
    return ", ".join("None" if s is None else f"::{s.step}" if s.step else ":" for s in index)


def answer(name, case, agrees, differs):
    x, out_grad = np.array(case.x, case.dtype), np.array(case.out_grad, case.dtype)
    try:
        got = LIBRARIES[name](case, x, out_grad)
    except (RuntimeError, ValueError, NotImplementedError):
        return "unsupported"
    tolerance = 1e-2 if case.dtype == "float16" else 1e-4
    if np.allclose(np.ravel(got), np.ravel(case.exact), tolerance, 0, equal_nan=True):
        return agrees
    return differs.format(show(got))


def main():
    options = options_parser(__doc__).parse_args()

    def row(case, agrees, differs):
        answers = [answer(name, case, agrees, differs) for name in LIBRARIES]
        return [case, show(case.x), show(case.out_grad), show(case.exact), *answers]

    versions = [("PyTorch", "torch"), ("JAX", "jax"), ("Paddle", "paddlepaddle")]
    write_page(
        options.out / "correctness.md",
        "# Hard inputs in four libraries",
        "Written by `python -m benchmarks.correctness`, on the CPU, with "
        + ", ".join(f"{name} {version(package)}" for name, package in versions)
        + '. "Unsupported" means that the library raised an error.',
        "## Errors",
        "The derivative exists and fits the dtype, so an answer in bold is wrong. For set_value, "
        "`x` is the assigned value, and the gradient is that value's.",
        table(
            ["op", "x", "out_grad", "exact", *LIBRARIES],
            [row(case, "right", "**{}**") for case in DEFINED],
        ),
        "## Conventions",
        "Here there is no derivative, or the libraries define the op differently, so no answer is "
        "wrong. [From Paddle's kernels](../paddle.md) says how to get Paddle's.",
        table(
            ["question", "op", "x", "out_grad", "our rule", *LIBRARIES],
            [[name, *row(case, "the same", "{}")] for name, case in CONVENTIONS.items()],
        ),
    )


if __name__ == "__main__":
    main()
