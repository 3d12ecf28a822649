"""Takes trees of tensors apart and puts them together, in code that torch.compile can follow.

A skeleton is nested tuples. Each has its kind, what that kind needs to be rebuilt, and its items.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradserve.adapters.framework import Framework

Skeleton: TypeAlias = tuple[Any, ...]
_LEAF, _CONSTANT, _DICT, _SEQUENCE, _NAMED_TUPLE, _OTHER = range(6)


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
            items, start = list(node.values()), (_DICT, (type(node) is OrderedDict, tuple(node)))
        elif isinstance(node, tuple) and hasattr(node, "_fields"):
            items, start = list(node), (_NAMED_TUPLE, type(node))
        elif isinstance(node, list | tuple):
            items, start = list(node), (_SEQUENCE, isinstance(node, list))
        elif opened := framework.opened(node):
            items, start = opened[0], (_OTHER, opened[1])
        else:
            return _CONSTANT, node
        count = len(leaves)
        inner = [skeleton_of(each) for each in items]
        return (_CONSTANT, node) if len(leaves) == count else (*start, *inner)

    return skeleton_of(tree), leaves


def filled(skeleton: Skeleton, leaves: Sequence[Any]) -> Any:
    kind, about = skeleton[:2]
    if kind in (_LEAF, _CONSTANT):
        return leaves[about] if kind == _LEAF else about
    items = [filled(each, leaves) for each in skeleton[2:]]
    if kind == _DICT:
        return (OrderedDict if about[0] else dict)(zip(about[1], items, strict=True))
    if kind == _SEQUENCE:
        return items if about else tuple(items)
    return about(*items) if kind == _NAMED_TUPLE else about(items)
