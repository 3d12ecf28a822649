"""Takes trees of tensors apart and puts them together, in code that torch.compile can follow.

A skeleton is nested tuples. Each has its kind, what that kind needs to be rebuilt, and its items.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradserve.adapters.framework import Framework

Skeleton: TypeAlias = tuple[Any, ...]
_LEAF, _CONSTANT, _DICT, _SEQUENCE, _NAMED_TUPLE = range(5)


def taken_apart(
    framework: Framework, tree: Any, is_leaf: Callable[[Any], bool]
) -> tuple[Skeleton, list[Any]]:
    """Returns the skeleton and the leaves. A container without any leaf is one constant."""
    leaves: list[Any] = []

    def skeleton_of(node: Any) -> Skeleton:
        start: Skeleton
        if is_leaf(node):
            leaves.append(node)
            return _LEAF, len(leaves) - 1
        if isinstance(node, dict):
            first = (node.default_factory,) if isinstance(node, defaultdict) else ()
            items, start = list(node.values()), (_DICT, (type(node), first, tuple(node)))
        elif isinstance(node, tuple) and hasattr(node, "_fields"):
            items, start = list(node), (_NAMED_TUPLE, type(node))
        elif isinstance(node, list | tuple):
            items, start = list(node), (_SEQUENCE, type(node))
        elif opened := framework.opened(node):
            items, start = opened[0], (_SEQUENCE, opened[1])
        else:
            return _CONSTANT, node
        count = len(leaves)
        inner = [skeleton_of(each) for each in items]
        return (_CONSTANT, node) if len(leaves) == count else (*start, *inner)

    return skeleton_of(tree), leaves


def filled(
    skeleton: Skeleton, leaves: Sequence[Any], for_constant: Callable[[Any], Any] = lambda x: x
) -> Any:
    kind, about = skeleton[:2]
    if kind in (_LEAF, _CONSTANT):
        return leaves[about] if kind == _LEAF else for_constant(about)
    items = [filled(each, leaves, for_constant) for each in skeleton[2:]]
    if kind == _DICT:
        mapping, first, keys = about
        return mapping(*first, dict(zip(keys, items, strict=True)))
    return about(*items) if kind == _NAMED_TUPLE else about(items)
