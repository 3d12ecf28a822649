"""The JAX adapter. On a machine with a GPU its arrays are there."""

import os
from functools import partial
from types import SimpleNamespace

import adapted
import numpy as np
import pytest
from adapted import BOOK, BY_SHIFT, CALLS, CASH, HAZARD, X, assert_close, book

import gradserve_kernels
import traced_functions
from traced_functions import aliased

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax
import jax.numpy as jnp

from gradserve.jax import Offload

jax.config.update("jax_enable_x64", True)


@pytest.fixture
def ops(engine):
    return Offload(engine)


def pulled(call, x, weights):
    out, pullback = jax.vjp(call, x)
    return out, pullback(weights)[0]


@pytest.mark.parametrize("name", CALLS)
def test_each_op_eagerly_jitted_and_mapped(ops, name):
    both, (out, weights, grad) = partial(pulled, partial(CALLS[name][0], ops)), adapted.exact(name)
    for function in (both, jax.jit(both)):
        for found, wanted in zip(function(jnp.asarray(X), weights), (out, grad), strict=True):
            assert_close(found, wanted)
    scales = np.arange(6.0).reshape(2, 3)
    mapped = jax.vmap(jax.vmap(lambda scale: both(jnp.asarray(X), scale * weights)[1]))
    assert_close(jax.jit(mapped)(scales), np.multiply.outer(scales, grad))


@pytest.mark.parametrize("function", traced_functions.CASES.values(), ids=traced_functions.CASES)
def test_a_mapped_function_agrees_with_a_loop(client, function):
    xs, y = np.stack([traced_functions.X + shift for shift in (0, 0.1, 0.2)]), traced_functions.Y
    offloaded = Offload(client).function(function)
    outs, pullback = jax.vjp(jax.vmap(offloaded, (0, None)), jnp.asarray(xs), jnp.asarray(y))
    weights = np.random.default_rng(0).normal(size=outs.shape)
    by_xs, by_y = pullback(weights)
    for x, out, weight, by_x in zip(xs, outs, weights, by_xs, strict=True):
        assert_close(out, function(x.copy(), y.copy()))
        wanted = [traced_functions.differences(function, [x, y], place, weight) for place in (0, 1)]
        np.testing.assert_allclose(by_x, wanted[0], 1e-5, 1e-5)
        by_y -= wanted[1]
    np.testing.assert_allclose(by_y, 0, atol=1e-3)


def test_vmap_makes_one_request_each_way(client, server):
    def requests():
        counted = server.metrics()
        return [counted.get(f"requests_total ok {route}", 0) for route in ("graph", "prod_grad")]

    with client.put(HAZARD) as hazard:
        ops, before = Offload(client), requests()
        slope = jax.grad(
            lambda s: ops.function(book)(s, hazard, CASH)[1] + ops.prod(s * jnp.ones(3))
        )
        assert_close(jax.jit(jax.vmap(slope))(jnp.zeros(50)), np.full(50, BY_SHIFT[1]))
        assert np.subtract(requests(), before).tolist() in ([1, 1], [2, 1])


def test_a_function_in_jit(ops):
    cash = jnp.asarray(CASH)
    function = jax.jit(lambda shift: ops.function(book)(shift, HAZARD, cash=cash, scale=2))
    assert_close(function(0.0), 2 * BOOK)
    assert_close(jax.jacrev(function)(0.0), 2 * BY_SHIFT)


def test_masks_and_weak_numbers(ops):
    x = jnp.array([1, 5], jnp.bfloat16)
    out = jax.jit(ops.function(lambda x, mask, scale: x * mask * scale))(x, x > 2, 2.0)
    assert (out.tolist(), out.dtype) == ([0, 10], x.dtype)


def test_complex_numbers_follow_jaxs_convention(ops):
    x, weights = jnp.array([1 + 2j, 3 - 1j, 0.5j]), jnp.array([2 - 1j, 1j, 1 + 1j])
    wanted = pulled(jnp.cumprod, x, weights)[1]
    assert_close(pulled(partial(ops.cumprod, axis=0), x, weights)[1], wanted)
    assert_close(pulled(ops.function(np.cumprod), x, weights)[1], wanted)
    assert_close(jax.grad(ops.function(np.linalg.norm))(x), jax.grad(jnp.linalg.norm)(x))


def test_bfloat16_and_no_axes(ops):
    x = jnp.array([3, 0, 5, 2], jnp.bfloat16)
    out, grad = pulled(lambda x: ops.cumprod(ops.sum(x, ()), 0), x, jnp.ones_like(x))
    assert (out.tolist(), grad.tolist(), grad.dtype) == ([3, 0, 0, 0], [1, 48, 0, 0], x.dtype)


def test_a_number_does_not_change_in_place(ops):
    assert jax.value_and_grad(ops.function(aliased))(2.0) == jax.value_and_grad(aliased)(2.0)


def test_lists_of_tensors_are_refused(ops):
    adapted.assert_lists_of_tensors_are_refused(ops, jnp.ones(2))


def test_a_second_derivative_is_refused(ops):
    for call in (ops.prod, ops.function(np.prod)):
        for second in (jax.hessian(call), jax.grad(lambda x, f=call: jax.grad(f)(x).sum())):
            with pytest.raises(NotImplementedError, match="first derivatives only"):
                second(jnp.ones(3))


def test_a_model_follows_its_native_loss_curve(ops):
    native = SimpleNamespace(
        **vars(jnp),
        topk=jax.lax.top_k,
        logsumexp=jax.nn.logsumexp,
        p_norm=jnp.linalg.norm,
        set_value=lambda x, index, value: x.at[index].set(value),
    )

    def train(ops):
        def step(weights, _):
            of = partial(
                adapted.loss, ops, jnp.tanh, features=adapted.FEATURES, targets=adapted.TARGETS
            )
            loss, grad = jax.value_and_grad(of)(weights)
            return weights - 0.01 * grad, loss

        return jax.lax.scan(step, jnp.asarray(adapted.WEIGHTS), length=30)[1]

    adapted.assert_same_curve(train, ops, native)


@pytest.mark.cuda
def test_the_kernels_take_arrays_on_the_gpu(cupy):
    x = jnp.array([3, 0, 5, 2], jnp.bfloat16)
    x_grad = gradserve_kernels.cumprod_grad(x, jnp.ones_like(x), axis=0)
    assert (x_grad.device.platform, x_grad.tolist()) == ("gpu", [1, 48, 0, 0])
