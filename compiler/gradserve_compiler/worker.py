"""Calls one function in a process of its own. Running this module is that process.

Planning an unrolled loop, or compiling any program, takes seconds and millions of objects. In the
server's process it would hold the GIL against every other request, and could be neither stopped nor
its memory given back.
"""

import gc
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from gradserve_core.errors import GradserveError

COMMAND = (sys.executable, "-P", "-m", __name__)
STDOUT, STDERR = 1, 2


class NeedsProcessError(Exception):
    """Run COMMAND on `message`, and ask again with what `read` makes of its output.

    The process calls `work`, and `finish` gets its result. `activity` names the work in errors.
    """

    def __init__(
        self,
        activity: str,
        work: Callable[[], object],
        least_memory: int,
        finish: Callable[[Any], object],
    ) -> None:
        self.activity, self.least_memory, self._finish = activity, least_memory, finish
        self.message = pickle.dumps(work)

    def read(self, output: bytes) -> object:
        if isinstance(answer := pickle.loads(output), GradserveError):
            raise answer
        return self._finish(answer)


def answer_to(message: bytes) -> bytes:
    try:
        return pickle.dumps(pickle.loads(message)())
    except GradserveError as error:
        return pickle.dumps(error)


def _main() -> None:
    os.nice(5)
    # Nearly all that is made stays alive for a while, so frequent collections would find nothing.
    gc.set_threshold(200_000, 2, 2)
    with open(os.dup(STDOUT), "wb") as output:
        # Whatever a compiler prints must not become part of the answer.
        os.dup2(STDERR, STDOUT)
        output.write(answer_to(sys.stdin.buffer.read()))
    # Freeing the objects one by one would take seconds.
    os._exit(0)


if __name__ == "__main__":
    _main()
