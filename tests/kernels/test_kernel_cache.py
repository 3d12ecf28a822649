"""Processes share the CPU kernels' folder, and none may load a kernel for other types."""

import numba
import numpy as np

from gradserve_kernels.runtime.cpu.cache import keep_on_disk


def first(x):
    return x[0]


def test_files_that_have_changed_places_are_compiled_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def loads_in_a_new_process():
        keep_on_disk(kernel := numba.njit(first))
        assert [kernel(np.array([3], dtype)) for dtype in ("i4", "f4")] == [3, 3]
        return sum(kernel.stats.cache_hits.values())

    assert [loads_in_a_new_process(), loads_in_a_new_process()] == [0, 2]
    one, other = tmp_path.rglob("*.nbc")
    contents = one.read_bytes(), other.read_bytes()
    one.write_bytes(contents[1])
    other.write_bytes(contents[0])
    assert [loads_in_a_new_process(), loads_in_a_new_process()] == [0, 2]
