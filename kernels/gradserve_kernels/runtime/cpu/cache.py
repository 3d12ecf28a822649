"""Makes Numba's disk cache of compiled kernels safe to damage or to lose."""

from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """This cache compiles anew where Numba's raises: on a truncated or unwritable file."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            # Unpickling a damaged file can raise anything. Saving reads the index, so reset it.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


def keep_on_disk(dispatcher: Any) -> None:
    """Does what Numba's `cache=True` does, with the forgiving cache."""
    # Numba raises this when none of the folders that it tries can be written.
    with suppress(RuntimeError):
        dispatcher._cache = _ForgivingCache(dispatcher.py_func)
