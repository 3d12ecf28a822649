"""Jobs that are refused for their cost, stopped at the deadline, or stopped by a hang-up.

benchmarks/soak.py measures how soon a job stops. These tests only need it to.
"""

import numpy as np
import pytest

import gradserve
import runaways
from gradserve import Client, functions
from gradserve_kernels.ops import OPS
from servers import assert_own_answer, eventually, running_server
from supervisors import Counting, StopError
from traced_jobs import job_of

CHECKS = {op.name: op.check for op in OPS}


@pytest.fixture(scope="module")
def hurried(device):
    with running_server("--device", device, "--deadline-seconds=0.5") as server:
        yield server


def test_a_hopeless_job_is_refused_by_the_step_where_it_blew_up(hurried):
    def beside_a_larger_step_that_is_not_needed(w, x, y):
        np.broadcast_to(w, (2**20, 2**20))
        return runaways.slip(w, x, y)

    client = Client(hurried.url)
    with pytest.raises(gradserve.DeadlineExceededError, match="would take") as caught:
        client.grad(beside_a_larger_step_that_is_not_needed)(
            1.0, *map(client.put, runaways.operands(10**6))
        )
    shapes = "subtract of [1000000, 1] and [1000000], with shape [1000000, 1000000]"
    assert shapes in caught.value.detail
    assert (caught.value.field, caught.value.status) == ("steps[0]", 422)
    assert not hasattr(caught.value, "__notes__")
    hurried.await_metrics({"requests_total deadline_exceeded graph": 1})
    assert client.info()["deadline_seconds"] == 0.5


def test_a_product_is_named_before_larger_steps_that_cost_less(hurried):
    def chain(x):
        square = np.broadcast_to(x, (9000, 9000))
        for _ in range(900):
            square = square @ square
        return np.sum(np.broadcast_to(x, (10**9,))) + np.sum(square)

    with pytest.raises(gradserve.DeadlineExceededError, match=r"matmul of \[9000, 9000\] and"):
        Client(hurried.url).run(chain, np.float32(1))


def test_a_single_op_is_refused_by_its_shape(device):
    with (
        running_server("--device", device, "--deadline-seconds=1e-5") as server,
        pytest.raises(gradserve.DeadlineExceededError, match=r"x_grad has shape \[134217728\]"),
    ):
        Client(server.url).sum_grad(1, x_shape=[2**27])


def test_a_job_that_is_slower_than_its_estimate_is_stopped(hurried):
    client = Client(hurried.url)
    size, error, _ = runaways.run_out_of_time(client)
    assert "was stopped" in error.detail
    assert f"with shape [{size}]" in error.detail
    hurried.await_idle()
    assert_own_answer(client, 1, 3)


def test_compiling_does_not_count_toward_the_deadline(device, tmp_path):
    env = dict.fromkeys(["CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"], str(tmp_path))
    with running_server("--device", device, "--deadline-seconds=0.3", env=env) as server:
        slope = Client(server.url).grad(lambda x: np.sum(np.cumprod(np.cumsum(x))))
        assert slope(np.array([2, 1], "f2")).tolist() == [6, 2]


def test_a_hang_up_stops_a_job_that_has_started(device):
    with running_server("--device", device, runaways.NO_DEADLINE) as server:
        for number in (1, 2):
            with server.begin(None, runaways.hours_of_work()):
                eventually(lambda: server.metrics()["device_bytes claimed"])
            server.await_idle()
            server.await_metrics({"requests_total disconnected graph": number})
        assert_own_answer(Client(server.url), 1, 3)
        assert not server.records("request failed")


def traced(function, shape):
    return job_of(function, np.ones(shape, "f4"))


def single(op, x_shape, out_shape, **options):
    return CHECKS[op](np.ones(x_shape, "f4"), np.ones(out_shape, "f4"), **options)


# Each makes a job whose work grows with n, in the shape that is hardest to cut.
LONG_KERNELS = {
    "cumprod": lambda n: single("cumprod", n, n, axis=0),
    "a reduction": lambda n: single("logsumexp", n, ()),
    "a reduction of many lanes": lambda n: single("max", (n // 2**20, 2**20), n // 2**20, axis=1),
    "topk": lambda n: CHECKS["topk"](np.arange(n), np.ones(n, "f4"), [n]),
    "a scan": lambda n: traced(np.cumsum, n),
    "a sort": lambda n: traced(lambda x: functions.topk(x, 1)[0], n),
    "a broadcast": lambda n: traced(lambda x: np.sum(np.broadcast_to(x, (n,))), ()),
}
ON_THE_GPU = {
    "copies": lambda n: single("cumprod", 8 * n, 8 * n, axis=0),
    "a sort": lambda n: LONG_KERNELS["a sort"](8 * n),
    "a broadcast": lambda n: LONG_KERNELS["a broadcast"](2**10 * n),
    "a product": lambda n: traced(lambda x: (y := np.broadcast_to(x, (n >> 7, 4096))).T @ y, ()),
}
ON_THE_CPU = LONG_KERNELS | {
    "a product": lambda n: traced(lambda x: (y := np.broadcast_to(x, (n >> 8, 768))).T @ y, ())
}


def test_every_long_kernel_has_checkpoints_in_proportion_to_its_work(device):
    for name, make in (ON_THE_CPU if device == "cpu" else ON_THE_GPU).items():
        fewer, more = (Counting().run(device, make(n)) for n in (2**21, 2**23))
        assert more >= fewer + 3, name
        with pytest.raises(StopError):
            Counting(stop_at=more // 2).run(device, make(2**23))
