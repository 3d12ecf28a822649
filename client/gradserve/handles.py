"""A handle stands for a tensor that stays on the server."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from gradserve.http.calls import Call, Dialogue, unique_id
from gradserve.registry import Findable
from gradserve.tracing.values import Symbolic
from gradserve.transfers import downloading
from gradserve_core.dtypes import NAMES, SPELLINGS, TensorType
from gradserve_core.operands import check_destination, check_writable


class Handle(Findable, Symbolic):
    """A resident tensor, from `put`, `get` or `keep=True`. It goes wherever an array does.

    With an `AsyncClient`, await `numpy()` and `free()`, and use `async with`. A pickled handle
    holds its client's API key.
    """

    ref: str
    name: str | None = None
    _perform: Callable[[Call], Any]
    # A cluster finds an unnamed tensor's replica by this. Any replica has a named one.
    _session: str

    def __init__(self, perform: Callable[[Call], Any], session: str, described: Any) -> None:
        super().__init__(tuple(described["shape"]), SPELLINGS[described["dtype"]])
        # A training step makes many handles, and `Symbolic` checks each plain assignment.
        vars(self).update(_perform=perform, _session=session, ref=described["ref"])
        if "name" in described:
            vars(self).update(name=described["name"])

    def numpy(self, into: NDArray[Any] | None = None) -> Any:
        """Downloads the tensor as a NumPy array, or `into` one, such as a memory-mapped file."""
        if into is not None:
            check_writable(into, np.ndarray)
            check_destination("the tensor", into, self.shape, self.dtype)
        # Handles in released pickles have their client only as the owner of this method.
        client = cast(Any, self._perform).__self__
        return client._converse(self._downloading(into))

    def _downloading(self, into: NDArray[Any] | None) -> Dialogue:
        type, explain = TensorType(self.shape, self.dtype), partial(with_names, [self], str)
        return downloading(self.ref, self.name, type, into, self._session, explain)

    def free(self) -> Any:
        """Frees the tensor on the server. It does nothing if that is named, or already gone."""
        return self._perform(self._freeing())

    def _freeing(self) -> Call:
        path = f"tensors/{self.ref}"
        return Call("DELETE", path, session=self._session, idempotency_key=unique_id())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if (pending := self.free()) is not None:
            pending.close()
            raise TypeError("a handle from an AsyncClient needs `async with`")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if (pending := self.free()) is not None:
            await pending

    def __repr__(self) -> str:
        known_by = f"name={self.name!r}" if self.name else f"ref={self.ref!r}"
        return f"Handle({NAMES[self.dtype]}{list(self.shape)}, {known_by})"


def session_of(tensors: Iterable[Any]) -> str:
    """Returns the session of the first unnamed handle among the tensors, or "" if there is none."""
    for each in tensors:
        if isinstance(each, Handle) and each._session:
            return each._session
    return ""


def with_names(tensors: Iterable[Any], explain: Callable[[str], str], detail: str) -> str:
    """Puts names for refs in an error, since a server no longer knows a deleted tensor's name."""
    detail = explain(detail)
    for each in tensors:
        if isinstance(each, Handle) and each.name:
            detail = detail.replace(f"ref {each.ref!r}", f"named {each.name!r}")
    return detail
