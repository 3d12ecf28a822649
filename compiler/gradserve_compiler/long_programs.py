"""Plans a long program in a worker process, so that the server never decodes its steps."""

from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from gradserve_compiler.plans import Plan, Request
from gradserve_compiler.reading.literals import Literals
from gradserve_compiler.worker import NeedsProcessError
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.options import pack_options

# Steps that have more bytes than this are long. That is about a thousand steps.
LONG_BYTES = 64 * 1024
# The process takes at least this much memory, and this much more for each byte of the steps.
BASE_MEMORY, MEMORY_PER_BYTE = 64 * 2**20, 100


class Planned(NamedTuple):
    """`pattern` is a hash of the steps without their literals."""

    pattern: bytes
    literals: list[Any]
    plan: Plan


class SentSteps(NamedTuple):
    """A request's steps as they were sent. `planned` is the process's answer, once it has come."""

    data: memoryview | bytes
    is_json: bool
    planned: Planned | None = None

    @property
    def digest(self) -> bytes:
        found = sha256(bytes([self.is_json]))
        found.update(self.data)
        return found.digest()

    @property
    def least_memory(self) -> int:
        return BASE_MEMORY + MEMORY_PER_BYTE * len(self.data)

    def copied(self) -> "SentSteps":
        """A view of a request's body cannot be pickled."""
        return SentSteps(bytes(self.data), self.is_json)

    def decoded(self) -> object:
        try:
            return (msgspec.json if self.is_json else msgspec.msgpack).decode(self.data)
        except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
            detail = f"steps cannot be read: {str(error)[:120]}"
            raise InvalidArgumentError(detail, "steps") from error


def hash_of(literals: Literals) -> bytes:
    """A hash of the steps that the literals were taken out of."""
    return sha256(pack_options({"steps": literals.pattern})).digest()


def needs_planning(
    request: Request, steps: SentSteps, known: Mapping[bytes, Plan]
) -> NeedsProcessError:
    """`known` has the plans that the request could use, by pattern. The process skips those."""

    def finish(answer: tuple[bytes, list[Any], Plan | None]) -> Planned:
        pattern, literals, plan = answer
        return Planned(pattern, literals, plan or known[pattern])

    work = partial(_plan, request, steps.copied(), set(known))
    return NeedsProcessError("planning", work, steps.least_memory, finish)


def _plan(request: Request, sent: SentSteps, known: set[bytes]) -> object:
    literals = request.literals_of(steps := sent.decoded())
    pattern = hash_of(literals)
    return pattern, literals.numbers, None if pattern in known else request.plan(steps, literals)
