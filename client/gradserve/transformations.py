"""grad, vmap and the like, for use inside a traced function. They nest to any depth.

Each records the function that it is given as one step. The server does the differentiating.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, TypeAlias

import numpy as np

from gradserve.tracing import trees
from gradserve.tracing.bodies import Body, as_argument, as_seed
from gradserve.tracing.values import Traced
from gradserve_core.dtypes import TensorType, has_gradient, promote
from gradserve_core.errors import InvalidArgumentError, TraceError, quote

Function: TypeAlias = Callable[..., Any]
Argnums: TypeAlias = int | Sequence[int]


def grad(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a function with a 0-d value. It has the tree of the argument in `argnums`.

    With `has_aux`, the function returns `(value, aux)`, and this gives `(gradient, aux)`.
    """

    @wraps(function)
    def gradient(*arguments: Any, **keywords: Any) -> Any:
        value, found = _value_and_grad("grad", function, argnums, has_aux, arguments, keywords)
        return (found, value[1]) if has_aux else found

    return gradient


def value_and_grad(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but it gives `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`."""

    @wraps(function)
    def both(*arguments: Any, **keywords: Any) -> Any:
        return _value_and_grad("value_and_grad", function, argnums, has_aux, arguments, keywords)

    return both


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`function(*primals)`, and its derivative in the direction of `tangents`."""
    if not all(isinstance(each, tuple | list) for each in (primals, tangents)):
        raise TraceError("jvp's primals and tangents must be tuples, with one entry an argument")
    call = _Differentiated("jvp", function, range(len(primals)), primals, {})
    given = trees.leaves_like("tangents", tuple(tangents), trees.flatten(tuple(primals))[1])
    seeds = [as_seed("a tangent", each, x) for each, x in zip(given, call.x, strict=True)]
    found = call.body.apply("jvp", call.x, call.body.outputs * 2, tangents=seeds)
    pushed = call.body.result(found)
    return call.body.result(found), pushed


def vjp(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and a function from its gradient to a tuple of the primals'.

    With `has_aux`, the function returns `(value, aux)`, and `aux` comes third.
    """
    call = _Differentiated("vjp", function, range(len(primals)), primals, {}, has_aux)
    body = call.body

    def pullback(out_grad: Any) -> tuple[Any, ...]:
        given = trees.leaves_like("out_grad", out_grad, body.structure)
        pairs = [
            pair for pair in zip(given, body.outputs, strict=False) if has_gradient(pair[1].dtype)
        ]
        seeds = [as_seed("an out_grad", *pair) for pair in pairs]
        found = body.only([out for _, out in pairs]).apply("vjp", call.x, call.x, out_grads=seeds)
        return tuple(call.gradients(found).values())

    outputs = body.apply("vjp", call.x, body.outputs + body.aux_outputs, skipped=len(call.x))
    value = body.result(outputs)
    return (value, pullback, body.aux(outputs)) if has_aux else (value, pullback)


def jacobian(function: Function, argnums: Argnums = 0) -> Function:
    """Each result's derivative in each element of the argument, of shape `out.shape + x.shape`.

    For trees, the result's tree holds the argument's.
    """
    return _jacobian("jacobian", function, argnums)


def hessian(function: Function, argnums: Argnums = 0) -> Function:
    """The second derivatives, of shape `out.shape + x.shape + x.shape`."""
    return _jacobian("hessian", _jacobian("hessian", function, argnums), argnums)


def hvp(function: Function) -> Function:
    """`lambda x, v, *rest:` the Hessian in x times v. That is the order of SciPy's `hessp`."""

    def product(x: Any, v: Any, *rest: Any, **keywords: Any) -> Any:
        Body.check_is_traced("hvp")
        return jvp(lambda x: grad(function)(x, *rest, **keywords), (x,), (v,))[1]

    return product


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Does the function for each slice along `in_axes`, and stacks the results along `out_axes`.

    Each is an axis, None for what is not mapped, or a tree of those. Keywords are mapped on axis 0.
    """

    @wraps(function)
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        Body.check_is_traced("vmap")
        leaves, structure = trees.flatten(given := (arguments, keywords))
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = trees.spread("in_axes", prefix, arguments) + trees.spread("in_axes", 0, given[1])
        places = [place for place, axis in enumerate(axes) if axis is not None]
        x = [_batch_first(as_argument(leaves[place]), axes[place]) for place in places]
        if len(sizes := {len(each) for each in x}) != 1:
            found = f"lengths {sorted(sizes)}" if sizes else "nothing to map"
            raise InvalidArgumentError(
                f"vmap needs one length to map over, but has {found}", "in_axes"
            )

        def on_rows(*rows: Any) -> Any:
            by_place = dict(zip(places, rows, strict=True))
            inner, named = structure.unflatten([by_place.get(*pair) for pair in enumerate(leaves)])
            return function(*inner, **named)

        body = Body(on_rows, [TensorType(each.shape[1:], each.dtype) for each in x])
        return _stacked(body, x, out_axes)

    return mapped


def _batch_first(x: Any, axis: Any) -> Any:
    if not _is_axis(axis, x.ndim):
        hint = "" if x.ndim else "; a list is a tree of its items, so pass np.array of it"
        detail = f"in_axes has {quote(axis)}, which is no axis of {x!r}{hint}"
        raise InvalidArgumentError(detail, "in_axes")
    return np.moveaxis(x, axis, 0) if axis else x


def _is_axis(axis: object, rank: int) -> bool:
    return (
        isinstance(axis, int | np.integer) and type(axis) is not bool and -rank <= int(axis) < rank
    )


def _stacked(body: Body, x: list[Traced], out_axes: Any) -> Any:
    axes = trees.spread("out_axes", out_axes, body.structure.unflatten(body.outputs))
    types = [TensorType((len(x[0]), *out.shape), out.dtype) for out in body.outputs]
    results: list[Any] = list(body.apply("vmap", x, types))
    for place, (out, axis) in enumerate(zip(body.outputs, axes, strict=True)):
        if axis is None and not body.computes(out):
            results[place] = out
        elif not _is_axis(axis, out.ndim + 1):
            why = "varies along the batch" if axis is None else f"has {out.ndim + 1} axes"
            detail = f"out_axes has {quote(axis)} for a result that {why}"
            raise InvalidArgumentError(detail, "out_axes")
        elif axis:
            results[place] = np.moveaxis(results[place], 0, axis)
    return body.structure.unflatten(results)


class _Differentiated:
    """A call of a function, traced as a function of the leaves `x` of some of its arguments."""

    def __init__(
        self,
        title: str,
        function: Function,
        argnums: Argnums,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        has_aux: bool = False,
    ) -> None:
        Body.check_is_traced(title)
        places = list(dict.fromkeys(trees.places_of(argnums, len(arguments))))
        leaves, self._structure = trees.flatten([arguments[place] for place in places])
        trees.check_tensors(f"the arguments of {title}", leaves)
        self._places, self.x = places, [as_argument(leaf, as_float=True) for leaf in leaves]
        if not self.x or not all(has_gradient(each.dtype) for each in self.x):
            found = next((repr(x) for x in self.x if not has_gradient(x.dtype)), "none")
            detail = f"{title} needs floating tensors to differentiate in, but has {found}"
            raise InvalidArgumentError(detail, "argnums")

        def on_leaves(*inner: Any) -> Any:
            replaced = dict(zip(places, self._structure.unflatten(inner), strict=True))
            return function(*(replaced.get(*pair) for pair in enumerate(arguments)), **keywords)

        self.body = Body(on_leaves, self.x, has_aux)

    def gradients(self, found: Iterator[Traced]) -> dict[int, Any]:
        """By position, the arguments' trees with the next of what was found at their leaves."""
        leaves = [next(found) for _ in self.x]
        return dict(zip(self._places, self._structure.unflatten(leaves), strict=True))


def _value_and_grad(
    title: str,
    function: Function,
    argnums: Argnums,
    has_aux: bool,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> tuple[Any, Any]:
    call = _Differentiated(title, function, argnums, arguments, keywords, has_aux)
    body = call.body
    trees.check_scalar(body.structure, body.outputs)
    found = body.apply("grad", call.x, call.x + body.outputs + body.aux_outputs)
    gradients = trees.by_argnums(argnums, len(arguments), call.gradients(found))
    value = body.result(found)
    return ((value, body.aux(found)) if has_aux else value), gradients


def _jacobian(title: str, function: Function, argnums: Argnums) -> Function:
    @wraps(function)
    def derivative(*arguments: Any, **keywords: Any) -> Any:
        call = _Differentiated(title, function, argnums, arguments, keywords)
        outputs = call.body.outputs
        for out in (each for each in outputs if not has_gradient(each.dtype)):
            raise InvalidArgumentError(f"{title} needs floating results, but one is {out!r}")
        types = [
            TensorType(out.shape + x.shape, promote(out.dtype, x.dtype))
            for out in outputs
            for x in call.x
        ]
        found = call.body.apply("jacobian", call.x, types)
        blocks = [trees.by_argnums(argnums, len(arguments), call.gradients(found)) for _ in outputs]
        return call.body.structure.unflatten(blocks)

    return derivative
