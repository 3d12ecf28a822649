"""NumPy's products of vectors, matrices and tensors, as steps."""

import math
from typing import Any

import numpy as np

from gradserve.tracing.steps import (
    lift,
    operands,
    rule_for,
    step,
)
from gradserve.tracing.values import Traced


@rule_for(np.matmul)
def _matmul(x: Any, y: Any) -> Traced:
    x, y = map(lift, operands(x, y)[0])
    return step("matmul", {"x": x, "y": y})


@rule_for(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        # np.dot makes arrays of both, so a number is not weak here.
        a, b = lift(a), lift(b)
        return step("multiply", {"x": a, "y": b})
    if np.ndim(b) <= 2:
        return _matmul(a, b)
    columns = np.moveaxis(b, -2, 0)
    product = _matmul(a, columns.reshape(len(columns), math.prod(columns.shape[1:])))
    return product.reshape(*product.shape[:-1], *columns.shape[1:]).copy()
