"""Finds out from the stack what the user's code was doing when a stand-in was refused."""

import ast
import dis
import inspect
import linecache
import sys
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

_LIBRARIES = ("numpy", "scipy", "pandas")
_ACTIONS = {"BINARY_SUBSCR": "read", "STORE_SUBSCR": "write", "STORE_SLICE": "write"}


class Caller(NamedTuple):
    """`library_function` is the public name of the NumPy, SciPy or pandas code that is running.

    It `is_mirrored` if the user called it through `gradserve.numpy` or `gradserve.scipy`.
    `action` is "read" or "write" for an index, and otherwise "call". `callee` is what is called, as
    the source spells it. A name that cannot be found is empty.
    """

    library_function: str
    is_mirrored: bool
    action: str
    callee: str


def find_caller() -> Caller:
    frame, passed = inspect.currentframe(), []
    while frame and _package(frame) in ("gradserve", "gradserve_core", "functools", *_LIBRARIES):
        passed.append(frame)
        frame = frame.f_back
    if is_mirrored := passed[-1].f_globals["__name__"] == "gradserve.tracing.proxies":
        passed.pop()
    # What the user called is the outermost of the libraries' frames.
    outermost = takewhile(lambda each: _package(each) in _LIBRARIES, reversed(passed))
    name = next(filter(None, map(_public_name, outermost)), "")
    return Caller(name, is_mirrored, *(_instruction(frame) if frame else ("call", "")))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _public_name(frame: FrameType) -> str:
    path = frame.f_globals["__name__"].split(".")
    name, own = frame.f_code.co_name, frame.f_locals.get("self")
    if path[:2] == ["scipy", "stats"] and own is not None:
        kind = type(getattr(own, "dist", own)).__name__
        if kind.endswith(("_gen", "_frozen")):
            method = "logpdf" if name in ("__call__", "__init__", "freeze") else name
            return f"scipy.stats.{kind.rpartition('_')[0]}.{method}"
    if own is not None:
        name = type(own).__name__
    elif wrapped := frame.f_locals.get("f") if name == "wrapper" else None:
        # SciPy's decorators look at the arguments before the function that they wrap has begun.
        path, name = wrapped.__module__.split("."), wrapped.__name__
    public = list(takewhile(lambda part: not part.startswith("_"), path))
    for length in range(1, len(public) + 1):
        module = ".".join(public[:length])
        if not name.startswith("_") and name in vars(sys.modules[module]):
            return f"{module}.{name}".replace("numpy", "np", 1)
    return ""


def _instruction(frame: FrameType) -> tuple[str, str]:
    listed = dis.get_instructions(frame.f_code)
    running = [each for each in listed if each.offset <= frame.f_lasti][-1]
    # From Python 3.14 on, indexing is one of the binary operators.
    if action := _ACTIONS.get("BINARY_SUBSCR" if running.argrepr == "[]" else running.opname):
        return action, ""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return "call", ""
    at = running.positions or dis.Positions()
    for node in ast.walk(tree):
        is_call = isinstance(node, ast.Call) and node.end_lineno == at.end_lineno
        if is_call and isinstance(node, ast.Call) and node.end_col_offset == at.end_col_offset:
            return "call", ast.unparse(node.func)
    return "call", ""
