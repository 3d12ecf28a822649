"""A handle stands for a tensor that stays on the server."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gradserve.http.calls import Call, unique_id
from gradserve.registry import Findable
from gradserve.tracing.values import Symbolic
from gradserve_core.dtypes import NAMES, SPELLINGS


class Handle(Findable, Symbolic):
    """A resident tensor, from `put` or `keep=True`. It goes wherever a client takes an array.

    With an `AsyncClient`, await `numpy()` and `free()`, and use `async with`. A pickled handle
    holds its client's API key.
    """

    ref: str
    _perform: Callable[[Call], Any]
    _session: str

    def __init__(self, perform: Callable[[Call], Any], session: str, described: Any) -> None:
        super().__init__(tuple(described["shape"]), SPELLINGS[described["dtype"]])
        # A training step makes many handles, and `Symbolic` checks each plain assignment.
        vars(self).update(_perform=perform, _session=session, ref=described["ref"])

    def numpy(self) -> Any:
        """Downloads the tensor as a NumPy array."""
        return self._perform(
            Call("GET", f"tensors/{self.ref}", session=self._session, pick=np.asarray)
        )

    def free(self) -> Any:
        """Frees the tensor on the server. It does nothing if the server no longer has it."""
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
        return f"Handle({NAMES[self.dtype]}{list(self.shape)}, ref={self.ref!r})"
