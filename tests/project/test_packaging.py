"""The built wheel, away from the checkout."""

import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest

from gradserve import Client
from servers import ROOT, running_server

SERVER_SIDE = ["cupy", "fastapi", "numba", "pydantic", "starlette", "uvicorn"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_source_file_and_nothing_else(unpacked):
    def files(folder):
        found = (path for path in folder.glob("gradserve*/**/*") if path.is_file())
        names = {path.relative_to(folder).as_posix() for path in found}
        return {name for name in names if "__pycache__" not in name and "dist-info" not in name}

    roots = ["client", "compiler", "core", "kernels", "service"]
    assert files(unpacked) == set().union(*(files(ROOT / root) for root in roots))
    assert all(path.name.startswith("gradserve") for path in unpacked.iterdir())


def test_the_wheel_serves(unpacked, device):
    with running_server("--device", device, cwd=unpacked) as server, Client(server.url) as client:
        assert client.cumprod_grad([3, 0, 5, 2], [1, 2, 3, 4], axis=0).tolist() == [1, 171, 0, 0]


def test_a_bare_install_asks_for_no_server_package(unpacked):
    metadata = message_from_bytes(next(unpacked.glob("*.dist-info/METADATA")).read_bytes())
    bare = [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert bare
    assert not [line for line in bare if line.startswith((*SERVER_SIDE, "cuda"))]


@pytest.mark.parametrize(
    "code",
    [
        "from gradserve_service.cli import main; main(['serve'])",
        "import gradserve_kernels as k; k.cumprod_grad(1, 1, axis=0)",
    ],
)
def test_a_bare_install_names_the_extra_that_it_lacks(unpacked, code):
    hide = f"import sys; sys.modules.update(dict.fromkeys({SERVER_SIDE})); import gradserve; "
    done = subprocess.run([sys.executable, "-c", hide + code], cwd=unpacked, capture_output=True)
    assert done.returncode == 1
    assert b"server extra" in done.stderr.splitlines()[-1]


def test_a_bare_install_has_the_commands_and_imports_no_framework(unpacked, server):
    code = f"""import sys
sys.modules.update(dict.fromkeys({SERVER_SIDE}))
from gradserve_service.cli import main
main(["info", "--url", {server.url!r}], standalone_mode=False)
assert not {{"jax", "paddle", "torch", "gradserve_kernels"}} & set(sys.modules)"""
    assert b'"cumprod"' in subprocess.check_output([sys.executable, "-c", code], cwd=unpacked)
