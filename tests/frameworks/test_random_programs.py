"""Random programs on data with zeros, against JAX in float64, at orders 1 to 3 in both modes."""

import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradserve
from gradserve import functions

SHAPE = (3, 4)


def jax_recurrence(a, b, axis):
    h, rows = 0.0, []
    for factor, addend in zip(jnp.moveaxis(a, axis, 0), jnp.moveaxis(b, axis, 0), strict=True):
        rows.append(h := factor * h + addend)
    return jnp.stack(rows, axis)


OURS = SimpleNamespace(
    np=np,
    **{name: getattr(gradserve, name) for name in ("grad", "jvp", "vjp", "vmap", "jacobian")},
    **{name: getattr(functions, name) for name in ("sigmoid", "softmax", "logsumexp", "set_value")},
    recurrence=functions.linear_recurrence,
    top=lambda x: functions.topk(x, 2)[0],
)
THEIRS = SimpleNamespace(
    np=jnp,
    **{name: getattr(jax, name) for name in ("grad", "jvp", "vjp", "vmap", "jacobian")},
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "softmax", "logsumexp")},
    set_value=lambda x, index, value: x.at[index].set(value),
    recurrence=jax_recurrence,
    top=lambda x: jax.lax.top_k(x, 2)[0],
)
# No two elements tie once this is added, since JAX breaks some ties in another way.
TILT = np.sqrt(np.arange(2.0, 14)).reshape(SHAPE) / 7
# Each takes a library, two arrays of SHAPE and an axis, and gives another such array.
PIECES = [
    lambda m, x, y, n: x * y,
    lambda m, x, y, n: x * y[::-1] - y,
    lambda m, x, y, n: x / (1 + y * y),
    lambda m, x, y, n: m.np.tanh(x) + m.np.expm1(y / 4),
    lambda m, x, y, n: m.sigmoid(x) * y + 1 / (1 + m.np.exp(y)),
    lambda m, x, y, n: m.np.log1p(x * x) * m.np.sqrt(1 + y**2),
    lambda m, x, y, n: x**3 / 4 + (1.5 + m.np.tanh(x)) ** m.np.tanh(y),
    lambda m, x, y, n: m.np.logaddexp(x, y),
    lambda m, x, y, n: m.np.where(x > 0.1, x * y, y * y),
    lambda m, x, y, n: m.np.maximum(x, y + TILT) * m.np.clip(y, -0.71, 0.83),
    lambda m, x, y, n: m.np.abs(x - TILT) * y,
    lambda m, x, y, n: m.np.cumprod(x, n),
    lambda m, x, y, n: m.np.cumprod(x * y, n) + m.np.cumsum(y, 1 - n),
    lambda m, x, y, n: m.recurrence(x, y, n),
    lambda m, x, y, n: m.np.prod(x, n, keepdims=True) * y,
    lambda m, x, y, n: m.np.prod(x[:2, :2]) + m.np.mean(x * y, n, keepdims=True) * x,
    lambda m, x, y, n: m.np.max(x + TILT, n, keepdims=True) * y,
    lambda m, x, y, n: m.softmax(x, n) * y,
    lambda m, x, y, n: m.logsumexp(x * y, n, keepdims=True) * x,
    lambda m, x, y, n: m.np.linalg.norm(x + TILT, 2 + n, n, keepdims=True) * y,
    lambda m, x, y, n: m.np.std(x + TILT, n, keepdims=True) * y + m.np.var(y, ddof=1),
    lambda m, x, y, n: x @ y.T @ x / 8,
    lambda m, x, y, n: m.np.concatenate([m.top(x + TILT), y[:, 1::2]], 1) * x,
    lambda m, x, y, n: m.set_value(x, np.s_[n], x[2] * y[1]) * x,
    lambda m, x, y, n: m.set_value(y, np.s_[:, ::-2], x[:, n, None]) * x.reshape(4, 3).T,
    lambda m, x, y, n: m.vmap(lambda a, b: m.np.cumprod(a) * m.np.sum(b), n, n)(x, y),
    lambda m, x, y, n: m.grad(lambda a: m.np.sum(m.np.cumprod(a, n) * y))(x),
    lambda m, x, y, n: m.jacobian(lambda a: m.np.prod(a * x, 1))(y[n]),
]


def program(library, seed):
    def function(x, y):
        rng, values = random.Random(seed), [x, y]
        for _ in range(2 + seed % 4):
            piece = PIECES[seed % len(PIECES)] if len(values) == 2 else rng.choice(PIECES)
            values.append(piece(library, values[-1], rng.choice(values), rng.randrange(2)))
        return library.np.sum(values[-1] * TILT)

    return function


def derivatives(library, seed, x, y, directions):
    """The gradients of orders 1, 2 and 3. Each order takes a direction, forward or in reverse."""
    found = [gradient := library.grad(program(library, seed), (0, 1))]
    for order, direction in enumerate(directions):
        if seed >> order & 1:
            gradient = lambda *at, f=gradient, v=direction: library.jvp(f, at, v)[1]  # noqa: E731
        else:
            gradient = lambda *at, f=gradient, v=direction: library.vjp(f, *at)[1](v)  # noqa: E731
        found.append(gradient)
    return [each(x, y) for each in found]


@pytest.mark.parametrize("seed", range(2 * len(PIECES)))
def test_orders_one_to_three(client, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, *SHAPE)) * (rng.random((2, *SHAPE)) > 0.3)
    directions = [tuple(each) for each in rng.normal(size=(2, 2, *SHAPE))]
    found = client.run(lambda *given: derivatives(OURS, seed, *given), x, y, directions)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = np.array(derivatives(THEIRS, seed, jnp.array(x), jnp.array(y), directions))
    assert np.isfinite(expected).all()
    for order, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        tolerance = 1e-11 * (1 + np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, 1e-7, tolerance, err_msg=f"order {order}")
