"""Takes a call's arguments apart, and says what a trace of them depends on."""

import pickle
from collections.abc import Collection, Hashable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import optree

from gradserve.handles import Handle
from gradserve.tracing.capture import is_stood_in
from gradserve.tracing.steps import lift
from gradserve_core.dtypes import NAMES
from gradserve_core.errors import TraceError, quote

# The values of these types are equal only if nothing can tell them apart.
_EXACT = frozenset({int, bool, str, bytes})
_USUAL = frozenset({np.ndarray, Handle, float, *_EXACT})


class Arguments(NamedTuple):
    """`varying` has the places of the leaves that get stand-ins. The others are constants."""

    leaves: list[Any]
    # This has the positional and the keyword arguments as they came.
    tree: Any
    varying: list[int]
    signature: Hashable

    def rebuilt(self, leaves: list[Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The positional and the keyword arguments, with other leaves."""
        structure: Any = optree.tree_structure(self.tree)
        positional, keywords = structure.unflatten(leaves)
        return positional, keywords


def take_apart(
    positional: tuple[Any, ...], keywords: dict[str, Any], static: Collection[int | str]
) -> Arguments:
    """`static` has the positions and the names of the arguments that are constants throughout."""
    signature: list[Hashable] = []
    tree: Any = positional, keywords
    is_plain = not keywords and (not static or _USUAL.issuperset(map(type, positional)))
    if is_plain and (leaves := _shallow_leaves(positional, signature)) is not None:
        fixed = static
    else:
        signature.clear()

        def note_order(node: object) -> bool:
            # optree's structures are equal whatever a dict's order, but a function can see it.
            if isinstance(node, dict):
                signature.append((*node, *map(type, node)))
            return False

        leaves, structure = optree.tree_flatten(tree, note_order)
        signature.append(structure)
        fixed = _places_under(static, structure) if static else ()
    varying = []
    for place, leaf in enumerate(leaves):
        if place in fixed or (kind := _kind_of_stand_in(leaf)) is None:
            signature.append(constant_key(leaf))
        else:
            signature.append(kind)
            varying.append(place)
    return Arguments(leaves, tree, varying, tuple(signature))


def _shallow_leaves(positional: tuple[Any, ...], signature: list[Hashable]) -> list[Any] | None:
    """Flattens usual leaves, and lists and tuples of them, several times as fast as optree."""
    leaves: list[Any] = []
    for each in positional:
        if (kind := type(each)) in _USUAL:
            leaves.append(each)
        elif (kind is list or kind is tuple) and _USUAL.issuperset(map(type, each)):
            signature.append((kind is list, len(leaves), len(each)))
            leaves += each
        else:
            return None
    signature.append(len(positional))
    return leaves


def _places_under(arguments: Collection[int | str], structure: Any) -> set[int]:
    return {place for place, path in enumerate(structure.paths()) if path[1] in arguments}


def _kind_of_stand_in(leaf: Any) -> Hashable:
    """What the leaf's stand-in depends on, or None if it gets none.

    A handle counts as an array in C order, so that one program takes either.
    """
    kind: Any = type(leaf)
    if kind is np.ndarray and leaf.dtype in NAMES:
        return leaf.shape, leaf.dtype, leaf.flags.c_contiguous
    if kind is Handle:
        return leaf.shape, leaf.dtype, True
    if kind in _EXACT or not is_stood_in(leaf):
        return None
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, leaf.flags.c_contiguous
    if not isinstance(leaf, float | np.generic):
        # It is left over from a trace, and this raises the error that says so.
        lift(leaf)
    return (kind,)


def constant_key(value: Any) -> Hashable:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0. What has elements goes by its contents."""
    kind: Any = type(value)
    if kind in _EXACT:
        return kind, value
    if kind is Handle:
        return kind, value.ref
    if kind is float or kind is complex:
        return kind, repr(value)
    if isinstance(value, np.number | np.bool_):
        return kind, value.tobytes()
    if isinstance(value, type) or not hasattr(value, "__array__"):
        try:
            hash(value)
        except TypeError:
            pass
        else:
            return kind, value
    try:
        # A framework's tensor pickles with the address of its storage, so its elements are used.
        is_tensor = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        return kind, sha256(pickle.dumps(np.asarray(value) if is_tensor else value)).digest()
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
        raise TraceError(
            f"a jit function cannot tell whether its {kind.__name__} argument has changed, since "
            f"it can be neither hashed nor pickled: {quote(error)}; close over it instead"
        ) from error
