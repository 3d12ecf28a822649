"""Finds out from the stack what the user's code was doing when a stand-in was refused."""

import ast
import dis
import inspect
import linecache
import sys
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

_LIBRARIES = ("numpy", "scipy", "pandas")
# These call the user's function, which may itself be a library's.
_CALLING_USERS = ("gradserve.tracing.capture", "gradserve.transformations")
_ACTIONS = {"BINARY_SUBSCR": "read", "STORE_SUBSCR": "write", "STORE_SLICE": "write"}
_ACTIONS |= {"BINARY_OP": "operator", "COMPARE_OP": "operator"}


class Caller(NamedTuple):
    """A name that is not found is empty."""

    # The title of the call whose rule is running.
    rule: str
    # The public name of the NumPy, SciPy or pandas code that is running, and its `self`.
    library_function: str
    owner: Any
    # Whether the user called that through `gradserve.numpy` or `gradserve.scipy`.
    is_mirrored: bool
    # It is "read" or "write" for an index, and otherwise "operator" or "call".
    action: str
    # What is called, as the source spells it.
    callee: str


def find_caller() -> Caller:
    # From the outside in, these are the frames that the user's innermost one has led to.
    frames = list(takewhile(_is_callee, (frame for frame, _ in walk_stack(sys._getframe(1)))))[::-1]
    user = frames[0].f_back
    rules = (each.f_locals["title"] for each in frames if each.f_code.co_name == "_follow")
    is_mirrored = frames[0].f_globals["__name__"] == "gradserve.tracing.proxies"
    libraries = takewhile(lambda each: _package(each) in _LIBRARIES, frames[is_mirrored:])
    return Caller(
        next(rules, ""),
        next(filter(None, map(_public_name, libraries)), ""),
        frames[0].f_locals.get("self"),
        is_mirrored,
        *(_instruction(user) if user else ("call", "")),
    )


def _is_callee(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__") in _CALLING_USERS:
        return False
    return _package(frame) in ("gradserve", "gradserve_core", "functools", *_LIBRARIES)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _public_name(frame: FrameType) -> str:
    """It is empty for a function that its library does not export."""
    module, name, own = (
        frame.f_globals["__name__"],
        frame.f_code.co_name,
        frame.f_locals.get("self"),
    )
    if own is np.r_ or own is np.c_:
        return "np.r_" if own is np.r_ else "np.c_"
    if module.startswith("scipy.stats") and own is not None:
        kind = type(getattr(own, "dist", own)).__name__
        if kind.endswith(("_gen", "_frozen")):
            method = "logpdf" if name in ("__call__", "__init__", "freeze") else name
            return f"scipy.stats.{kind.rpartition('_')[0]}.{method}"
    if own is not None:
        return _exported(type(own).__module__, type(own).__name__)
    # A decorator may look at the arguments before the function that it wraps has begun.
    wrapped = [frame.f_locals.get(each) for each in frame.f_code.co_freevars]
    names = (_exported(x.__module__, x.__name__) for x in wrapped if inspect.isfunction(x))
    return _exported(module, name) or next(filter(None, names), "")


def _exported(module: str, name: str) -> str:
    path = list(takewhile(lambda part: part != "core" and part[0] != "_", module.split(".")))
    while path and path[0] in _LIBRARIES and not name.startswith("_"):
        if name in vars(sys.modules[".".join(path)]):
            return ".".join([*path, name]).replace("numpy", "np", 1)
        path.pop()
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
    end = at.end_lineno, at.end_col_offset
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end:
            return "call", ast.unparse(node.func)
    return "call", ""
