"""Finds objects by id, since a compiled program cannot hold them. It keeps none alive."""

from functools import cache
from importlib import import_module
from typing import Any, Self
from weakref import WeakValueDictionary

from gradserve_core.errors import GradserveError

IN_PROCESS = 0

_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Findable:
    """`find(id(instance))` returns an instance of this class for as long as it is alive."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # Registering here covers unpickling too, and torch.compile could not trace a later call.
        self = super().__new__(cls)
        _objects[id(self)] = self
        return self


def find(key: int) -> Any:
    if key == IN_PROCESS:
        return _in_process()
    if (found := _objects.get(key)) is None:
        raise GradserveError("the client or a handle that this program was compiled with is gone")
    return found


@cache
def _in_process() -> Any:
    # The import is late, since a client-only install cannot run the kernels.
    return import_module("gradserve_compiler.in_process").ENGINE
