"""Elementwise steps. Gradients of complex numbers conjugate, as PyTorch's do."""

from collections.abc import Callable

from gradserve_core.checks import wrong
from gradserve_core.dtypes import MASK, SPELLINGS, unsupported_dtype
from gradserve_core.errors import InvalidArgumentError
from gradserve_kernels.graph import nodes
from gradserve_kernels.graph.nodes import Constant, Node, apply, cast, conjugate, drop, keep
from gradserve_kernels.graph.steps.rules import (
    Result,
    check_broadcast,
    check_not_mask,
    check_real,
    in_dtype,
    promoted,
)


def _together(*operands: Node, floating: bool = False) -> list[Node]:
    check_broadcast(*(node.shape for node in operands))
    return promoted(*operands, floating=floating)


def add(x: Node, y: Node) -> Result:
    x, y = _together(x, y)
    value = apply("maximum", x, y) if x.dtype == MASK else x + y
    return Result(value, {"x": lambda g: g, "y": lambda g: g})


def subtract(x: Node, y: Node) -> Result:
    x, y = _together(x, y)
    check_not_mask(x)
    return Result(x - y, {"x": lambda g: g, "y": lambda g: -g})


def multiply(x: Node, y: Node) -> Result:
    x, y = _together(x, y)
    return Result(x * y, {"x": lambda g: g * conjugate(y), "y": lambda g: g * conjugate(x)})


def divide(x: Node, y: Node) -> Result:
    x, y = _together(x, y, floating=True)
    out = x / y
    return Result(out, {"x": lambda g: g / conjugate(y), "y": lambda g: -g * conjugate(out / y)})


def negative(x: Node) -> Result:
    check_not_mask(x)
    return Result(-x, {"x": lambda g: -g})


def power(x: Node, y: Node) -> Result:
    x, y = _together(x, y)
    check_not_mask(x)
    if isinstance(y, Constant) and y.value == 2 and not y.shape:
        return Result(x * x, {"x": lambda g: g * conjugate(x + x)})
    if isinstance(y, Constant) and y.dtype.kind == "i" and y.value < 0:
        raise InvalidArgumentError("an integer has no negative power; use astype first", "y")
    out = apply("power", x, y)

    def to_base(g: Node) -> Node:
        return drop(g * conjugate(y * apply("power", x, y - 1)), apply("equal", y, 0))

    def to_exponent(g: Node) -> Node:
        # At a base of 0 the power is flat in the exponent, unless it is infinite.
        is_flat = apply("equal", x, 0) * apply("less_equal", apply("abs", out), 1)
        return drop(g * conjugate(out * apply("log", x)), is_flat)

    return Result(out, {"x": to_base, "y": to_exponent})


def _function(op: str, chain: Callable[[Node, Node, Node], Node]) -> Callable[[Node], Result]:
    """`chain(g, x, out)` is g times the derivative. It gets x and out conjugated."""

    def step(x: Node) -> Result:
        (x,) = promoted(x, floating=True)
        out = apply(op, x)
        return Result(out, {"x": lambda g: chain(g, conjugate(x), conjugate(out))})

    return step


def _bell(x: Node) -> Node:
    """The sigmoid's derivative. `out * (1 - out)` would round to 0 long before it does."""
    return apply("sigmoid", x) * apply("sigmoid", -x)


def absolute(x: Node) -> Result:
    return Result(apply("abs", x), {"x": lambda g: cast(g, x.dtype) * apply("sign", x)})


def _extreme(op: str) -> Callable[[Node, Node], Result]:
    def step(x: Node, y: Node) -> Result:
        x, y = _together(x, y)
        check_real(x)

        def share(g: Node, own: Node, other: Node) -> Node:
            has_lost = apply("less", *((own, other) if op == "maximum" else (other, own)))
            return drop(g / (cast(apply("equal", own, other), g.dtype) + 1), has_lost)

        pullbacks = {"x": lambda g: share(g, x, y), "y": lambda g: share(g, y, x)}
        return Result(apply(op, x, y), pullbacks)

    return step


def clip(x: Node, min: Node | None = None, max: Node | None = None) -> Result:
    """An element that lies on a bound gets all of its gradient."""
    x, *bounds = _together(x, *filter(None, (min, max)))
    check_real(x)
    low, high = (bounds[0] if min else x), (bounds[-1] if max else None)
    raised = apply("maximum", x, low) if min else x
    out = apply("minimum", raised, high) if high else raised

    def under_high(g: Node) -> Node:
        return keep(g, apply("less_equal", raised, high)) if high else g

    pullbacks = {
        "x": lambda g: keep(under_high(g), apply("less_equal", low, x)) if min else under_high(g),
        "min": lambda g: keep(under_high(g), apply("less", x, low)),
        "max": lambda g: keep(g, apply("less", high or raised, raised)),
    }
    return Result(out, pullbacks)


def where(condition: Node, x: Node, y: Node) -> Result:
    check_broadcast(condition.shape, x.shape, y.shape)
    mask = in_dtype(condition, MASK)
    pullbacks = {"x": lambda g: keep(g, mask), "y": lambda g: drop(g, mask)}
    return Result(nodes.where(mask, *promoted(x, y)), pullbacks)


def _comparison(op: str, is_swapped: bool = False) -> Callable[[Node, Node], Result]:
    def step(x: Node, y: Node) -> Result:
        x, y = _together(x, y)
        if "less" in op:
            check_real(x)
        return Result(apply(op, y, x) if is_swapped else apply(op, x, y))

    return step


def astype(x: Node, dtype: str) -> Result:
    if not isinstance(dtype, str):
        raise wrong("dtype", "a dtype's name", dtype)
    if dtype not in SPELLINGS:
        raise InvalidArgumentError(unsupported_dtype("the result", dtype).detail, "dtype")
    return Result(cast(x, SPELLINGS[dtype]), {"x": lambda g: g})


STEPS: dict[str, Callable[..., Result]] = {
    **{step.__name__: step for step in (add, subtract, multiply, divide, negative, power)},
    "exp": _function("exp", lambda g, x, out: g * out),
    "expm1": _function("expm1", lambda g, x, out: g * apply("exp", x)),
    "log": _function("log", lambda g, x, out: g / x),
    "log1p": _function("log1p", lambda g, x, out: g / (x + 1)),
    "sqrt": _function("sqrt", lambda g, x, out: g / (out + out)),
    "tanh": _function("tanh", lambda g, x, out: g * (_bell(x + x) * 4)),
    "sigmoid": _function("sigmoid", lambda g, x, out: g * _bell(x)),
    "abs": absolute,
    **{op: _extreme(op) for op in ("maximum", "minimum")},
    **{step.__name__: step for step in (clip, where, astype)},
    **{op: _comparison(op) for op in ("equal", "not_equal", "less", "less_equal")},
    "greater": _comparison("less", is_swapped=True),
    "greater_equal": _comparison("less_equal", is_swapped=True),
}
