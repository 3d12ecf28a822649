"""NumPy's questions about shapes and dtypes, which need no elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradserve.tracing.steps import is_weak
from gradserve.tracing.values import QUERIES, RULES, Symbolic, is_scalar


def _blank(value: Any) -> Any:
    """A plain value of the same kind, shape and dtype, in no memory."""
    if not isinstance(value, Symbolic):
        return value
    if is_scalar(value):
        return 0.0 if is_weak(value) else value.dtype.type(0)
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _asking(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: function(
        *map(_blank, arguments), **{name: _blank(each) for name, each in options.items()}
    )


_ASKED: list[Any] = [np.shape, np.ndim, np.size, np.isscalar, np.iterable]
_ASKED += [np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj]
_ASKED += [np.diag_indices_from, np.tril_indices_from, np.triu_indices_from]
RULES.update({function: _asking(function) for function in _ASKED})
QUERIES.update(_ASKED)
