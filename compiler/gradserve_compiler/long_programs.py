"""Plans a long program in a process of its own. Running this module is that process.

Planning an unrolled loop takes seconds and millions of objects. In the server's process it would
hold the GIL against every other request, and could be neither stopped nor its memory given back.
"""

import gc
import os
import pickle
import sys
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from gradserve_compiler.plans import Plan, Request
from gradserve_core.errors import GradserveError, InvalidArgumentError
from gradserve_core.options import pack_options

COMMAND = (sys.executable, "-P", "-m", __name__)
# Steps that have more bytes than this are long. That is about a thousand steps.
LONG_BYTES = 64 * 1024
# The process takes at least this much memory, and this much more for each byte of the steps.
BASE_MEMORY, MEMORY_PER_BYTE = 64 * 2**20, 100


class Planned(NamedTuple):
    """`pattern` is a hash of the steps without their literals."""

    pattern: bytes
    literals: list[Any]
    plan: Plan


class LongSteps(NamedTuple):
    """A request's steps as they were sent. `planned` is the process's answer, once it has come."""

    data: memoryview
    is_json: bool
    planned: Planned | None = None


class NeedsProcessError(Exception):
    """Run COMMAND on `message`, and ask again with what `read` makes of its output.

    `known` has the plans that the request could use, by pattern. The process skips those.
    """

    def __init__(self, request: Request, steps: LongSteps, known: Mapping[bytes, Plan]) -> None:
        self._known = known
        self.message = pickle.dumps((request, bytes(steps.data), steps.is_json, set(known)))
        self.least_memory = BASE_MEMORY + MEMORY_PER_BYTE * len(steps.data)

    def read(self, output: bytes) -> Planned:
        if isinstance(answer := pickle.loads(output), GradserveError):
            raise answer
        pattern, literals, plan = answer
        return Planned(pattern, literals, plan or self._known[pattern])


def _answer(request: Request, data: bytes, is_json: bool, known: set[bytes]) -> object:
    try:
        steps = (msgspec.json if is_json else msgspec.msgpack).decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
        raise InvalidArgumentError(f"steps cannot be read: {str(error)[:120]}", "steps") from error
    literals = request.literals_of(steps)
    pattern = sha256(pack_options({"steps": literals.pattern})).digest()
    return pattern, literals.numbers, None if pattern in known else request.plan(steps, literals)


def _main() -> None:
    os.nice(5)
    # Nearly all that is made stays alive for a while, so frequent collections would find nothing.
    gc.set_threshold(200_000, 2, 2)
    try:
        answer = _answer(*pickle.load(sys.stdin.buffer))
    except GradserveError as error:
        answer = error
    sys.stdout.buffer.write(pickle.dumps(answer))
    sys.stdout.flush()
    # Freeing the objects one by one would take seconds.
    os._exit(0)


if __name__ == "__main__":
    _main()
