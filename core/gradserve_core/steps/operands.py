"""NumPy's rules for a step's operands: promotion, weak numbers and broadcasting."""

import numpy as np

from gradserve_core.dtypes import MASK, UINT64, DType, Shape, promote
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.ir import Constant, Value, constant
from gradserve_core.primitives.elementwise import convert, not_equal, widened
from gradserve_core.primitives.elementwise_rules import broadcast_shapes

# These numbers can change how a step is computed, as in `x ** 2` and `1 / (1 + exp(x))`.
_STRUCTURAL = (1, 2, -1)


class Number(Constant):
    """An operand that was written as a number. It is weak: it adopts its partner's dtype."""

    def __init__(self, number: float, slot: int | None = None) -> None:
        super().__init__((), promote(number), number, slot)


def literal_class(op: str, number: object) -> object:
    """Numbers of one class make the step's checks and equations come out the same.

    It is None for an operand that is no number, or whose exact value matters.
    """
    if type(number) not in (int, float) or number in _STRUCTURAL:
        return None
    assert isinstance(number, int | float)
    # Only an assignment puts a float into an integer tensor.
    if type(number) is float and op != "set_value":
        return "float"
    fits = sum(-(2**bits) <= number < 2**bits for bits in (7, 8, 15, 16, 31, 32, 63))
    return type(number).__name__, fits, number < 0


def promoted(*values: Value, floating: bool = False) -> list[Value]:
    """In one dtype. With `floating`, integers become float64."""
    dtype = promote(*(each.number if isinstance(each, Number) else each.dtype for each in values))
    return [in_dtype(each, promote(dtype, 1.0) if floating else dtype) for each in values]


def together(*values: Value, floating: bool = False) -> list[Value]:
    """Checks that they broadcast, and promotes them."""
    check_broadcast(*(each.shape for each in values))
    return promoted(*values, floating=floating)


def in_dtype(value: Value, dtype: DType) -> Value:
    if not isinstance(value, Number):
        is_test = dtype == MASK and value.dtype != MASK
        return not_equal(value, 0) if is_test else convert(value, dtype)
    try:
        with np.errstate(over="ignore"):
            return constant((), dtype, np.array(value.number, dtype).item(), value.slot)
    except (OverflowError, ValueError) as error:
        raise InvalidArgumentError(f"the number {value.number} does not fit {dtype}") from error


def integers_as_int64(value: Value) -> Value:
    """NumPy's sums and products do this to integers and masks."""
    return convert(value, np.dtype("i8")) if value.dtype.kind in "biu" else value


def summed_dtype(dtype: DType) -> DType:
    """The dtype of NumPy's sums and products. An int64 one has the same bits as a uint64 one."""
    return {"b": np.dtype("i8"), "i": np.dtype("i8"), "u": UINT64}.get(dtype.kind, dtype)


def order_key(value: Value) -> Value:
    """Real numbers in the same order, as int64, float32 or float64, which all kernels have."""
    return integers_as_int64(value + 2**63 if value.dtype == UINT64 else widened(value))


def check_broadcast(*shapes: Shape) -> Shape:
    try:
        return broadcast_shapes(*shapes)
    except ValueError as error:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise InvalidArgumentError(f"shapes {listed} do not broadcast") from error


def check_real(value: Value) -> None:
    if value.dtype.kind == "c":
        raise InvalidArgumentError("it is not defined for complex numbers; take abs first")


def check_not_mask(value: Value) -> None:
    if value.dtype == MASK:
        raise InvalidArgumentError("it is not defined for masks; use astype first")
