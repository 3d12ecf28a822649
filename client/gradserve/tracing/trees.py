"""Trees of tensors: dicts, lists, tuples and named tuples of them. None is an empty tree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optree

from gradserve.tracing.values import Symbolic
from gradserve_core.dtypes import Tensor, has_gradient
from gradserve_core.errors import InvalidArgumentError, TraceError, quote


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Its leaves, and its structure, whose `unflatten` makes such a tree of other leaves."""
    return optree.tree_flatten(tree)


def is_tensor(leaf: object) -> bool:
    if isinstance(leaf, Symbolic | int | float | complex):
        return True
    return hasattr(leaf, "__array__") and np.asarray(leaf).dtype != object


def check_tensors(title: str, leaves: Sequence[object], or_text: bool = False) -> None:
    """Any other object could hide traced values, which would never be computed."""
    for leaf in leaves:
        if not (is_tensor(leaf) or (or_text and isinstance(leaf, str | bytes))):
            detail = f"{title} must be tensors, in dicts, lists, tuples or named tuples"
            raise TraceError(f"{detail}, but one is a {type(leaf).__name__}: {quote(leaf)}")


def leaves_like(field: str, tree: Any, structure: Any) -> list[Any]:
    """What stands in the tree at the structure's leaves. A list may stand for an array."""
    try:
        return list(structure.flatten_up_to(tree))
    except ValueError as error:
        detail = f"{field} must be a tree like {structure.unflatten(['*'] * structure.num_leaves)}"
        raise InvalidArgumentError(detail, field) from error


def spread(field: str, prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of the tree, the leaf of `prefix` above it. In a prefix, None is a leaf."""
    settings, outer = optree.tree_flatten(prefix, none_is_leaf=True)
    try:
        subtrees = outer.flatten_up_to(tree)
    except ValueError as error:
        detail = f"{field} is {quote(prefix)}, which does not fit the tree that it describes"
        raise InvalidArgumentError(
            f"{detail}: {str(error).partition(';')[0][:200]}", field
        ) from error
    pairs = zip(settings, subtrees, strict=True)
    return [setting for setting, subtree in pairs for _ in optree.tree_leaves(subtree)]


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        detail = "with has_aux, the function must return a pair, (value, aux)"
        raise TraceError(f"{detail}, not {quote(result)}")
    return result[0], result[1]


def places_of(argnums: int | Sequence[int], count: int) -> list[int]:
    """The positions that argnums names, counted from the front."""
    given = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if any(type(n) is not int or not -count <= n < count for n in given):
        detail = f"argnums is {quote(argnums)}, but there are {count} positional arguments"
        raise InvalidArgumentError(detail, "argnums")
    return [number % count for number in given]


def by_argnums(argnums: int | Sequence[int], count: int, found: dict[int, Any]) -> Any:
    """What was found for the one position, or a tuple of that for several."""
    picked = tuple(found[place] for place in places_of(argnums, count))
    return picked if isinstance(argnums, Sequence) else picked[0]


def check_scalar(structure: Any, outputs: Sequence[Tensor]) -> None:
    if not structure.is_leaf():
        detail = f"the function must return one tensor, not a {structure.type.__name__}"
        raise TraceError(f"{detail}; use has_aux=True for a pair, or vjp or jacobian")
    if shape := outputs[0].shape:
        detail = f"the function's result has shape {list(shape)}, and must be 0-d"
        raise InvalidArgumentError(f"{detail}; sum it, or use vjp or jacobian")
    if not has_gradient(dtype := outputs[0].dtype):
        raise InvalidArgumentError(
            f"the function's result is {dtype} and has no gradient", "output"
        )
