"""What users store: pickles, and the commands' output files."""

import pickle
from contextlib import contextmanager
from importlib import import_module

import numpy as np
from click.testing import CliRunner

from gradserve import AsyncClient, Client
from gradserve_service.cli import main
from servers import running_server

# The path is relative, so a pickled client finds the server that a test starts in its own folder.
URL, KEY = "unix://gradserve.sock", "a-key-for-tests"
TENSOR = np.array([3, 0, 5, 2], "f4")
OUTPUTS = ["x_grad.npy", "x_grad.npz", "x_grad.safetensors"]
FRAMEWORKS = ["jax", "paddle", "torch"]


@contextmanager
def serving(device="cpu"):
    """Starts the server that the pickles name, in the current folder."""
    flags = [f"--device={device}", f"--uds={URL.removeprefix('unix://')}"]
    with running_server(*flags, env={"GRADSERVE_API_KEYS": KEY}), Client(URL, KEY) as client:
        yield client


def run_command(*words):
    env = {"GRADSERVE_URL": URL, "GRADSERVE_API_KEY": KEY}
    done = CliRunner().invoke(main, list(map(str, words)), env=env, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def write(folder):
    """Returns the pickled handle's ref."""
    with serving() as client:
        handle = client.put(TENSOR)
        objects = {"client": client, "async_client": AsyncClient(URL, KEY), "handle": handle}
        for name in FRAMEWORKS:
            offload = import_module(f"gradserve.{name}").Offload
            objects[f"{name}_offloads"] = (offload(client), offload())
        for name, value in objects.items():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
        np.savez("in.npz", x=TENSOR, out_grad=np.ones_like(TENSOR))
        for name in OUTPUTS:
            run_command("grad", "cumprod", "in.npz", "--axis=0", "-o", folder / name)
    return handle.ref
