"""Jobs that run far longer than their callers meant, for tests and for the soak benchmark."""

import time

import numpy as np

import gradserve
from servers import pack
from traced_jobs import request_of

NO_DEADLINE = "--deadline-seconds=1e9"


def slip(w, x, y):
    """With x of shape (n, 1) and y of shape (n,), this compares every pair."""
    return w * np.mean(np.exp(-abs(x - y)))


def operands(n, dtype="f4"):
    values = np.random.default_rng(0).random(n).astype(dtype)
    return values[:, None], values


def body_of(function, *arrays):
    """The body of a request for the function's value."""
    return pack(request_of(function, *arrays))


def complex_powers(z, size):
    return abs(np.sum(np.broadcast_to(z, (size,)) ** z))


def hours_of_work():
    """The body of a request that no device finishes in an hour, and that needs little memory."""
    return body_of(
        lambda z: sum(complex_powers(z + n, 2**40) for n in range(100)), np.array(1.5 + 1j)
    )


def run_out_of_time(client):
    """Halves a slow job until it is not refused. Gives its size, its error and its seconds."""
    for size in (2**bits for bits in range(40, 20, -1)):
        start = time.perf_counter()
        try:
            client.vjp(complex_powers, np.array(1.5 + 1j), size)
        except gradserve.DeadlineExceededError as error:
            if "would take" not in error.detail:
                return size, error, time.perf_counter() - start
    raise AssertionError("no job ran past the deadline")
