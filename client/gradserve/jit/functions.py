"""The function that `client.jit` returns."""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Protocol

import numpy as np
from cachetools import LRUCache

from gradserve.handles import Handle, with_names
from gradserve.http.calls import Call, Dialogue, unique_id
from gradserve.http.wire import MOST_REPEATED_BYTES, Body
from gradserve.jit.preparing import session_for
from gradserve.jit.programs import Program
from gradserve.jit.signatures import Arguments, take_apart
from gradserve.lost_handles import with_argument_named
from gradserve.tracing import trees
from gradserve.tracing.trace import Trace
from gradserve_core.dtypes import MASK
from gradserve_core.errors import InvalidArgumentError, quote

# A function keeps this many programs, each with the arrays that it closes over.
MOST_SIGNATURES = 128


class Caller(Protocol):
    """This is what a jit function needs of its client."""

    _session: str

    def _perform(self, call: Call) -> Any: ...
    def _converse(self, dialogue: Dialogue) -> Any: ...


class Jitted:
    """Threads may share one. With an `AsyncClient`, await its calls and `explain`."""

    def __init__(
        self,
        client: Caller,
        function: Callable[..., Any],
        static_argnums: int | Sequence[int],
        keep: Any,
        donate_argnums: int | Sequence[int],
    ) -> None:
        if not callable(function):
            raise InvalidArgumentError(f"jit takes a function, not {quote(function)}", "function")
        update_wrapper(self, function, updated=())
        self._options = client, function, static_argnums, keep, donate_argnums
        self._client, self._function, self._keep = client, function, keep
        self._static = _named("static_argnums", static_argnums, function)
        self._donated = _named("donate_argnums", donate_argnums, function)
        if self._static & self._donated:
            detail = "an argument cannot be in both static_argnums and donate_argnums"
            raise InvalidArgumentError(detail, "donate_argnums")
        # A signature leads to its program, or to the places of the masks that must be constants.
        self._programs = LRUCache[Hashable, Program | list[int]](MOST_SIGNATURES)
        self._last: tuple[object, Any] = None, None
        # There are two locks, so that a long trace does not hold up the calls that need none.
        self._finding, self._tracing = threading.Lock(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, self._options

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        if Trace.active():
            return self._function(*positional, **keywords)
        program, inputs = self._program_for(positional, keywords)
        donated = _handles_in(self._donated, positional, keywords) if self._donated else []
        tensors = [*inputs.values(), *donated]
        session = session_for(tensors, bool(program.kept), self._client._session)
        request: dict[str, Any] = {"inputs": inputs}
        if program.kept:
            request["keep"] = program.kept
        # The server keeps only a small reply for a retry, so after a large one the client frees.
        is_freed_by_call = donated and program.reply_bytes <= MOST_REPEATED_BYTES
        if is_freed_by_call:
            request["donate"] = [each.ref for each in donated]

        def pick(reply: Any) -> Any:
            outputs = reply["outputs"]
            for key in program.kept:
                outputs[key] = Handle(self._client._perform, session, outputs[key])
            return program.result(outputs)

        once = unique_id() if len(request) > 1 else ""
        explain = partial(with_names, tensors, partial(with_argument_named, positional, keywords))
        call = Call("POST", program.path, Body(request), {}, pick, session, once, explain)
        return self._client._converse(program.calling(call, () if is_freed_by_call else donated))

    def explain(self, /, *positional: Any, **keywords: Any) -> Any:
        """Says which kernels a call with these arguments becomes, and why there are not fewer."""
        program, inputs = self._program_for(positional, keywords)
        session = session_for([*inputs.values()], bool(program.kept), self._client._session)
        return self._client._converse(_explaining(program, session))

    def _program_for(
        self, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Program, dict[str, Any]]:
        static = self._static and _from_front(self._static, len(positional))
        arguments = take_apart(positional, keywords, static)
        found = self._cached(arguments.signature, self._trace, arguments)
        if isinstance(found, list):
            elements = [arguments.leaves[place].tobytes() for place in found]
            signature = (arguments.signature, *elements)
            found = self._cached(signature, Program, self._function, arguments, self._keep, found)
        return found, found.inputs(arguments.leaves)

    def _cached(self, signature: Hashable, make: Callable[..., Any], *given: Any) -> Any:
        # The cache would hash the signature four times, and a loop repeats its last one.
        key, (last_key, found) = (hash(signature), signature), self._last
        if key != last_key:
            found = self._found_or_made(signature, make, *given)
            self._last = key, found
        return found

    def _found_or_made(self, signature: Hashable, make: Callable[..., Any], *given: Any) -> Any:
        with self._finding:
            if found := self._programs.get(signature):
                return found
        with self._tracing:
            with self._finding:
                found = self._programs.get(signature)
            found = found or make(*given)
            with self._finding:
                self._programs[signature] = found
        return found

    def _trace(self, arguments: Arguments) -> Program | list[int]:
        """Masks get stand-ins if the function allows it, so that a new one needs no new program."""
        try:
            return Program(self._function, arguments, self._keep)
        except Exception:
            leaves = {place: arguments.leaves[place] for place in arguments.varying}
            masks = [n for n, x in leaves.items() if isinstance(x, np.ndarray) and x.dtype == MASK]
            if not masks:
                raise
            return masks


def _explaining(program: Program, session: str) -> Dialogue:
    kernels, cuts = yield program.preparation(session)
    lines = [f"{len(kernels)} kernel{'s' * (len(kernels) != 1)}{':' * bool(kernels)}"]
    lines += [f"  {number}. {kernel}" for number, kernel in enumerate(kernels, 1)]
    lines += ["Why there are not fewer:"] * bool(cuts) + [f"  - {cut}" for cut in cuts]
    return "\n".join(lines)


def _named(
    field: str, argnums: int | Sequence[int], function: Callable[..., Any]
) -> frozenset[int | str]:
    """The positions, and the names by which those arguments may be given too."""
    numbers = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    if any(type(number) is not int for number in numbers):
        detail = f"{field} must be an integer or a sequence of them, not {quote(argnums)}"
        raise InvalidArgumentError(detail, field)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return frozenset(numbers)
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return frozenset([*numbers, *(names[n] for n in numbers if 0 <= n < len(names))])
    if any(not -len(names) <= number < len(names) for number in numbers):
        detail = f"{field} is {quote(argnums)}, but the function has {len(names)} positional"
        raise InvalidArgumentError(f"{detail} arguments", field)
    return frozenset([*(n % len(names) for n in numbers), *(names[n] for n in numbers)])


def _from_front(chosen: frozenset[int | str], count: int) -> set[int | str]:
    return {each + count if isinstance(each, int) and each < 0 else each for each in chosen}


def _handles_in(
    chosen: frozenset[int | str], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Handle]:
    wanted = _from_front(chosen, len(positional))
    given = [tree for at, tree in (*enumerate(positional), *keywords.items()) if at in wanted]
    return [leaf for leaf in trees.flatten(given)[0] if type(leaf) is Handle and not leaf.name]
