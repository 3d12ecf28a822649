"""Writes in place, such as `y += v` and `y[0] = v`: each object goes on under another name."""

from contextlib import suppress
from typing import Any

import numpy as np

from gradserve.tracing import refusals
from gradserve.tracing.buffers import Buffer
from gradserve.tracing.rules.adoption import adopt
from gradserve.tracing.rules.copies import astype, check_cast
from gradserve.tracing.rules.repeating import resize
from gradserve.tracing.steps import NUMBERS, active_trace, lift, rule_for
from gradserve.tracing.values import Symbolic, Traced
from gradserve_core.errors import TraceError

# A write may not go down this order of dtypes' kinds. bfloat16's is V.
_RANKS = {"b": 0, "u": 1, "i": 2, "f": 3, "V": 3, "c": 4}


@rule_for("writable")
def writable(out: Any, title: str) -> Traced:
    """The same object, which is a stand-in from now on if it was a buffer."""
    if type(out) is Buffer:
        adopt(out, title)
    if isinstance(out, Traced):
        return lift(out)
    if isinstance(out, Symbolic):
        raise TraceError(f"{title} cannot write into a handle; write into its .copy()")
    detail = f"{title} cannot write a traced value into a NumPy array"
    raise TraceError(f"{detail}; {refusals.MAKE_INSIDE}")


@rule_for("overwrite")
def _overwrite(out: Any, result: Traced, title: str, broadcasts: bool = False) -> Traced:
    root = target = writable(out, title)
    if broadcasts and result.shape != out.shape:
        with suppress(ValueError):
            result = np.broadcast_to(result, out.shape)  # type: ignore[assignment]
    if result.shape != out.shape or _RANKS[result.dtype.kind] > _RANKS[out.dtype.kind]:
        raise ValueError(f"{title} cannot write {result!r} into {out!r}")

    written = result if result.dtype == out.dtype else astype(result, out.dtype)
    while view := root.origin:
        root, written = view.parent, view.write(view.parent, written)
    if root.is_constant:
        detail = f"{title} cannot write into a view of a handle or of a plain array"
        raise TraceError(f"{detail}; use .copy()")
    if root.depth < active_trace().depth:
        raise TraceError(refusals.outer_write(title))
    root.overwrite(written)
    return target


@rule_for(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    own = np.result_type(dst.dtype, src) if type(src) in NUMBERS else lift(src).dtype
    check_cast(own, dst.dtype, casting)
    new = astype(src, dst.dtype)
    dst[...] = new if where is True else np.where(where, new, dst)


@rule_for(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    if np.size(values):
        new = resize(astype(values, a.dtype), a.shape)
        a[...] = np.where(np.reshape(mask, a.shape), new, a)
