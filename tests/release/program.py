"""A user's program, written against the first release: python program.py URL KEY

Any later client must run it, against any later server. Its expected values are worked out on paper.
"""

import asyncio
import pickle
import sys

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import gradserve
from gradserve import AsyncClient, Client, functions

X = np.array([[3, 4], [0, 12]], "f4")
HAZARD, CASH = np.array([[0.5, 0.5], [1, 0.25]]), np.array([[8.0, 16], [32, 64]])


def book(shift, hazard, cash):
    return np.sum(np.cumprod(1 - hazard * np.exp(shift), axis=1) * cash)


def single_ops(client):
    assert_array_equal(client.cumprod_grad([3, 0, 5, 2], [1, 1, 1, 1], axis=0), [1, 48, 0, 0])
    assert_array_equal(client.sum_grad([1, 2], x_shape=(2, 2), axis=0), [[1, 2], [1, 2]])
    assert_array_equal(client.mean_grad(8, x_shape=(2, 2)), [[2, 2], [2, 2]])
    assert_array_equal(client.prod_grad(X, [1, 1], axis=1), [[4, 3], [12, 0]])
    for method in (client.max_grad, client.amax_grad):
        assert_array_equal(method(X, 1), [[0, 0], [0, 1]])
    for method in (client.min_grad, client.amin_grad):
        assert_array_equal(method([1, 1], 1, ties="full"), [1, 1])
    assert_allclose(client.logsumexp_grad([7, 7], 1), [0.5, 0.5])
    assert_allclose(client.frobenius_norm_grad(X, 13), X, 1e-6)
    assert_allclose(client.p_norm_grad(X, [5, 1]), [[3, 4], [0, 1]], 1e-6)
    assert_array_equal(client.topk_grad([2], [9], x_shape=[3]), [0, 0, 9])
    x_grad, value_grad = client.set_value_grad(X, np.s_[:, 1], value_shape=())
    assert (x_grad.tolist(), value_grad) == ([[3, 0], [0, 0]], 16)
    ones, into = np.ones((300_000, 2)), np.empty((300_000, 2))
    assert client.cumprod_grad(ones, ones, axis=1, into=into) is into
    assert (into == [2, 1]).all()


def graphs(client):
    with client.put(HAZARD) as hazard:
        assert (hazard.shape, hazard.dtype) == ((2, 2), np.float64)
        assert client.value_and_grad(book)(0.0, hazard, CASH) == (8, -92)
        with client.grad(book, 2, keep=True)(0.0, hazard, CASH) as kept:
            assert_array_equal(pickle.loads(pickle.dumps(kept)).numpy(), [[0.5, 0.25], [0, 0]])
    hazard.free()
    out, pullback = client.vjp(lambda x: functions.topk(x * x, 1)[0], [1.0, -3, 2])
    assert (out.tolist(), pullback([10])[0].tolist()) == ([9], [0, -60, 0])
    # A tuple of numbers is one array.
    assert_array_equal(client.grad(lambda x: np.sum(x * x))((1.0, 2.0)), [2, 4])
    return hazard


def assert_raises(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        return error
    raise AssertionError(f"{kind.__name__} was not raised")


async def with_asyncio(url, key):
    async with AsyncClient(url, key) as client, await client.put(HAZARD) as hazard:
        assert await client.value_and_grad(book)(0.0, hazard, CASH) == (8, -92)
        assert_array_equal(await hazard.numpy(), HAZARD)


def main(url, key):
    with Client(url, key) as client:
        assert "float32" in client.info()["ops"]["cumprod"]
        single_ops(client)
        assert_raises(gradserve.UnknownRefError, graphs(client).numpy)
        error = assert_raises(ValueError, client.cumprod_grad, X, X, axis=2)
        assert (error.code, error.status, error.field) == ("invalid_argument", 422, "axis")
        assert_raises(gradserve.TooLargeError, client.sum_grad, 1, x_shape=[2**40])
    assert_raises(gradserve.UnauthorizedError, Client(url, "wrong").info)
    asyncio.run(with_asyncio(url, key))
    print("ran with", gradserve.__file__)


if __name__ == "__main__":
    main(*sys.argv[1:])
