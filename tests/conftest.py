"""Tests that take `device` run once on the CPU and once on CUDA, which skips without a GPU."""

import gc

import httpx
import pytest
from hypothesis import HealthCheck, settings

import regimes
from gradserve import Client
from gradserve_kernels.devices import open_device
from gradserve_kernels.runtime.device import DeviceUnavailableError
from servers import running_server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")
# At Python's default, a tenth of the tests' time goes to collections that find almost nothing.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where CUDA tests would skip")


@pytest.fixture(scope="session", autouse=True)
def no_data_at_home(tmp_path_factory):
    """Keeps the tests' named tensors and compiled programs out of the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("GRADSERVE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def cupy(pytestconfig):
    try:
        open_device("cuda")
    except DeviceUnavailableError as error:
        (pytest.fail if pytestconfig.getoption("require_gpu") else pytest.skip)(f"no GPU: {error}")
    import cupy

    # Exact allocations, so that compute-sanitizer sees an overrun that the pool would hide.
    cupy.cuda.set_allocator(None)
    return cupy


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


@pytest.fixture(scope="session")
def server(device):
    with running_server("--device", device) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with Client(server.url) as connected:
        yield connected


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as connected:
        yield connected


@pytest.fixture(scope="session")
def place(device, request):
    """Moves a NumPy array to the device under test."""
    if device == "cpu":
        return lambda array: array
    return request.getfixturevalue("cupy").asarray


@pytest.fixture
def small_gpu(device, monkeypatch):
    """Plans as for a GPU that small tensors fill, so that they take large ones' paths."""
    if device == "cuda":
        monkeypatch.setattr(
            "gradserve_kernels.runtime.cuda.runtime._limits", lambda index: regimes.SMALL
        )
