"""The primitives that programs are made of. Importing this fills `ir.PRIMITIVES`."""

from gradserve_core.primitives import elementwise, index, linalg, reduce, scan, shape

__all__ = ["elementwise", "index", "linalg", "reduce", "scan", "shape"]
