"""Works out how an integer differs from thread to thread, and so how a load lies in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradserve_compiler.codegen.scalars import Scalar

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negative": np.negative,
    "quotient": np.floor_divide,
    "modulo": np.remainder,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "bitwise_xor": np.bitwise_xor,
    "convert": np.asarray,
    "hidden": np.asarray,
}
_UNIFORM = ("counter", "block", "literal", "buffer")


class Pattern(NamedTuple):
    """Each thread has one number, plus its own of these. With `is_exact`, that number is 0."""

    offsets: NDArray[np.int64]
    is_exact: bool

    @property
    def is_uniform(self) -> bool:
        return bool((self.offsets == self.offsets[0]).all())


class Patterns:
    """With `is_sample`, they are those of each loop's first turn, which tells more."""

    def __init__(self, threads: int, is_sample: bool = False) -> None:
        self._is_sample = is_sample
        self._zeros = np.zeros(threads, np.int64)
        self._known: dict[Scalar, Pattern | None] = {}

    def of(self, x: Scalar) -> Pattern | None:
        """It is None if the differences are not known until the kernel runs."""
        if x not in self._known:
            self._known[x] = self._found(x)
        return self._known[x]

    def _found(self, x: Scalar) -> Pattern | None:
        if x.op == "thread":
            return Pattern(np.arange(len(self._zeros)), True)
        if x.op in _UNIFORM:
            return Pattern(self._zeros, self._is_sample and x.op == "counter")
        if x.dtype.kind != "i" or x.is_effect:
            return None
        if x.op == "constant":
            return Pattern(self._zeros + x.detail, True)
        given = [found for each in x.arguments if (found := self.of(each))]
        if len(given) < len(x.arguments):
            return None
        if x.op in _FUNCTIONS:
            is_exact = all(each.is_exact for each in given)
            is_scaling = x.op == "multiply" and x.arguments[1].op == "constant"
            if (
                is_exact
                or is_scaling
                or x.op in ("add", "subtract", "negative", "convert", "hidden")
            ):
                return Pattern(_FUNCTIONS[x.op](*[each.offsets for each in given]), is_exact)
        return Pattern(self._zeros, False) if all(each.is_uniform for each in given) else None
