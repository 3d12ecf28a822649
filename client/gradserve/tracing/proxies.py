"""What `gradserve.numpy` and `gradserve.scipy` have in place of the originals' functions.

Each calls its rule if an argument holds a stand-in, and otherwise the original. During a trace, the
original's arrays come back as buffers.
"""

import sys
from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from operator import attrgetter
from traceback import walk_stack
from typing import Any, NamedTuple

import numpy as np

from gradserve.tracing import refusals
from gradserve.tracing.buffers import buffered
from gradserve.tracing.rules.creation import assembled
from gradserve.tracing.trace import Trace
from gradserve.tracing.values import apply, apply_function, holds_symbolic
from gradserve_core.errors import TraceError

# These trace a function once, and stand for a loop that would call it many times.
_LOOPS = {
    ("gradserve.functions.loops", "scan"): "scan",
    ("gradserve.tracing.rules.mapping", "_apply_along_axis"): "np.apply_along_axis",
}
_NOT_DRAWS = ("default_rng", "seed", "get_state", "set_state", "get_bit_generator")


class Place(NamedTuple):
    """Where an original is found. A method's name has a dot in it."""

    module: str
    name: str

    @property
    def title(self) -> str:
        return f"{self.module}.{self.name}".replace("numpy", "np", 1)

    def within(self, name: str) -> "Place":
        return Place(self.module, f"{self.name}.{name}")

    def mirrored(self) -> Any:
        return attrgetter(self.name)(import_module(f"gradserve.{self.module}"))


def _named(wrapper: Any, place: Place, original: Any) -> Any:
    """It takes the original's documentation, and a name by which pickle finds it again."""
    update_wrapper(wrapper, original)
    wrapper.__module__, wrapper.__qualname__ = f"gradserve.{place.module}", place.name
    return wrapper


def function(place: Place, original: Callable[..., Any]) -> Any:
    title = place.title
    key = original if place.module.startswith("numpy") and "." not in place.name else title
    is_draw = place.module == "numpy.random" and not place.name.startswith(("Gen", *_NOT_DRAWS))

    def call(*arguments: Any, **options: Any) -> Any:
        if Trace.active() is None:
            return original(*arguments, **options)
        if is_draw:
            _check_draw(title, 0)
        if holds_symbolic((*arguments, *options.values())):
            return apply_function(key, title, arguments, options)
        try:
            result = original(*arguments, **options)
        except TraceError:
            if original is not np.piecewise:
                raise
            # Its arguments are plain, but one of its functions closes over a traced value.
            return apply_function(key, title, arguments, options)
        if original in (np.empty, np.empty_like) and result.dtype.kind in "biufc":
            # Whatever was in that memory would be sent, and would differ from call to call.
            result.fill(0)
        if type(result) is np.random.Generator:
            return Generator(result.bit_generator)
        return result if result is options.get("out") else buffered(result)

    return _named(call, place, original)


def _loops() -> list[str]:
    """The names of those that are being traced, from the inside out."""
    if not ((trace := Trace.active()) and trace.depth):
        return []
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    places = ((each.f_globals.get("__name__", ""), each.f_code.co_name) for each in frames)
    return [_LOOPS[each] for each in places if each in _LOOPS]


def _check_draw(title: str, loops_at_start: int) -> None:
    """A stream that began outside a loop would give each of its turns new numbers."""
    if len(loops := _loops()) > loops_at_start:
        raise TraceError(refusals.repeated_draw(title, loops[0]))


class Generator(np.random.Generator):
    """What default_rng gives during a trace. Its methods are wrapped as functions are."""

    def __init__(self, bit_generator: Any) -> None:
        super().__init__(bit_generator)
        self._loops_at_start = len(_loops())


def _drawing(name: str) -> Any:
    draw = function(Place("numpy.random", f"Generator.{name}"), getattr(np.random.Generator, name))

    def method(self: Generator, *arguments: Any, **options: Any) -> Any:
        _check_draw(f"np.random.Generator.{name}", self._loops_at_start)
        # NumPy's methods call each other, so they get a plain generator on the same stream.
        return draw(np.random.Generator(self.bit_generator), *arguments, **options)

    return method


for _name in dir(np.random.Generator):
    if _name[0] != "_" and _name != "bit_generator":
        setattr(Generator, _name, _drawing(_name))


class Proxy:
    """It passes for the original, in `isinstance` too, and has all of its attributes."""

    _place: Place
    _original: Any

    def __init__(self, place: Place, original: Any) -> None:
        vars(self).update(_place=place, _original=original, __doc__=original.__doc__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._original, name)
        if callable(found) and not name.startswith("_"):
            found = vars(self)[name] = self._method(name, found)
        return found

    def _method(self, name: str, found: Any) -> Any:
        return found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __dir__(self) -> list[str]:
        return dir(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce_ex__(self, protocol: object) -> Any:
        return Place.mirrored, (self._place,)


def _call_ufunc(original: Any, arguments: Any, options: dict[str, Any], index: int = -1) -> Any:
    """NumPy finds the rule itself, once the lists are arrays. A tuple at `index` is an index."""
    if Trace.active() is None:
        return original(*arguments, **options)
    given = list(arguments)
    for place, each in enumerate(arguments):
        is_array = isinstance(each, list) or (isinstance(each, tuple) and place != index)
        if is_array and holds_symbolic(each):
            given[place] = assembled(each)
    result = original(*given, **options)
    return result if "out" in options else buffered(result)


class Ufunc(Proxy):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return _call_ufunc(self._original, arguments, options)

    def _method(self, name: str, found: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            return _call_ufunc(found, arguments, options, 1 if name == "at" else -1)

        return _named(call, self._place.within(name), found)


class Indexed(Proxy):
    """For np.r_ and the like, which are indexed in place of a call."""

    def __getitem__(self, index: Any) -> Any:
        if Trace.active() and holds_symbolic(index):
            title = self._place.title
            return apply(title, title, index if isinstance(index, tuple) else (index,), {})
        return buffered(self._original[index])


class Distribution(Proxy):
    def __call__(self, *arguments: Any, **options: Any) -> "Frozen":
        is_traced = holds_symbolic((*arguments, *options.values()))
        frozen = None if is_traced else self._original(*arguments, **options)
        return Frozen(self._place, frozen, arguments, options)

    freeze = __call__

    def _method(self, name: str, found: Any) -> Any:
        return function(self._place.within(name), found)


class Frozen(Proxy):
    """A distribution with its parameters. It has no original if those are traced."""

    _arguments: tuple[Any, ...]
    _options: dict[str, Any]

    def __init__(self, place: Place, original: Any, arguments: Any, options: Any) -> None:
        super().__init__(place, original)
        vars(self).update(_arguments=arguments, _options=options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Frozen if self._original is None else type(self._original)

    def __getattr__(self, name: str) -> Any:
        if self._original is not None or name.startswith("_"):
            return super().__getattr__(name)
        if not callable(getattr(self._place.mirrored(), name, None)):
            raise TraceError(refusals.no_rule(self._place.within(name).title))
        return self._method(name, None)

    def _method(self, name: str, found: Any) -> Any:
        if isinstance(found, type) or (found and not hasattr(found, "__self__")):
            return found
        title = self._place.within(name).title

        def call(*arguments: Any, **options: Any) -> Any:
            given = (*arguments, *self._arguments)
            # A seed only matters to draws.
            named = {key: x for key, x in self._options.items() if key != "seed"} | options
            if found is None or (Trace.active() and holds_symbolic((*given, *named.values()))):
                return apply(title, title, given, named)
            return buffered(found(*arguments, **options))

        return update_wrapper(call, found) if found else call

    def __repr__(self) -> str:
        if self._original is None:
            return f"{self._place.title} with traced parameters"
        return repr(self._original)

    def __reduce_ex__(self, protocol: object) -> Any:
        return Frozen, (self._place, self._original, self._arguments, self._options)
