"""Writes in place, such as `y += v` and `y[0] = v`: each object goes on under another name."""

from contextlib import suppress
from typing import Any

import numpy as np

from gradserve.tracing.rules.copies import astype
from gradserve.tracing.steps import rule_for
from gradserve.tracing.values import Symbolic, Traced
from gradserve_core.errors import TraceError

# A write may not go down this order of dtypes' kinds. bfloat16's is V.
_RANKS = {"b": 0, "i": 1, "f": 2, "V": 2, "c": 3}
_UNCHANGING = "a handle or an integer tensor"


@rule_for("overwrite")
def _overwrite(out: Any, result: Traced, title: str, broadcasts: bool = False) -> Traced:
    if not isinstance(out, Traced):
        kind = _UNCHANGING if isinstance(out, Symbolic) else "a NumPy array"
        raise TraceError(f"{title} cannot write a traced value into {kind}; write a = a + b")
    if broadcasts and result.shape != out.shape:
        with suppress(ValueError):
            result = np.broadcast_to(result, out.shape)  # type: ignore[assignment]
    if result.shape != out.shape or _RANKS[result.dtype.kind] > _RANKS[out.dtype.kind]:
        raise ValueError(f"{title} cannot write {result!r} into {out!r}")

    root, written = out, result if result.dtype == out.dtype else astype(result, out.dtype)
    while view := root.origin:
        root, written = view.parent, view.write(view.parent, written)
    if root.is_constant:
        raise TraceError(f"{title} cannot write into a view of {_UNCHANGING}; use .copy()")
    root.overwrite(written)
    return out
