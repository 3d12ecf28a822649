"""Which kernels a program becomes on a GPU, and what is said of the cuts. None of them is run."""

import re

import numpy as np
import pytest

from gradserve import functions, hvp, value_and_grad
from gradserve_compiler.codegen.cuda import Cuda
from prepared_jobs import Traced

ROWS = 100_000


class Uncompiled(Cuda):
    """Keeps a kernel's source in place of its machine code."""

    def load_compiler(self):
        pass

    def compile(self, source):
        return source.encode()


def prepared(function, *shapes, dtype="f4"):
    arrays = [np.empty(each, dtype) if isinstance(each, tuple) else each for each in shapes]
    return Traced(function, *arrays).prepared_for(Uncompiled(90, 132))


def passes(found):
    """How many of its launches go over a large tensor."""
    calls = found.plan.schedule.calls
    return sum(any(np.prod(tensor[2]) >= ROWS for tensor in call.tensors) for call in calls)


def survival(w, x, seen):
    alive = np.cumprod(1 - 1 / (1 + np.exp(-(x @ w)[:, None] - seen)), 1)
    return -np.mean(np.log(np.sum(alive[:, :-1] * seen[:, 1:], 1)))


def unrolled(rate, noise):
    level = noise[0]
    for row in noise[1:]:
        level = level + rate * np.sqrt(1 + level * level) * row
    return np.mean(level)


def looped(rate, noise):
    turn = lambda level, row: (level * np.exp(rate * row), None)  # noqa: E731
    return np.mean(functions.scan(turn, noise[0], noise)[0])


def recurrent(w, x):
    turn = lambda state, row: (np.tanh(state @ w + row), None)  # noqa: E731
    return np.sum(functions.scan(turn, x[0], x)[0])


def classified(w, logits, labels):
    logits = logits * w
    return np.mean(functions.logsumexp(logits, 1) - logits[np.arange(ROWS), labels])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (value_and_grad(survival), [(8,), (ROWS, 8), (ROWS, 50)]),
        (hvp(survival), [(8,), (8,), (ROWS, 8), (ROWS, 50)]),
        (value_and_grad(unrolled), [(), (30, ROWS)]),
        (value_and_grad(looped), [(), (250, ROWS)]),
        (value_and_grad(recurrent), [(3, 3), (20, ROWS, 3)]),
        (value_and_grad(classified), [(10,), (ROWS, 10), np.zeros(ROWS, int)]),
        (value_and_grad(lambda s: np.mean(np.exp(s * functions.normal(1, 10 * ROWS)))), [()]),
    ],
)
def test_a_sum_over_rows_is_one_pass_that_stores_nothing(function, shapes):
    found = prepared(function, *shapes)
    assert passes(found) <= 1
    assert found.plan.schedule.peak_bytes < 4e6
    assert not found.cuts


def test_a_total_that_rows_need_costs_one_more_pass_and_no_memory():
    def loss(w, x):
        return np.log(np.mean(np.cumprod(np.exp(w * x), 1)))

    found = prepared(value_and_grad(loss), (64,), (ROWS, 64))
    assert passes(found) == 2
    assert found.plan.schedule.peak_bytes < 4e6
    assert re.fullmatch(r"at the mean in step 'mean\d+': it combines all rows.*", found.cuts[0])


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "reason"),
    [
        (lambda x, w: np.tanh(x @ w), [(ROWS, 64), (64, 64)], "f4", "BLAS is faster"),
        (lambda x: np.exp(np.sort(x)) + 1, [(ROWS, 4)], "f4", "has a kernel of its own"),
        (lambda x: np.cumsum(x * x), [(ROWS,)], "f4", "rows would have 100,000 elements"),
        (lambda x: np.sum(x * x), [(ROWS,)], "c8", "no complex numbers"),
    ],
)
def test_a_cut_has_its_reason(function, shapes, dtype, reason):
    assert any(reason in each for each in prepared(function, *shapes, dtype=dtype).cuts)


def test_a_requests_numbers_are_not_in_the_source():
    def source(number):
        found = prepared(lambda x: np.sum(np.exp(x * number), 1), (ROWS, 16))
        return found.plan.schedule.calls[0].spec.binary

    assert source(0.37) == source(41.5)


def test_a_row_that_would_run_too_long_to_stop_stays_a_loop_of_kernels():
    def function(x):
        return functions.scan(lambda x, _: (np.sin(x) + 1, None), x, None, length=10**8)[0]

    found = prepared(function, (ROWS,))
    assert found.kernels[0].startswith("a loop of 100,000,000 turns")
    assert "too long to be stopped" in found.cuts[0]


@pytest.mark.parametrize(("length", "is_fixed"), [(4099, False), (6000, True), (8192, True)])
def test_long_columns_are_scanned_by_the_fixed_kernels(length, is_fixed):
    def loss(w, x, y):
        return np.sum(np.cumprod(1 - w * x, 0) * y)

    found = prepared(value_and_grad(loss), (length, 1), (length, 4096), (length, 4096))
    assert any(f"rows would have {length:,} elements" in each for each in found.cuts) == is_fixed
