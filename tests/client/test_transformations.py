"""client.run, trees, and the transformations. Expected values are worked out on paper."""

import asyncio
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradserve
from gradserve import (
    AsyncClient,
    Client,
    Handle,
    functions,
    grad,
    hessian,
    hvp,
    jacobian,
    jvp,
    value_and_grad,
    vjp,
    vmap,
)
from servers import running_server

RNG = np.random.default_rng(0)
X, Y, BETA = RNG.normal(size=(50, 3)), RNG.integers(0, 2, 50) * 1.0, RNG.normal(size=3)
P = 1 / (1 + np.exp(-X @ BETA))
GRADIENT, HESSIAN = X.T @ (P - Y), X.T @ (X * (P * (1 - P))[:, None])


def loss(beta, x, y):
    return np.sum(np.logaddexp(0, x @ beta) - y * (x @ beta))


class Line(NamedTuple):
    slope: float
    mean: float


def test_a_logistic_loss_to_second_order(client):
    with client.put(X) as x:
        value, gradient = client.run(value_and_grad(loss), BETA, x, Y)
        assert_allclose(value, loss(BETA, X, Y), 1e-13)
        assert_allclose(gradient, GRADIENT, 1e-12)
        assert_allclose(client.run(hessian(loss), BETA, x, Y), HESSIAN, 1e-12)
        assert_allclose(client.run(hvp(loss), BETA, X[0], x, Y), HESSIAN @ X[0], 1e-12)
        each = client.run(vmap(grad(loss), (None, 0, 0)), BETA, x, Y)
        assert_allclose(each, X * (P - Y)[:, None], 1e-12)
        # The gradient of a penalty on the gradient, through the released method.
        penalty = client.grad(lambda beta: np.sum(grad(loss)(beta, x, Y) ** 2))(BETA)
        assert_allclose(penalty, 2 * HESSIAN @ GRADIENT, 1e-12)


def test_every_order_of_a_power(client):
    def orders(x):
        function, found = lambda x: x**5, []
        for _ in range(6):
            found.append((function := grad(function))(x))
        return found

    assert client.run(orders, 2.0) == [80, 160, 240, 240, 120, 0]
    assert client.run(orders, 0.0) == [0, 0, 0, 0, 120, 0]


def test_an_inner_derivative_is_not_confused_with_an_outer_one(client):
    assert client.run(grad(lambda x: x * grad(lambda y: x + y)(x)), 3.0) == 1
    assert client.run(grad(lambda x: x * jvp(lambda y: x * y, (x,), (1.0,))[1]), 3.0) == 6


def test_products_have_exact_derivatives_at_zeros(client):
    x = np.array([2.0, 0, 0, 5])
    assert_array_equal(client.run(hessian(np.prod), x)[1], [0, 0, 10, 0])
    third = client.run(jacobian(hessian(lambda x: np.cumprod(x)[-1])), x)
    assert (third[0, 1, 2], third[1, 2, 3], third[0, 1, 3], third[1, 1, 2]) == (5, 2, 0, 0)
    # Every partial product here is out of float32's range, but the result is not.
    x = np.array([1e-30, 1e-30, 2, 1e30, 1e30, 1], "f4")
    found = client.run(hessian(lambda x: np.cumprod(x)[-1]), x)
    assert_allclose(found[2], [1e30, 1e30, 0, 1e-30, 1e-30, 1], 1e-6)
    tail = np.array([0.0, 0, *[2] * 1500])
    found = client.run(hvp(lambda x: np.cumprod(x)[:3].sum()), tail, np.eye(1502)[1])
    assert_array_equal(found, 3 * np.eye(1502)[0])


@pytest.mark.parametrize("shape", [(2, 5), (5, 2), (0, 2), (2, 0)])
def test_a_jacobian_in_either_mode(client, shape):
    matrix, x = RNG.normal(size=shape), RNG.normal(size=shape[1])
    expected = np.exp(matrix @ x)[:, None] * matrix
    assert_allclose(
        client.run(jacobian(lambda x: np.exp(matrix @ x)), x), expected, 1e-13, strict=True
    )


def test_a_jacobian_of_complex_values(client):
    assert_allclose(client.run(jacobian(lambda t: np.exp(1j * t)), np.zeros(2)), 1j * np.eye(2))
    assert_allclose(client.run(jacobian(np.abs), np.array([3 + 4j])), [[0.6 + 0.8j]])
    with pytest.raises(gradserve.InvalidArgumentError, match="real arguments or real results"):
        client.run(jacobian(np.exp), np.array([1j]))


def test_a_jacobians_columns_go_in_blocks_that_fit_memory(device):
    x, beta = RNG.normal(size=(20_000, 101)), RNG.normal(size=101) / 20
    weights = np.exp(x @ beta)

    def total(beta, x):
        return np.sum(np.exp(x @ beta) * np.ones((16, 1))) / 16

    # All 101 columns at once would take 16 MB for each of 16 rows.
    flags = ["--device", device, "--max-device-bytes=128MiB"]
    with running_server(*flags) as server, Client(server.url) as client:
        expected = x.T @ (x * weights[:, None])
        assert_allclose(client.run(hessian(total), beta, x), expected, 1e-9, 1e-9)
        slope = client.grad(lambda beta: hessian(total)(beta, x)[0, :2].sum())(beta)
        assert_allclose(slope, x.T @ (weights * x[:, 0] * (x[:, 0] + x[:, 1])), 1e-9, 1e-9)


def test_jvp_and_vjp_take_trees(client):
    def function(params, scale):
        return {"sum": params["a"] + params["b"][0], "product": params["a"] * scale, "none": None}

    def both(params, scale):
        out, tangent = jvp(function, (params, scale), ({"a": 1, "b": [10.0]}, 100.0))
        again, pullback = vjp(function, params, scale)
        return out, again, tangent, pullback({"sum": 1.0, "product": 10.0, "none": None})

    out, again, tangent, pulled = client.run(both, {"a": 2.0, "b": [3.0]}, 5.0)
    assert out == again == {"sum": 5, "product": 10, "none": None}
    assert tangent == {"sum": 11, "product": 205, "none": None}
    assert pulled == ({"a": 51, "b": [1]}, 20)


def test_a_pullback_can_be_mapped(client):
    def rows(x):
        return vmap(vjp(np.cumprod, x)[1])(np.eye(3))[0]

    assert_array_equal(client.run(rows, np.array([2.0, 0, 5])), [[1, 0, 0], [0, 2, 0], [0, 10, 0]])


def test_a_hessian_of_a_tree_is_a_tree_of_trees(client):
    def function(p, power):
        return np.sum(p["w"] ** power) * p["b"]

    found = client.run(hessian(function), {"w": np.array([1.0, 2]), "b": 5.0}, 3)
    assert_array_equal(found["w"]["w"], [[30, 0], [0, 60]])
    assert found["w"]["b"].tolist() == found["b"]["w"].tolist() == [3, 12]
    assert found["b"]["b"] == 0
    assert client.run(hessian(lambda x, y: x * x * y, (0, 1)), 3.0, 5.0) == ((10, 6), (6, 0))


def test_vmap_axes(client):
    x, w = np.arange(24.0).reshape(2, 3, 4), np.array([1.0, -1])

    def function(given, label, scale):
        return {"each": given["x"].T @ given["w"] * scale, "same": 2 * given["w"], label: 7.0}

    mapped = vmap(function, ({"x": -2, "w": None}, None), {"each": 1, "same": None, "seven": 0})
    found = client.run(lambda x, w: mapped({"x": x, "w": w}, "seven", scale=np.arange(3)), x, w)
    assert_array_equal(found["each"], ((x[0] - x[1]) * np.arange(3)[:, None]).T)
    assert (found["same"].tolist(), found["seven"].tolist()) == ([2, -2], [7, 7, 7])
    table = client.run(vmap(vmap(np.subtract, (None, 0)), (0, None)), w, x[0, 0])
    assert_array_equal(table, np.subtract.outer(w, x[0, 0]))


def with_aux(params, x):
    residuals = params["line"].slope * x - params["line"].mean + params["rest"][1]
    return np.sum(residuals**2), {"residuals": residuals, "is_low": residuals < 0, "name": "fit"}


PARAMS = {"line": Line(2.0, 3.0), "rest": [np.zeros(5), np.zeros(2)]}


@pytest.mark.parametrize("is_method", [False, True])
def test_trees_and_has_aux(client, is_method):
    x = np.array([1.0, 4])
    for transformation, method in [(value_and_grad, client.value_and_grad), (grad, client.grad)]:
        if is_method:
            found = method(with_aux, has_aux=True)(PARAMS, x)
        else:
            found = client.run(transformation(with_aux, has_aux=True), PARAMS, x)
        ((value, aux), gradient) = (
            found if transformation is value_and_grad else ((26, found[1]), found[0])
        )
        assert (value, aux["name"], gradient["line"]) == (26, "fit", Line(38, -8))
        assert (type(gradient["line"]), type(gradient["rest"])) == (Line, list)
        assert [each.tolist() for each in gradient["rest"]] == [[0] * 5, [-2, 10]]
        assert_array_equal(aux["is_low"], np.array([True, False]), strict=True)


def test_the_clients_vjp_takes_and_gives_trees(client):
    def function(pair, options, shape):
        count = np.sum(pair > options["least"])
        return (pair * options["scale"], count), np.broadcast_to(pair, shape)

    options = {"scale": 5.0, "least": 2, "title": "any"}
    value, pullback, aux = client.vjp(function, (2.0, 3.0), options, (1, 2), has_aux=True)
    assert (value[0].tolist(), value[1], aux.tolist()) == ([10, 15], 1, [[2, 3]])
    by_pair, by_options, by_shape = pullback(([1, 10], None))
    assert (by_pair.tolist(), by_shape) == ([5, 50], None)
    assert by_options == {"scale": 32, "least": None, "title": None}


def test_in_the_clients_methods_what_numpy_reads_as_one_array_is_one(client):
    assert_array_equal(
        client.grad(lambda rows: np.sum(rows @ rows))([np.ones(2)] * 2), [[4, 4]] * 2
    )
    assert_array_equal(client.grad(lambda p: np.sum(p * p))(Line(1.0, 2.0)), np.array([2.0, 4]))
    assert client.grad(lambda p: p.slope * p.mean)(Line(1.0, 2.0)) == Line(2, 1)
    ragged = client.grad(lambda p: np.sum(p[0]) * p[1])([np.ones(2), 3.0])
    assert (ragged[0].tolist(), ragged[1]) == ([3, 3], 2)


def test_a_python_float_is_weak_and_loses_no_precision(client):
    narrow, wide = np.ones(2, "f4"), np.ones(2)
    found = client.run(lambda rate, a, b: (a * np.exp(-rate), b * rate), 0.1, narrow, wide)
    assert_allclose(found[0], narrow * np.float32(np.exp(-0.1)), 1e-7, strict=True)
    assert_array_equal(found[1], wide * 0.1, strict=True)


def test_keep_is_a_prefix_of_the_result(client):
    def step(params, x):
        value, gradient = value_and_grad(lambda p: np.sum((p["w"] - x) ** 2))(params)
        return {"w": params["w"] - gradient["w"] / 4}, value

    params = {"w": np.zeros(2)}
    for expected in (80, 20):
        params, value = client.run(step, params, np.array([4.0, 8]), keep=(True, False))
        assert (type(params["w"]), value) == (Handle, expected)
    kept, sent = client.run(lambda p: (p["w"], p["w"]), params, keep=(True, False))
    assert kept.numpy().tolist() == sent.tolist() == [3, 6]


def test_16_bit_derivatives_are_carried_in_float32(client):
    for dtype in (np.float16, ml_dtypes.bfloat16):
        x = np.ones(1, dtype)
        function = lambda x: np.sum(sum(x * (1 + n / 4096) for n in range(300)) * x)  # noqa: E731
        slope = sum(float(np.array(1 + n / 4096, dtype)) for n in range(300))
        assert_array_equal(
            client.run(hessian(function), x), np.full((1, 1), 2 * slope, dtype), strict=True
        )


def test_linear_recurrence(client):
    a, b = np.array([9, 0.5, 0, 2], "f4"), np.array([[4], [8]], "f4")
    for reverse, row in [(False, [1, 1.5, 1, 3]), (True, [14.5, 1.5, 1, 1])]:
        for found in (
            functions.linear_recurrence(a, b, 1, reverse),
            client.run(functions.linear_recurrence, a, b, -1, reverse),
        ):
            assert_array_equal(found, b * np.array(row, "f4"), strict=True)
    # h overflows float32 on the way, and the gradient of a does not.
    a, b = np.array([0, 1e30, 1e30, 1e-30, 1e-30], "f4"), np.eye(5, dtype="f4")[0]
    slopes = client.grad(lambda a: functions.linear_recurrence(a, b, 0)[-1])(a)
    assert_allclose(slopes, [0, 1e-30, 1e-30, 1e30, 1e30], 1e-6)


def test_with_asyncio(server):
    async def main():
        async with AsyncClient(server.url) as client, await client.put(X) as x:
            assert_allclose(await client.run(hessian(loss), BETA, x, Y), HESSIAN, 1e-12)
            gradient, aux = await client.grad(with_aux, has_aux=True, keep=True)(
                PARAMS, np.zeros(2)
            )
            assert await gradient["line"].mean.numpy() == 12
            assert (await aux["residuals"].numpy()).tolist() == [-3, -3]
            value, pullback = await client.vjp(lambda x: {"twice": 2 * x}, 4.0)
            assert (value, await pullback({"twice": 5})) == ({"twice": 8}, (10,))

    asyncio.run(main())


def leaking(x):
    kept = []
    grad(lambda y: kept.append(y * y) or np.sum(y))(x)
    return kept[0]


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (grad(np.exp), r"shape \[3\], and must be 0-d"),
        (grad(lambda x: (x.sum(), x)), "has_aux"),
        (grad(np.sum, has_aux=True), "must return a pair"),
        (grad(np.sum, 1), "argnums is 1"),
        (grad(lambda x: np.sum(x > 0)), "int64 and has no gradient"),
        (grad(lambda x: "text"), "must be tensors"),
        (lambda x: grad(np.sum)(x.astype("i4")), "floating tensors.*int32"),
        (lambda x: jvp(np.exp, x, x), "must be tuples"),
        (lambda x: jvp(np.exp, (x,), (x[:2],)), r"tangent has shape \[2\]"),
        (lambda x: jvp(lambda p: p["a"], ({"a": x},), ({"b": x},)), "tangents must be a tree like"),
        (lambda x: vmap(np.add)(x, x[:2]), r"lengths \[2, 3\]"),
        (vmap(np.exp, 1), "in_axes has 1"),
        (vmap(np.exp, (0, 0)), "in_axes is .*does not fit"),
        (vmap(np.exp, None), "nothing to map"),
        (vmap(np.exp, out_axes=None), "varies along the batch"),
        (lambda x: SimpleNamespace(w=x), "named tuples, but one is a SimpleNamespace"),
        (grad(lambda x: (x.sum(), {x[0]}), has_aux=True), "one is a set"),
        (lambda x: vmap(np.add)(x, [1, 2, 3]), "a list is a tree"),
        (jacobian(lambda x: x > 0), "floating results"),
        (lambda x: grad(lambda a: a * float(a))(1.0), "close over that float"),
        (leaking, "left over.*has_aux"),
    ],
)
def test_misuse_is_named(function, says):
    with pytest.raises(gradserve.GradserveError, match=says):
        Client("unix:///nowhere").run(function, BETA)


@pytest.mark.parametrize(
    "call",
    [
        *(
            lambda each=each: each(np.sum)(BETA)
            for each in (grad, value_and_grad, jacobian, hessian, vmap)
        ),
        lambda: hvp(np.sum)(BETA, BETA),
        lambda: jvp(np.sum, (BETA,), (BETA,)),
        lambda: vjp(np.sum, BETA),
    ],
)
def test_outside_a_traced_function_the_error_shows_client_run(call):
    with pytest.raises(gradserve.TraceError, match=r"client\.run\("):
        call()


def test_a_mask_among_runs_arguments_can_select_and_be_looked_up(client):
    x, mask, places = np.array([1.0, 2, 3]), np.array([True, False, True]), np.array([1, 2])
    found = client.run(
        lambda x, mask, at: (grad(lambda x: x[mask].prod())(x), mask[at]), x, mask, places
    )
    assert [each.tolist() for each in found] == [[3, 0, 1], [False, True]]
