"""Says which of a traced function's arguments is the handle that the server no longer holds."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import optree

from gradserve.handles import Handle


def with_argument_named(arguments: Sequence[Any], keywords: Mapping[str, Any], detail: str) -> str:
    """Rewrites the server's words, which know the handle only as an input of the request."""
    title = "a handle that the function closes over"
    for name, tree in [*enumerate(arguments), *keywords.items()]:
        for accessor, leaf in zip(*optree.tree_flatten_with_accessor(tree)[:2], strict=True):
            if isinstance(leaf, Handle) and leaf.ref in detail:
                title = accessor.codify(f"argument {name}")
    return re.sub(r"inputs\.[^,]*", lambda match: title, detail, count=1)
