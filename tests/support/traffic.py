"""Seeded requests of random sizes, errors and drops among them, each with its answer checked."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradserve
from servers import answer_on, assert_own_answer, tagged_body


def _cumprod(server, client, tag, rows):
    assert_own_answer(client, tag, rows)


def _sum(server, client, tag, rows):
    assert (client.sum_grad(np.float32(tag), x_shape=[rows, 4]) == tag).all()


def _max(server, client, tag, rows):
    assert (
        client.max_grad(np.ones((rows, 4), "f4"), np.full(rows, 4 * tag, "f4"), axis=1) == tag
    ).all()


def _graph(server, client, tag, rows):
    with client.put(np.full((rows, 4), tag, "f4")) as weights:
        slope = client.grad(lambda x: np.sum(np.cumsum(x * weights, 1)), keep=True)(
            np.ones(4, "f4")
        )
    with slope:
        np.testing.assert_allclose(slope.numpy(), np.arange(4, 0, -1) * tag * rows, 1e-6)


def _program(server, client, tag, rows):
    """Each tag is a new program, which differs from the others only in its constant."""
    weights = np.full(4, tag, "f4")
    step = client.jit(lambda x: (x + weights, x.sum()), keep=(True, False), donate_argnums=0)
    x = np.zeros(4, "f4")
    for turn in range(3):
        x, total = step(x)
        assert total == 4 * turn * tag
    x.free()


def _lost_ref(server, client, tag, rows):
    (handle := client.put(np.ones(rows, "f4"))).free()
    with pytest.raises(gradserve.UnknownRefError):
        client.cumprod_grad(np.ones(rows, "f4"), handle, axis=0)


def _wrong_axis(server, client, tag, rows):
    with pytest.raises(gradserve.InvalidArgumentError):
        client.cumprod_grad(*np.ones((2, rows, 4), "f4"), axis=2)


def _wrong_index(server, client, tag, rows):
    with pytest.raises(gradserve.InvalidArgumentError):
        client.topk_grad(np.full((rows, 1), 4), np.ones((rows, 1), "f4"), x_shape=[rows, 4])


def _too_large(server, client, tag, rows):
    with pytest.raises(gradserve.TooLargeError):
        client.sum_grad(np.ones((rows, 4), "f4"), x_shape=[rows, 4, 2**40], axis=2)


def _malformed(server, client, tag, rows):
    with server.begin("cumprod", tagged_body(tag, rows)[:-9]) as connection:
        assert answer_on(connection).status_code in (400, 503)


def _dropped(server, client, tag, rows):
    server.begin("cumprod", tagged_body(tag, rows), None if tag % 2 else rows * 16).close()


KINDS = [_cumprod, _sum, _max, _graph] * 3
KINDS += [_lost_ref, _wrong_axis, _wrong_index, _too_large, _malformed, _dropped]
# Compiling needs more host memory than the tests of tight budgets give their servers.
WITH_PROGRAMS = [*KINDS, _program]


def send_random_requests(server, seed, count, most_bytes, choices=KINDS):
    """From four threads. A tensor's size is log-uniform, up to `most_bytes`."""
    rng = np.random.default_rng(seed)
    kinds, rows = rng.choice(choices, count), (most_bytes / 16) ** rng.random(count)
    with gradserve.Client(server.url) as client, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: kinds[n](server, client, n, int(rows[n])), range(count)))
