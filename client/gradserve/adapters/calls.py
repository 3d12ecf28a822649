"""The one description of a call that all adapters use. Each of its derivatives is a call too.

So an adapter needs only one rule for each of its framework's transformations, to any order.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol

from gradserve.adapters.formulas import Formula, Places
from gradserve.adapters.framework import Framework
from gradserve.registry import Findable
from gradserve_core.dtypes import TensorType, has_gradient

# A call holds its compiled program, so this many derivatives and batches of calls are kept.
MOST_DERIVED = 1024
Types = tuple[TensorType, ...]


class Context:
    """Says where a call runs, and has the arrays and handles that its function closes over."""

    def __init__(self, engine: Any, constants: Mapping[str, Any] = {}) -> None:
        self.engine, self.constants = engine, constants
        # Only clients are `Findable`, and `isinstance` is slower for the abstract class `Client`.
        self.is_in_process = not isinstance(engine, Findable)


class Call:
    """A function from tensors to tensors, whose types are known. Equal calls are one object."""

    # If this is set, the framework computes the outputs itself, through `forward`.
    is_native = False
    # If this is set, `compute` is faster than `forward` for tensors on this process's GPU.
    is_faster_on_gpu = False

    def __init__(
        self, inputs: Types, outputs: Types, formula: Callable[[], Formula], is_prepared: bool
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._make_formula, self._is_prepared = formula, is_prepared
        # These outputs have derivatives.
        self.varying = tuple(n for n, each in enumerate(outputs) if has_gradient(each.dtype))
        # An engine keeps its plans of this call here.
        self.plans: dict[object, Any] = {}

    @cached_property
    def formula(self) -> Formula:
        return self._make_formula()

    def forward(self, framework: Framework, tensors: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def compute(self, context: Context, arrays: Sequence[Any]) -> Sequence[Any]:
        """Computes the outputs by the context's engine, in one request."""
        names, steps, outputs, _ = self.formula
        inputs = dict(zip(names, arrays, strict=True))
        found: Sequence[Any] = context.engine._evaluate(
            inputs, context.constants, steps, outputs, self._is_prepared, self.plans
        )
        return found

    def saved(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """Picks the tensors, or the types, that the derivatives take before their own."""
        return inputs

    def vjp(self, wanted: Places, seeded: Places) -> "Call":
        """It takes what is saved and the `seeded` outputs' gradients, and gives the inputs'."""
        return derived(self._vjp, wanted, seeded)

    def jvp(self, moving: Places, pushed: Places) -> "Call":
        """It takes what is saved and the `moving` inputs' tangents, and gives the outputs'."""
        return derived(_Tangents, self, moving, pushed)

    def transposed(self, linear: Places, seeded: Places) -> "Call":
        """This is `vjp` for inputs in which the call is linear. It takes only the other inputs."""
        return derived(self._transposed, linear, seeded)

    def before_backward(self, wanted: Places, context: Context) -> "Call":
        """Returns the call to make if those gradients will be wanted. It may have more outputs."""
        return self

    def vmap(self, mapped: Places, size: int) -> "Call":
        """The `mapped` inputs and all outputs get a first axis of that size.

        Other inputs are sent once. Only a native call needs the axis on those too.
        """
        return derived(self._vmap, mapped, size)

    def _of_saved(self, derivative: Formula) -> Formula:
        """Makes a derivative's formula take what is saved, in place of the inputs."""
        return derivative

    def _vjp(self, wanted: Places, seeded: Places) -> "Call":
        inputs = *self.saved(self.inputs, self.outputs), *picked(self.outputs, seeded)
        return self._like(
            inputs,
            picked(self.inputs, wanted),
            lambda: self._of_saved(self.formula.vjp(wanted, seeded)),
        )

    def _transposed(self, linear: Places, seeded: Places) -> "Call":
        others = [each for place, each in enumerate(self.inputs) if place not in linear]
        zeros = {place: self.inputs[place] for place in linear}
        return self._like(
            (*others, *picked(self.outputs, seeded)),
            picked(self.inputs, linear),
            lambda: self.formula.vjp(linear, seeded).at_zero(zeros),
        )

    def _vmap(self, mapped: Places, size: int) -> "Call":
        inputs = tuple(batch_of(x, size) if n in mapped else x for n, x in enumerate(self.inputs))
        outputs = tuple(batch_of(each, size) for each in self.outputs)
        return self._like(inputs, outputs, lambda: self.formula.vmap(mapped))

    def _like(self, inputs: Types, outputs: Types, formula: Callable[[], Formula]) -> "Call":
        return Call(inputs, outputs, formula, self._is_prepared)


class _Tangents(Call):
    """JAX gets a gradient by transposing this. That gives the original call's own `vjp`."""

    def __init__(self, call: Call, moving: Places, pushed: Places) -> None:
        super().__init__(
            (*call.saved(call.inputs, call.outputs), *picked(call.inputs, moving)),
            picked(call.outputs, pushed),
            lambda: call._of_saved(call.formula.jvp(moving, pushed)),
            call._is_prepared,
        )
        self._original = call, moving, pushed

    def _transposed(self, linear: Places, seeded: Places) -> Call:
        call, moving, pushed = self._original
        if linear == tuple(range(len(self.inputs)))[-len(moving) :]:
            return call.vjp(moving, picked(pushed, seeded))
        return super()._transposed(linear, seeded)


class Description(Protocol):
    """An op or a traced function, in plain values, which are all that a compiled program holds."""

    @property
    def reads_inputs(self) -> bool:
        """This is true if the derivatives need the inputs' values, and not only their types."""

    def resolved(
        self, framework: Framework, engine: Any, inputs: Types
    ) -> tuple[Call, Context]: ...


@lru_cache(maxsize=MOST_DERIVED)
def derived(make: Callable[..., Call], *arguments: Any) -> Call:
    return make(*arguments)


def picked(items: Sequence[Any], places: Places) -> tuple[Any, ...]:
    return tuple([items[place] for place in places])


def spread(items: Sequence[Any], places: Places, count: int) -> list[Any]:
    """Puts the items at their places in a list that is otherwise None."""
    if len(places) == count:
        return list(items)
    return list(map(dict(zip(places, items, strict=True)).get, range(count)))


def places_of(flags: Sequence[object]) -> Places:
    """Returns the places of what is neither None nor False."""
    return tuple([n for n, each in enumerate(flags) if each is not None and each is not False])


def batch_of(each: TensorType, size: int) -> TensorType:
    return TensorType((size, *each.shape), each.dtype)
