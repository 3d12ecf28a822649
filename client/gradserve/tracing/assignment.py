"""Writes in place, such as `y += v` and `y[0] = v`: each object goes on under another name."""

from collections.abc import Iterator
from typing import Any

from gradserve.tracing.arithmetic import astype
from gradserve.tracing.steps import rule_for
from gradserve.tracing.values import Symbolic, Traced, View
from gradserve_core.errors import TraceError


@rule_for("overwrite")
def _overwrite(out: Any, result: Traced, title: str) -> Traced:
    if not isinstance(out, Traced):
        kind = "a resident tensor" if isinstance(out, Symbolic) else "a NumPy array"
        raise TraceError(f"{title} cannot write a traced value into {kind}; write a = a + b")
    if result.shape != out.shape or result.dtype.kind + out.dtype.kind in ("fi", "cf", "ci"):
        raise ValueError(f"{title} cannot write {result!r} into {out!r}")

    root, written = out, result if result.dtype == out.dtype else astype(result, out.dtype)
    while view := root.origin:
        root, written = view.parent, view.write(view.parent, written)
    if root.is_constant:
        raise TraceError(f"{title} cannot write into a view of a resident tensor; use .copy()")
    root.name = written.name
    for value, view in list(_views(root)):
        value.name = view.read(view.parent).name
    return out


def _views(parent: Traced) -> Iterator[tuple[Traced, View]]:
    """The live ones, each after its parent."""
    for value in list(parent.views.values()) if parent.views else ():
        assert value.origin
        yield value, value.origin
        yield from _views(value)
