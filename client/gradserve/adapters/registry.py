"""Finds objects by id, since a compiled program cannot hold them. It keeps none alive."""

from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

from gradserve_core.errors import GradserveError

IN_PROCESS = 0

_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()


def register(value: object) -> None:
    _objects[id(value)] = value


def find(key: int) -> Any:
    if key == IN_PROCESS:
        # Late, since a thin install cannot run the kernels.
        return import_module("gradserve_kernels.in_process").ENGINE
    if (found := _objects.get(key)) is None:
        raise GradserveError("this program's Offload is gone; keep it, and compile anew elsewhere")
    return found
