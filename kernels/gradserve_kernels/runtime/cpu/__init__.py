"""The CPU kernels share these modules for number formats, chunks and threads."""

from importlib.util import find_spec

if find_spec("numba") is None:
    hint = "install gradserve with its server extra, as in: pip install '.[server]'"
    raise ModuleNotFoundError(f"the CPU back end needs Numba; {hint}", name="numba")
