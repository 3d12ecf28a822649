"""Makes Numba's disk cache of compiled kernels safe to damage or to lose."""

from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


class _LabelledFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Writes into each file what it was compiled for, and loads it only for that.

    Numba numbers the files. Two processes that save at once can take the same number, and the index
    then leads to a kernel for other types.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, ((key, self._source_stamp), data))

    def load(self, key: Any) -> Any:
        found = super().load(key)
        return found[1] if found and found[0] == (key, self._source_stamp) else None


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """This cache compiles anew where Numba's raises: on a truncated or unwritable file."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _LabelledFiles(self._cache_path, self._impl.filename_base, stamp)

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
