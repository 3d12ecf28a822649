"""Random graphs, with fan-out, broadcasting, zeros and ties, against PyTorch's float64 autograd."""

import numpy as np
import pytest
import torch

from gradserve_core.indexing import index_lists
from servers import run_graph

SIZES = [1, 2, 3, 4, 8, 37]
SMOOTH = ["exp", "expm1", "tanh", "sigmoid", "negative"]
POSITIVE = ["log", "log1p", "sqrt"]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "not_equal"]


def logsumexp(t, axes, keep):
    """A reference that keeps a tiny positive result, which torch.logsumexp rounds to 0.

    That matters when `abs` comes next, because its gradient is 1 just above 0, but 0 at 0.
    """
    top = t.detach().amax(axes, True)
    is_top = t.detach() == top
    terms = torch.where(is_top, (t - top).expm1(), (t - top).exp())
    result = top + (terms.sum(axes, True) + (is_top.sum(axes, True) - 1)).log1p()
    return result if keep else result.squeeze(axes)


class Builder:
    """Builds one graph twice: as a request's steps, and as PyTorch's tensors."""

    def __init__(self, seed, is_complex):
        self.rng, self.is_complex, self.steps = np.random.default_rng(seed), is_complex, []
        full = self.rng.choice(SIZES, self.rng.integers(1, 4))
        shapes = [full, full, *([self.pick([1, n]) for n in full][n:] for n in (0, 1)), []]
        self.inputs = {f"x{n}": self.numbers(shape) for n, shape in enumerate(shapes)}
        self.values = {n: torch.tensor(a, requires_grad=True) for n, a in self.inputs.items()}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def numbers(self, shape):
        round_ones = self.rng.choice([0, 0, 1, -1, 0.5], shape)
        real = np.where(self.rng.random(shape) < 0.3, round_ones, self.rng.normal(size=shape))
        return (
            np.asarray(real * np.exp(1j * self.rng.normal(size=shape))) if self.is_complex else real
        )

    def add(self, value, op, /, **arguments):
        name = f"s{len(self.steps)}"
        self.steps.append({"name": name, "op": op, **arguments})
        self.values[name] = value
        return name

    def partner(self, x):
        def broadcasts(value):
            pairs = zip(value.shape[::-1], self.values[x].shape[::-1], strict=False)
            return all(a == b or 1 in (a, b) for a, b in pairs) and value.dtype != torch.bool

        return self.pick([name for name, value in self.values.items() if broadcasts(value)])

    def positive(self, x):
        size = self.add(self.values[x].abs(), "abs", x=x)
        return self.add(self.values[size] + 0.25, "add", x=size, y=0.25)

    def axes(self, t):
        return self.rng.permutation(t.ndim)[: self.rng.integers(1, t.ndim + 1)].tolist()

    def index(self, t):
        parts = [slice(None), slice(1, None), slice(None, None, 2), slice(0, 3), 0, -1]
        index = [self.pick(parts[::2] if size == 1 else parts) for size in t.shape]
        index.insert(self.rng.integers(t.ndim + 1), self.pick([None, ...]))
        return tuple(index)

    def unary(self, x, t):
        op = self.pick(SMOOTH + POSITIVE + ["abs"])
        if op in POSITIVE and not t.is_complex():
            t = self.values[x := self.positive(x)]
        return self.add(getattr(torch, op)(t), op, x=x)

    def binary(self, x, t):
        op, y = self.pick(["add", "subtract", "multiply", "divide", "power"]), self.partner(x)
        if op == "divide" and not self.is_complex:
            y = self.positive(y)
        if op == "power" and self.pick([True, False]):
            exponent = self.pick([0, 1, 2, 3])
            return self.add(t**exponent, op, x=x, y=exponent)
        if op == "power":
            t = self.values[x := self.positive(x)]
        function = torch.pow if op == "power" else getattr(torch, op)
        return self.add(function(t, self.values[y]), op, x=x, y=y)

    def choosing(self, x, t):
        op, y = self.pick(["maximum", "minimum", "clip", *COMPARISONS]), self.partner(x)
        if op == "clip":
            return self.add(t.clamp(-0.7, 0.9), op, x=x, min=-0.7, max=0.9)
        result = self.add(getattr(torch, op)(t, self.values[y]), op, x=x, y=y)
        if op not in COMPARISONS:
            return result
        if self.pick([True, False]):
            return self.add(self.values[result] * t, "multiply", x=result, y=x)
        chosen = torch.where(self.values[result], t, self.values[y])
        return self.add(chosen, "where", condition=result, x=x, y=y)

    def summing(self, x, t):
        op, axes, keep = self.pick(["sum", "mean", "prod"]), self.axes(t), self.pick([True, False])
        result = t
        for axis in sorted(axes, reverse=True):
            result = getattr(torch, op)(result, axis, keep)
        return self.add(result, op, x=x, axis=axes, keepdim=keep)

    def norming(self, x, t):
        op = self.pick(["amax", "min", "logsumexp", "frobenius_norm", "p_norm"])
        axes, keep = self.axes(t), self.pick([True, False])
        options = {"porder": self.pick([1, 2, 3, np.inf])} if op == "p_norm" else {}
        if "norm" in op:
            result = torch.linalg.vector_norm(t, options.get("porder", 2), axes, keep)
        else:
            result = {"amax": torch.amax, "min": torch.amin}.get(op, logsumexp)(t, axes, keep)
        return self.add(result, op, x=x, axis=axes, keepdim=keep, **options)

    def scanning(self, x, t):
        op, axis = self.pick(["cumsum", "cumprod"]), self.axes(t)[0]
        exclusive, reverse = self.pick([True, False]), self.pick([True, False])
        t = t.flip(axis) if reverse else t
        if exclusive:
            start = torch.full_like(t.narrow(axis, 0, 1), op == "cumprod")
            t = torch.cat([start, t.narrow(axis, 0, t.shape[axis] - 1)], axis)
        t = getattr(torch, op)(t, axis)
        options = {"axis": axis, "exclusive": exclusive, "reverse": reverse}
        return self.add(t.flip(axis) if reverse else t, op, x=x, **options)

    def ranking(self, x, t):
        axis, largest = self.axes(t)[0], self.pick([True, False])
        if self.pick([True, False]):
            return self.add(t.softmax(axis), "softmax", x=x, axis=axis)
        k = int(self.rng.integers(1, t.shape[axis] + 1))
        best = t.sort(dim=axis, descending=largest, stable=True).values.narrow(axis, 0, k)
        return self.add(best, "topk", x=x, k=k, axis=axis, largest=largest)

    def moving(self, x, t):
        op, index = self.pick(["reshape", "transpose", "slice", "set_value"]), self.index(t)
        if op == "reshape":
            return self.add(t.reshape(-1, t.shape[0]), op, x=x, shape=[-1, t.shape[0]])
        if op == "transpose":
            axes = self.rng.permutation(t.ndim).tolist()
            return self.add(t.permute(axes), op, x=x, axes=axes)
        lists = index_lists(index, t.shape)
        part = self.add(t[index], "slice", x=x, **lists)
        if op == "slice":
            return part
        value = self.pick([self.add(self.values[part].tanh(), "tanh", x=part), "x4"])
        result = t.clone()
        result[index] = self.values[value] if t.is_complex() else self.values[value].real
        if self.values[value].is_complex() and not t.is_complex():
            return part
        return self.add(result, op, x=x, value=value, **lists)

    def multiplying(self, x, t):
        name = f"x{len(self.inputs)}"
        shape = self.pick([(), (*t.shape[:-2], 3), (2, *[1] * (t.ndim - 2), 3), (3,)])
        self.inputs[name] = self.numbers((*shape[:-1], t.shape[-1], *shape[-1:]))
        weights = self.values[name] = torch.tensor(self.inputs[name], requires_grad=True)
        return self.add(t.to(weights.dtype) @ weights, "matmul", x=x, y=name)

    def grow(self):
        x = self.pick([n for n, value in self.values.items() if value.dtype != torch.bool][-6:])
        t, kinds = self.values[x], [self.unary, self.binary, self.binary, self.binary]
        kinds += [self.summing, self.scanning, self.moving, self.multiplying] * (0 < t.ndim < 6)
        if not self.is_complex:
            kinds += [self.choosing] + [self.norming, self.ranking] * (t.ndim > 0)
        return self.pick(kinds)(x, t)

    def finish(self, length):
        """The last value, plus the sums of some others, so that many steps matter."""
        names = [self.grow() for _ in range(length)]
        out = names[-1]
        for name in names[-2::-3]:
            part = self.add(self.values[name].sum(), "sum", x=name)
            out = self.add(self.values[out] + self.values[part], "add", x=out, y=part)
        return out


def agrees(http, seed, is_complex):
    """False if the graph leaves the numbers that can be compared."""
    builder = Builder(seed, is_complex)
    output = builder.finish(3 + seed % 17)
    out, leaves = builder.values[output], [builder.values[name] for name in builder.inputs]
    out_grad = builder.numbers(out.shape)
    out_grad = out_grad if out.is_complex() else np.asarray(out_grad.real)
    grads = torch.autograd.grad(out, leaves, torch.tensor(out_grad), materialize_grads=True)
    scale = max(each.detach().abs().nan_to_num(np.inf).max() for each in (*grads, out * 1.0))
    if not (
        scale < 1e6
        and all(
            (each.abs() < 1e6).all() for each in builder.values.values() if each.dtype != torch.bool
        )
    ):
        return False
    reply = run_graph(
        http, builder.inputs, builder.steps, output, [*builder.inputs], out_grad=out_grad
    )
    for found, wanted in zip([reply["out"], *reply["grads"].values()], [out, *grads], strict=True):
        expected = wanted.detach().resolve_conj().numpy()
        np.testing.assert_allclose(
            found,
            expected,
            1e-9,
            1e-11 * (1 + scale.item()),
            err_msg=f"{seed}: {builder.steps}",
            strict=True,
        )
    return True


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_real_graphs(http, first):
    assert sum(agrees(http, seed, False) for seed in range(first, first + 100)) > 75


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_complex_graphs(http, first):
    assert sum(agrees(http, seed, True) for seed in range(first, first + 100)) > 40
