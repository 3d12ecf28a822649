"""Traced NumPy functions. Values are held to NumPy's, and gradients to its central differences."""

import asyncio
import math

import ml_dtypes
import numpy as np
import pytest

import gradserve
from gradserve import AsyncClient, functions
from traced_functions import differences

RNG = np.random.default_rng(0)
X, Y, ROW = RNG.normal(size=(3, 4)), RNG.uniform(0.5, 2, (3, 4)), RNG.normal(size=4)


def accumulating(x, y):
    total, same = np.zeros_like(x), x.copy()
    alias = total
    for row in y:
        total += x * row
    same[1, ::2] = y[0, :2]
    same[0] = 7
    return alias * same


def through_views(x, y):
    z, scalar = x * y, np.zeros_like(x[0, 0, ...])
    column, same = z[:, 1], z.astype("f8", copy=False)
    z[1:] += y[:-1]
    column[::2] *= x[0, :2]
    same[0] = z[2]
    scalar[...] = column[1]
    return z * column[:, None] + scalar


def reusing_a_buffer(x, y):
    weights, total = np.ones(4), 0
    for _ in range(2):
        total = total + x * weights + y * np.broadcast_to(weights, (3, 4))
        weights *= 3
    return total * y


CASES = {
    "operators": lambda x, y: (-x + 2) * y / (1 - y * 9) - +(y**x) + 2**x + abs(x) ** 3,
    "functions": lambda x, y: np.exp(x) * np.expm1(x) + np.log(y) * np.log1p(y) + np.sqrt(y),
    "more functions": lambda x, y: np.tanh(x) + np.square(x) * np.log2(y) + np.log10(y),
    "logaddexp": lambda x, y: np.logaddexp(x, y) + np.logaddexp(x, x) + np.logaddexp(0, 800 * y),
    "extremes": lambda x, y: np.maximum(x, y - 1) * np.minimum(0.3, x),
    "clip": lambda x, y: x.clip(-0.5, 0.5) + np.clip(y, x, None) + np.clip(x, min=y - 2, max=y - 1),
    "masks": lambda x, y: np.where((x > 0) & ~(y <= 1) | (x == y), x, 2 * y) + (x < 0) * y,
    "a mask's sum": lambda x, y: x / np.sum(y >= 1) + np.where(ROW > 0, x, y) * np.mean(x != 0),
    "constants": lambda x, y: ROW * x + [1, 2, 3, 4] * y + np.arange(4, dtype="u1") * x,
    "long integers": lambda x, y: x * 10**20 / 2**64 + np.clip(y, None, 2**63) + (y > -(2**70)),
    "reductions": lambda x, y: x.sum(0) * y.mean() + np.prod(x, axis=0) + x.max() - np.amin(y, 0),
    "keepdims": lambda x, y: x / np.sum(y, (-1,), keepdims=True) + np.sum(x, axis=()),
    "spread": lambda x, y: x.var(1, ddof=1) + np.std(y),
    "scans": lambda x, y: np.cumprod(x, axis=1) * y.cumsum(0) + np.cumsum(x).reshape(3, -1),
    "norms": lambda x, y: np.linalg.norm(x, axis=0) + np.linalg.norm(y) * np.linalg.norm(x, 3, 0),
    "matrix norms": lambda x, y: sum(np.linalg.norm(x * y, n) for n in ("fro", 1, -1, np.inf)),
    "vector norms": lambda x, y: sum(np.linalg.vector_norm(x * y, ord=n) for n in (0, -2, -np.inf)),
    "products": lambda x, y: x @ y.T @ x @ ROW + np.dot(ROW, y.T) + x[0].dot(y[1]),
    "stacks": lambda x, y: (
        (x.reshape(2, 1, 2, 3) @ y.reshape(2, 3, 2)) * (x[0, :3] @ y.reshape(2, 3, 2))
    ),
    "views": lambda x, y: x.T[::-2, None, 1:] * np.flip(y, 1).transpose(1, 0)[:2, 0, ..., None],
    "axes": lambda x, y: np.moveaxis(np.expand_dims(x, 1), 0, -1).squeeze() * y.swapaxes(0, 1),
    "joining": lambda x, y: np.concatenate([np.diff(x), np.ones_like(y[:, :1]), y], 1).ravel(),
    "stacking": lambda x, y: np.stack([x, y], -1) * np.broadcast_to(y[..., None], (5, 3, 4, 2)),
    "complex": lambda x, y: (
        np.abs(np.exp(x * 1j + 0.5) * y + np.sqrt(x + 2j)) + np.linalg.norm(x + 1j)
    ),
    "through views": through_views,
    "in place": accumulating,
    "a buffer that changes": reusing_a_buffer,
    "own scans": lambda x, y: (
        functions.cumprod(x, 1, exclusive=True)
        * functions.cumsum(y, 0, exclusive=True, reverse=True)
    ),
    "own functions": lambda x, y: (
        functions.softmax(x, 0) * functions.sigmoid(y) + functions.logsumexp(x * y, 0)
    ),
    "topk": lambda x, y: math.prod(functions.topk(x, 2)) + functions.topk(y, 2, largest=False)[0],
    "set_value": lambda x, y: functions.set_value(x, np.s_[::-2, 1:], y[0, 1:]) * x,
    "a long integer set": lambda x, y: functions.set_value(x, 0, 10**20) / 2**66 * y,
    "a mask set": lambda x, y: functions.set_value(x > 9, np.s_[:2], (y * (x > 0) / 4)[:2]) * x,
    "a result's dtype": lambda x, y: np.mean(9 * y, 0, int) * x + np.sum(x, 0, bool) * y,
    "flat scans": lambda x, y: functions.cumsum(x, None, reverse=True) * y.ravel(),
    "one unused": lambda x, y: x,
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_against_numpy(client, function):
    expected = function(X.copy(), Y.copy())
    out, pullback = client.vjp(function, X, Y)
    np.testing.assert_allclose(out, expected, 1e-12, 1e-14, strict=True)
    weights = np.random.default_rng(1).normal(size=out.shape)
    for place, grad in enumerate(pullback(weights)):
        np.testing.assert_allclose(grad, differences(function, [X, Y], place, weights), 1e-5, 1e-5)


@pytest.mark.parametrize("first", ["float16", "float32", "int32", "int64", "complex64"])
@pytest.mark.parametrize("second", ["float32", "float64", "int32", 3, 0.5, True])
def test_dtypes_promote_as_in_numpy(client, first, second):
    x = np.arange(1, 7).astype(first)
    y = x.real[::-1].astype(second) if isinstance(second, str) else second
    for function in (
        lambda x, y: x * y - x,
        lambda x, y: np.abs(x) / y,
        lambda x, y: np.where(x == y, x, y),
        lambda x, y: np.sum(x) + np.cumprod(x) * y,
        lambda x, y: np.sqrt(x) + x.mean() + x**y,
        lambda x, y: x @ x,
    ):
        expected = function(x, y)

        def traced(x, function=function, expected=expected):
            result = function(x, y)
            assert (result.shape, result.ndim) == (expected.shape, expected.ndim)
            assert result.dtype == expected.dtype
            return result

        with client.put(x) as resident:
            out, _ = client.vjp(traced, resident, argnums=())
        np.testing.assert_allclose(out, expected, 4e-3 if first == "float16" else 1e-6, strict=True)


def book(shift, hazard, cash):
    return np.sum(np.cumprod(1 - hazard * np.exp(shift), axis=1) * cash)


HAZARD, CASH = np.array([[0.5, 0.5], [1, 0.25]], "f4"), np.array([[8, 16], [32, 64]], "f4")
# With e = exp(shift): 8 (1 - e/2) + 16 (1 - e/2)^2 + 32 (1 - e) + 64 (1 - e) (1 - e/4), at e = 1.
BOOK, BY_SHIFT, BY_CASH = 8, -4 - 8 - 32 - 48, [[0.5, 0.25], [0, 0]]


def test_value_and_grad_with_numbers_arrays_and_handles(client):
    with client.put(HAZARD) as hazard, client.put(CASH) as cash:
        value, grad = client.value_and_grad(book)(0, hazard, cash)
        assert (value, grad, value.dtype, grad.dtype) == (BOOK, BY_SHIFT, "f4", "f4")
        assert client.grad(lambda s: book(s, hazard**1, cash=CASH))(np.float32(0)) == BY_SHIFT
        by_cash, by_shift = client.grad(book, (-1, 0), keep=True)(0.0, HAZARD, cash)
        assert (by_cash.numpy().tolist(), by_shift.numpy()) == (BY_CASH, BY_SHIFT)
    brain = np.ones(3, ml_dtypes.bfloat16)
    assert client.grad(lambda x: np.sum(x * 0.5))(brain).dtype == brain.dtype


def test_where_the_plain_formulas_fail(client):
    assert client.value_and_grad(lambda x: np.logaddexp(np.logaddexp(x, x), 1))(-np.inf) == (1, 0)
    assert not client.grad(lambda x: x.std(1).sum())(np.ones((2, 3))).any()
    signs = np.resize(np.float16([1, -1]), 100_000)
    assert client.value_and_grad(lambda x: x.var(ddof=1) + x.std())(signs)[0] == 2
    mixed = client.grad(lambda s, narrow, wide: np.sum(s * narrow * wide))
    assert mixed(1.0, np.ones(2, "f2"), np.full(2, 1e5)) == 2e5


def test_with_asyncio(server):
    async def main():
        async with AsyncClient(server.url) as client, await client.put(HAZARD) as hazard:
            assert await client.value_and_grad(book)(0, hazard, CASH) == (BOOK, BY_SHIFT)
            out, pullback = await client.vjp(book, 0, hazard, CASH, argnums=2)
            assert (out, (await pullback(1)).tolist()) == (BOOK, BY_CASH)
            assert (await hazard.numpy() == HAZARD).all()
        with pytest.raises(gradserve.UnknownRefError):
            await hazard.numpy()

    asyncio.run(main())


def test_a_pullback_sees_the_arguments_as_they_were(client):
    x = np.array([1.0, 2.0])
    _, pullback = client.vjp(np.power, x, 2)
    x[:] = 0
    by_x, by_exponent = pullback([1, 10])
    assert (by_x.tolist(), by_exponent) == ([2, 40], None)


def into_an_array(x):
    out = np.zeros((3, 4))
    out += x


def into_a_view(x):
    flat = (2 * x.T).ravel()
    flat += 1


def into_an_element(x):
    np.zeros(3)[0] = x.sum()


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (np.linalg.eigvals, "np.linalg.eigvals cannot.*eigvalsh"),
        (lambda x: np.subtract.reduce(x), "np.subtract.reduce"),
        (lambda x: x if x.sum() > 0 else -x, "branch.*np.where"),
        (lambda x: math.exp(x.sum()), "math module"),
        (lambda x: np.array([x.sum()]), "import gradserve.numpy"),
        (lambda x: x[x > 0], "mask.*np.where"),
        (lambda x: (x.sum(), x), "one tensor"),
        (lambda x: x, "must be 0-d"),
        (into_an_array, "into a NumPy array"),
        (into_a_view, "view"),
        (into_an_element, "import gradserve.numpy"),
        (lambda x: np.add(total := np.zeros(()), x.sum(), out=total), "into a NumPy array"),
        (lambda x: setattr(x, "shape", (4, 3)), r"setting \.shape"),
        (lambda x: setattr(x, "flat", 0), r"setting \.flat"),
        (lambda x: Y.dot(x.T), "write Y @"),
        (lambda x: round(x.sum()), "round"),
        (lambda x: x.astype("i8") + 2**63, "over 63 bits"),
    ],
)
def test_what_cannot_be_traced_is_named(function, says):
    with pytest.raises(gradserve.GradserveError, match=says):
        gradserve.Client("unix:///nowhere").grad(function)(X)


def test_misuse_is_named(client):
    kept = []
    client.grad(lambda x: kept.append(x) or x)(1.0)
    for call, says in [
        (lambda: client.grad(lambda x: x * kept[0])(1.0), "left over"),
        (lambda: client.grad(client.grad(np.exp))(1.0), "gradserve's own grad"),
        (lambda: client.grad(np.sum)(np.arange(3)), "argument 0 is int64"),
        (lambda: client.grad(np.sum, 1)(X), "argnums"),
        (
            lambda: client.grad(lambda x, w: w[1:].__imul__(x))(1.0, client.put(X)),
            "view of a handle",
        ),
        (lambda: client.put(X) + 1, r"\.numpy\(\)"),
        (lambda: np.asarray(client.put(X)), r"\.numpy\(\)"),
    ]:
        with pytest.raises(gradserve.GradserveError, match=says):
            call()
