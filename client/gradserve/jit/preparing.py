"""Sends a program to a server to be compiled, and sends it again whenever that has lost it."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradserve.handles import Handle, session_of
from gradserve.http.calls import Call, Dialogue, unique_id
from gradserve.http.wire import Body
from gradserve_core.dtypes import NAMES, Tensor
from gradserve_core.errors import UnknownProgramError

# Other callers may crowd a program out between its preparation and its call, this many times.
MOST_PREPARATIONS = 8


class Preparation:
    """Only the types of `inputs` are used."""

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        constants: dict[str, Any],
        steps: Sequence[Any],
        outputs: dict[str, str],
    ) -> None:
        types = {name: {"dtype": NAMES[x.dtype], "shape": x.shape} for name, x in inputs.items()}
        self._body = Body(
            {"inputs": types, "constants": constants, "steps": steps, "outputs": outputs}
        )
        # This is the path of its calls, once a server has said what its hash is.
        self.path = ""

    def preparation(self, session: str) -> Call:
        return Call("POST", "programs", self._body, pick=self._note_path, session=session)

    def calling(self, call: Call, freed_afterwards: Sequence[Handle] = ()) -> Dialogue:
        preparations, is_lost = 0, not call.path
        while True:
            if is_lost:
                yield self.preparation(call.session)
                call, preparations = call._replace(path=self.path), preparations + 1
            try:
                result = yield call
                break
            except UnknownProgramError:
                if preparations == MOST_PREPARATIONS:
                    raise
                is_lost = True
        for handle in freed_afterwards:
            yield handle._freeing()
        return result

    def _note_path(self, reply: Any) -> tuple[Sequence[str], Sequence[str]]:
        if not reply["program"].isalnum():
            raise ValueError("that is no hash of a program")
        self.path = f"programs/{reply['program']}"
        return reply["kernels"], reply["cuts"]


def session_for(tensors: list[Any], keeps: bool, own: str) -> str:
    """On a cluster, a program must be where the unnamed tensors are. The session leads there.

    Calls that use only named tensors spread over the replicas. Each has a session of its own, so
    that a program which is missing is sent to the replica that missed it.
    """
    if session := session_of(tensors):
        return session
    return unique_id() if not keeps and Handle in map(type, tensors) else own
