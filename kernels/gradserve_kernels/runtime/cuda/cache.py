"""Lets CuPy work where its cache of compiled kernels cannot be written.

CuPy checks a cached kernel's hash by itself, so a damaged file is already compiled anew.
"""

import os
from contextlib import suppress
from pathlib import Path


def import_cupy_with_any_cache() -> None:
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        # Importing CuPy makes the folder even if it is never used, so name one that exists.
        os.environ |= {"CUPY_CACHE_DIR": os.sep, "CUPY_CACHE_IN_MEMORY": "1"}
    from cupy.cuda import compiler
    from cupy.cuda._compiler_cache import DiskKernelCacheBackend

    class ForgivingCache(DiskKernelCacheBackend):  # type: ignore[misc]
        def load(self, name: str) -> object:
            with suppress(OSError):
                return super().load(name)
            return None

        def save(self, name: str, cubin: bytes, source: str) -> None:
            with suppress(OSError):
                super().save(name, cubin, source)

    compiler._set_kernel_cache_backend(ForgivingCache())
