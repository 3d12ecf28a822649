"""What stands in for an array while a function is traced."""

import math
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gradserve.tracing.labels import Labelled, labels_after, method_options
from gradserve.tracing.trace import Trace
from gradserve_core.dtypes import MASK, DType, Shape
from gradserve_core.errors import TraceError

# By NumPy's function or ufunc, by (ufunc, method), by a full name in SciPy, or by an operator's
# name. The rules' modules fill it.
RULES: dict[object, Callable[..., Any]] = {}
_ARRAY_ATTRIBUTES = frozenset(dir(np.ndarray))


class Symbolic(NDArrayOperatorsMixin, Labelled):
    """A tensor whose elements are not here. In a trace, what is done to it is recorded."""

    shape: Shape
    dtype: DType
    # With no axes, NumPy has both scalars and arrays, and only an array can change in place.
    is_array = True
    # So that `series * x` comes here, and pandas does not ask for x's elements.
    __pandas_priority__ = 5000

    def __init__(self, shape: Shape, dtype: DType) -> None:
        vars(self).update(shape=shape, dtype=dtype)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _ARRAY_ATTRIBUTES:
            raise TraceError(f"setting .{name} cannot be traced; make a new array, as reshape does")
        super().__setattr__(name, value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, is_call = ufunc.__name__, method == "__call__"
        # The client does not import SciPy, so the rules know its ufuncs by name.
        key = ufunc if getattr(np, name, None) is ufunc else f"scipy.special.{name}"
        title = (f"np.{name}" if key is ufunc else str(key)) + f".{method}" * (not is_call)
        (out,) = options.pop("out", [None])[:1]
        result = apply(key if is_call else (key, method), title, inputs, options)
        # `total += ...` makes a new scalar, which others who hold the old one never see.
        if out is None or (out is inputs[0] and is_scalar(out)):
            return result
        return RULES["overwrite"](out, result, title, broadcasts=True)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        title = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
        others = {name: value for name, value in options.items() if name != "out"}
        result = apply(function, title, arguments, others)
        if (out := options.get("out")) is None:
            return result
        return RULES["overwrite"](out, result, title, broadcasts=function is np.clip)

    def __getitem__(self, index: object) -> Any:
        return apply("getitem", "indexing", (self, index), {})

    def __setitem__(self, index: object, value: object) -> None:
        result = apply("setitem", "assignment", (self, index, value), {})
        RULES["overwrite"](self, result, "assignment")

    def __eq__(self, other: object) -> Any:
        # So that a handle can be in a list or a set.
        return np.equal(self, other) if Trace.active() else self is other  # type: ignore[call-overload]

    def __ne__(self, other: object) -> Any:
        return np.not_equal(self, other) if Trace.active() else self is not other  # type: ignore[call-overload]

    __hash__ = object.__hash__

    def __pow__(self, other: Any) -> Any:
        # An array's operator squares a mask to int8, though np.power gives int64.
        is_square = self.dtype == MASK and type(other) is int and other == 2 and not is_scalar(self)
        return np.square(self) if is_square else super().__pow__(other)

    def _method(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self.labels:
            options = method_options(function.__name__, self.labels, arguments, options)
        return function(self, *arguments, **options)

    sum = partialmethod(_method, np.sum)
    mean = partialmethod(_method, np.mean)
    prod = partialmethod(_method, np.prod)
    max = partialmethod(_method, np.max)
    min = partialmethod(_method, np.min)
    var = partialmethod(_method, np.var)
    std = partialmethod(_method, np.std)
    cumsum = partialmethod(_method, np.cumsum)
    cumprod = partialmethod(_method, np.cumprod)
    clip = partialmethod(_method, np.clip)
    dot = partialmethod(_method, np.dot)
    astype = partialmethod(_method, np.astype)
    ravel = partialmethod(_method, np.ravel)
    squeeze = partialmethod(_method, np.squeeze)
    swapaxes = partialmethod(_method, np.swapaxes)

    def copy(self, *arguments: Any, **options: Any) -> Any:
        return apply("copy", ".copy", (self, *arguments), options)

    def flatten(self) -> Any:
        return self.ravel().copy()

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self._method(np.reshape, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return self._method(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Any:  # noqa: N802
        return self.transpose()

    def _refuse(self, what: str, *arguments: object, **options: object) -> NoReturn:
        if Trace.active() is None and not isinstance(self, Traced):
            raise TraceError(f"{what} needs a resident tensor's elements; .numpy() fetches them")
        detail = f"{what} needs the elements of {self!r}, which a trace does not have"
        if getattr(self, "is_weak", False):
            detail += ". It stems from a float argument; close over that float to keep it constant"
        raise TraceError(detail)

    def __bool__(self) -> bool:
        self._refuse("a branch (if, while, and, or, max, min; use np.where instead)")

    __array__ = partialmethod(
        _refuse,
        "np.array, np.asarray, or a method of an array or a DataFrame "
        "(use np.stack, or @ for X.dot, or frame.to_numpy() @ w)",
    )
    __float__ = partialmethod(_refuse, "float() or the math module")
    __complex__ = partialmethod(_refuse, "complex()")
    __index__ = partialmethod(_refuse, "int() or an index")
    __round__ = partialmethod(_refuse, "round()")
    item = partialmethod(_refuse, ".item()")
    tolist = partialmethod(_refuse, ".tolist()")


class View(NamedTuple):
    """How a value would share its parent's memory in NumPy.

    `read` makes it from the parent. `write` gives the parent with a new value in its place.
    """

    parent: "Traced"
    read: Callable[["Traced"], "Traced"]
    write: Callable[["Traced", "Traced"], "Traced"]


class Traced(Symbolic):
    """A weak one stands for a Python float, and adopts its partner's dtype as that would."""

    trace: Trace
    _name: str
    _parent_name: str
    origin: View | None = None
    is_constant = is_array = is_weak = False

    def __init__(self, trace: Trace, name: str, shape: Shape, dtype: DType) -> None:
        vars(self).update(trace=trace, _name=name, shape=shape, dtype=dtype)

    @property
    def name(self) -> str:
        """The step that has its elements now. A view is read anew after a write to its parent."""
        if (view := self.origin) and (parent := view.parent.name) != self._parent_name:
            self._name, self._parent_name = view.read(view.parent).name, parent
        return self._name

    def overwrite(self, new: "Traced") -> None:
        """For a value that is no view."""
        self._name = new.name

    def as_array(self, is_array: bool = True) -> "Traced":
        self.is_array = is_array
        return self

    def viewing(self, view: View) -> "Traced":
        if not (is_scalar(self) or is_scalar(parent := view.parent)):
            self.origin = view
            self._parent_name = parent.name
        return self

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __format__(self, form: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"a traced {self.dtype}{list(self.shape)}"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise _NoAttributeError(f".{name} cannot be traced")


class _NoAttributeError(TraceError, AttributeError):
    pass


def is_scalar(value: object) -> bool:
    return isinstance(value, Traced) and not (value.shape or value.is_array)


def starts_as_array(value: object) -> bool:
    """Whether an argument or a constant is traced as an array, even if it has no axes."""
    return value.is_array if isinstance(value, Symbolic) else not np.isscalar(value)


def apply(key: object, title: str, arguments: Any, options: dict[str, Any]) -> Any:
    if (trace := Trace.active()) is None and key not in (np.shape, np.ndim, np.size):
        raise TraceError(
            f"{title} works on a resident or traced tensor only inside a function that "
            "a client's run, grad or vjp is tracing; a handle's .numpy() fetches its elements"
        )
    if key not in RULES:
        raise TraceError(f"{title} cannot be traced; docs/graphs.md lists what can")
    if trace is None or trace.is_in_call:
        return _follow(key, title, arguments, options)
    trace.is_in_call = True
    try:
        labels = labels_after(key, title, arguments, options)
        result = _follow(key, title, arguments, options)
        if labels:
            # A matrix times a vector is a matrix of one row.
            result = result[None] if labels.axes is None and result.ndim == 1 else result
            result.labels = labels
        return result
    finally:
        trace.is_in_call = False


def _follow(key: object, title: str, arguments: Any, options: dict[str, Any]) -> Any:
    try:
        return RULES[key](*arguments, **options)
    except TypeError as error:
        # With no frame below this one, it is the rule's own signature that did not fit.
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        fault = str(error).partition("() ")[2]
        raise TraceError(f"{title} cannot be traced with these arguments: it {fault}") from None
