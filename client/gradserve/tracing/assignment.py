"""Writes in place, such as `y += v` and `y[0] = v`: each object goes on under another name."""

from collections.abc import Iterator
from typing import Any

from gradserve.tracing.arithmetic import astype
from gradserve.tracing.shapes import get_item, set_value
from gradserve.tracing.steps import rule_for
from gradserve.tracing.values import Symbolic, Traced
from gradserve_core.errors import TraceError


@rule_for("overwrite")
def _overwrite(out: Any, result: Traced, title: str) -> Traced:
    root = out
    while isinstance(root, Traced) and root.parent is not None:
        root = root.parent
    if not isinstance(root, Traced) or root.is_constant:
        kind = "a resident tensor" if isinstance(root, Symbolic) else "a NumPy array"
        raise TraceError(f"{title} cannot write a traced value into {kind}; write a = a + b")
    # Whether NumPy's reshape is a view depends on a memory layout that a trace does not have.
    if not all(view.index for view in _views(root)):
        detail = f"{title} cannot be traced in place while a reshaped or transposed view is live"
        raise TraceError(f"{detail}; write a = a + b, or use .copy()")
    if result.shape != out.shape or result.dtype.kind + out.dtype.kind in ("fi", "cf", "ci"):
        raise ValueError(f"{title} cannot write {result!r} into {out!r}")

    part, written = out, result if result.dtype == out.dtype else astype(result, out.dtype)
    while part is not root:
        part, written = part.parent, set_value(part.parent, part.index[0], written)
    root.name = written.name
    for view in list(_views(root)):
        view.name = get_item(view.parent, view.index[0]).name
    traced: Traced = out
    return traced


def _views(value: Traced) -> Iterator[Traced]:
    """The live ones, each after its parent."""
    for view in list(value.views.values()) if value.views else ():
        yield view
        yield from _views(view)
