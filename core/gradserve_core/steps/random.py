"""Random numbers as steps. Element i of a result, in C order, depends only on the seed and on i."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradserve_core.checks import check_choice, check_shape_option
from gradserve_core.dtypes import FLOATS, SPELLINGS, DType, Shape, kind_of
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Value
from gradserve_core.ir.builder import check_size
from gradserve_core.primitives.elementwise import convert
from gradserve_core.primitives.elementwise_digits import bitwise_and, floor, right_shift
from gradserve_core.primitives.elementwise_random import WORD, random_normal, random_uniform
from gradserve_core.primitives.elementwise_rules import Elementwise
from gradserve_core.primitives.formulas import float_limits
from gradserve_core.primitives.scan import arange
from gradserve_core.primitives.shape import reshape
from gradserve_core.steps.operands import in_dtype

_DOUBLE = FLOATS[-1]
# Most round numbers have a large factor in common with this one.
_ROUND = 2**10 * 5**3


def uniform_grid(dtype: DType) -> float:
    """Uniform numbers are rounded down to multiples of 1 over this, so that none is 1."""
    return 2 / float(float_limits(dtype).eps)


def _places(shape: Shape) -> Value:
    """0, 1, 2, ... as the sum of a short column and a short row, so that it is never stored.

    It has the shape if that can be cut evenly enough between two axes, and else is a matrix.
    """
    size = math.prod(shape)
    cuts = [(shape[:axis], shape[axis:]) for axis in range(len(shape) + 1)]
    outer, inner = min(cuts, key=lambda cut: sum(map(math.prod, cut)))
    if max(math.prod(outer), math.prod(inner)) > max(size // 16, _ROUND) or not size:
        outer, inner = (size // math.gcd(size, _ROUND),), (math.gcd(size, _ROUND),)
    column, row = (convert(arange(math.prod(each)), _DOUBLE) for each in (outer, inner))
    return reshape(column, outer + (1,) * len(inner)) * row.size + reshape(row, inner)


def _random(primitive: Elementwise) -> Callable[..., Value]:
    def step(seed: Value, shape: Sequence[int], dtype: str = "float64") -> Value:
        if seed.shape or kind_of(seed.dtype) != "i":
            raise InvalidArgumentError("the seed must be one integer", "seed")
        to = SPELLINGS[check_choice("dtype", dtype, [each.name for each in FLOATS])]
        check_size(Value(lengths := check_shape_option("shape", shape), to))
        seed = in_dtype(seed, np.dtype("i8"))
        key = [convert(bitwise_and(each, WORD), _DOUBLE) for each in (seed, right_shift(seed, 32))]
        drawn = primitive(*key, _places(lengths))
        if primitive is random_uniform and to != _DOUBLE:
            drawn = floor(drawn * uniform_grid(to)) / uniform_grid(to)
        return reshape(convert(drawn, to), lengths)

    return step


STEPS = {each.name: _random(each) for each in (random_uniform, random_normal)}
