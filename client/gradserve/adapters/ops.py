"""Describes each single op: its forward in a framework, its gradient's kernel, and its formula."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from gradserve.adapters.calls import Call, Context, Types, batch_of, picked
from gradserve.adapters.formulas import Formula, Places
from gradserve.adapters.framework import Framework
from gradserve_core.dtypes import DType, TensorType
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.indexing import index_lists

# A packed index has four integers per entry: one of these kinds, and then a slice's bounds or an
# integer's value. `_ABSENT` stands for a bound that is None.
_NEW_AXIS, _ELLIPSIS, _INTEGER, _SLICE = range(4)
_ABSENT = -(2**62)


class Op(ABC):
    """Its inputs are floating and have at least one axis, and none of its axes is negative."""

    reads_inputs = True
    is_faster_on_gpu = False

    @abstractmethod
    def forward(self, framework: Framework, *inputs: Any) -> Sequence[Any]:
        """Returns the op's result, followed by any indices."""

    @abstractmethod
    def formula(self, inputs: Types) -> Formula:
        """It takes the inputs and then any indices, and gives the result."""

    @abstractmethod
    def gradients(self, engine: Any, inputs: Types, wanted: Places, *arrays: Any) -> Sequence[Any]:
        """Calls the op's own kernel. The arrays are what is saved, and the result's gradient."""

    @abstractmethod
    def batched(self) -> Self:
        """Returns the op for inputs that have another axis in front."""

    def output_types(self, x: TensorType, index_dtype: DType) -> Types:
        return (x,)

    def resolved(self, framework: Framework, engine: Any, inputs: Types) -> tuple[Call, Context]:
        return _call_of(self, inputs, framework.index_dtype), Context(engine)


@dataclass(frozen=True)
class Cumprod(Op):
    axis: int
    exclusive: bool
    reverse: bool
    # gradserve's scans are several times as fast as PyTorch's.
    is_faster_on_gpu = True

    def forward(self, framework: Framework, *inputs: Any) -> Sequence[Any]:
        (x,), before = inputs, (slice(None),) * self.axis
        x = framework.flip(x, [self.axis]) if self.reverse else x
        if self.exclusive:
            x = framework.assigned(x, (*before, slice(1, None)), x[(*before, slice(-1))])
            x = framework.assigned(x, (*before, slice(1)), 1)
        x = framework.cumprod(x, self.axis)
        return [framework.flip(x, [self.axis]) if self.reverse else x]

    def formula(self, inputs: Types) -> Formula:
        return _one_step("cumprod", ["x"], **vars(self))

    def gradients(self, engine: Any, inputs: Types, wanted: Places, *arrays: Any) -> Sequence[Any]:
        return [engine.cumprod_grad(*arrays, **vars(self))]

    def batched(self) -> Self:
        return replace(self, axis=self.axis + 1)


@dataclass(frozen=True)
class Reduction(Op):
    """`name` is that of the framework's function, of the step and of the kernel."""

    name: str
    axes: tuple[int, ...]
    keepdim: bool

    @property
    def options(self) -> dict[str, Any]:
        """The step and the kernel both take these."""
        return {}

    def forward(self, framework: Framework, *inputs: Any) -> Sequence[Any]:
        return [framework.reduce(self.name, inputs[0], self.axes, self.keepdim)]

    def formula(self, inputs: Types) -> Formula:
        return _one_step(self.name, ["x"], axis=self.axes, keepdim=self.keepdim, **self.options)

    def gradients(self, engine: Any, inputs: Types, wanted: Places, *arrays: Any) -> Sequence[Any]:
        options = self.options if self.reads_inputs else {"x_shape": inputs[0].shape}
        return [getattr(engine, f"{self.name}_grad")(*arrays, axis=self.axes, **options)]

    def batched(self) -> Self:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))

    def output_types(self, x: TensorType, index_dtype: DType) -> Types:
        kept = [axis for axis in range(len(x.shape)) if self.keepdim or axis not in self.axes]
        return (TensorType(tuple(1 if n in self.axes else x.shape[n] for n in kept), x.dtype),)


@dataclass(frozen=True)
class LinearReduction(Reduction):
    reads_inputs = False


@dataclass(frozen=True)
class Extreme(Reduction):
    ties: str

    @property
    def options(self) -> dict[str, Any]:
        return {"ties": self.ties}


@dataclass(frozen=True)
class Norm(Reduction):
    ties: str
    porder: float
    epsilon: float

    @property
    def options(self) -> dict[str, Any]:
        return {"ties": self.ties, "porder": self.porder, "epsilon": self.epsilon}

    def forward(self, framework: Framework, *inputs: Any) -> Sequence[Any]:
        return [framework.norm(inputs[0], self.porder, self.axes, self.keepdim)]


@dataclass(frozen=True)
class TopK(Op):
    axis: int
    k: int
    largest: bool
    reads_inputs = False

    def forward(self, framework: Framework, *inputs: Any) -> Sequence[Any]:
        return framework.topk(inputs[0], self.k, self.axis, self.largest)

    def formula(self, inputs: Types) -> Formula:
        # Which of equals are picked is the forward's business, so its indices are used.
        return _one_step("take_along_axis", ["x", "indices"], axis=self.axis)

    def gradients(self, engine: Any, inputs: Types, wanted: Places, *arrays: Any) -> Sequence[Any]:
        return [engine.topk_grad(*arrays, x_shape=inputs[0].shape, axis=self.axis)]

    def batched(self) -> Self:
        return replace(self, axis=self.axis + 1)

    def output_types(self, x: TensorType, index_dtype: DType) -> Types:
        shape = (*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :])
        return TensorType(shape, x.dtype), TensorType(shape, index_dtype)


@dataclass(frozen=True)
class SetValue(Op):
    """Its inputs are x and the value, which has the rank of `x[index]`."""

    packed_index: tuple[int, ...]
    reads_inputs = False

    @property
    def index(self) -> tuple[Any, ...]:
        entries = []
        for at in range(0, len(self.packed_index), 4):
            kind, *numbers = self.packed_index[at : at + 4]
            bounds = [None if number == _ABSENT else number for number in numbers]
            entries.append([None, ..., numbers[0], slice(*bounds)][kind])
        return tuple(entries)

    def forward(self, framework: Framework, *inputs: Any) -> Sequence[Any]:
        """PyTorch has no negative steps, so those axes are flipped first."""
        (x, value), index = inputs, self.index
        entries, flipped, axis = list(index), [], 0
        for place, entry in enumerate(index):
            if entry is ...:
                axis = x.ndim - sum(each is not None for each in index[place + 1 :])
            elif entry is not None:
                if isinstance(entry, slice) and (entry.step or 1) < 0:
                    start, stop, step = entry.indices(last := int(x.shape[axis]))
                    entries[place] = slice(last - 1 - start, last - 1 - stop, -step)
                    flipped.append(axis)
                axis += 1
        if not flipped:
            return [framework.assigned(x, index, value)]
        changed = framework.assigned(framework.flip(x, flipped), tuple(entries), value)
        return [framework.flip(changed, flipped)]

    def formula(self, inputs: Types) -> Formula:
        return _one_step("set_value", ["x", "value"], **index_lists(self.index, inputs[0].shape))

    def gradients(self, engine: Any, inputs: Types, wanted: Places, *arrays: Any) -> Sequence[Any]:
        options = {"value_shape": inputs[1].shape, "wrt": picked(("x", "value"), wanted)}
        return picked(engine.set_value_grad(*arrays, self.index, **options), wanted)

    def batched(self) -> Self:
        return replace(self, packed_index=pack_index(slice(None)) + self.packed_index)


OPS = (Cumprod, Reduction, LinearReduction, Extreme, Norm, TopK, SetValue)


class _OpCall(Call):
    is_native = True

    def __init__(self, op: Op, inputs: Types, index_dtype: DType) -> None:
        outputs = op.output_types(inputs[0], index_dtype)
        super().__init__(inputs, outputs, lambda: op.formula(inputs), is_prepared=False)
        self._op, self._index_dtype, self.is_faster_on_gpu = op, index_dtype, op.is_faster_on_gpu

    def forward(self, framework: Framework, tensors: Sequence[Any]) -> Sequence[Any]:
        return self._op.forward(framework, *tensors)

    def saved(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        return inputs if self._op.reads_inputs else outputs[1:]

    def _of_saved(self, derivative: Formula) -> Formula:
        return derivative.at_zero({} if self._op.reads_inputs else dict(enumerate(self.inputs)))

    def _vjp(self, wanted: Places, seeded: Places) -> Call:
        return _Gradients(super()._vjp(wanted, seeded), self._op, self.inputs, wanted)

    def _vmap(self, mapped: Places, size: int) -> Call:
        inputs = tuple(batch_of(each, size) for each in self.inputs)
        return _call_of(self._op.batched(), inputs, self._index_dtype)


class _Gradients(Call):
    """The op's own kernel computes these. Only further derivatives and batches need the formula."""

    def __init__(self, by_formula: Call, op: Op, op_inputs: Types, wanted: Places) -> None:
        super().__init__(by_formula.inputs, by_formula.outputs, lambda: by_formula.formula, False)
        self._op, self._given = op, (op_inputs, wanted)

    def compute(self, context: Context, arrays: Sequence[Any]) -> Sequence[Any]:
        return self._op.gradients(context.engine._kernels(self.plans), *self._given, *arrays)


_call_of = lru_cache(maxsize=1024)(_OpCall)


def _one_step(op: str, operands: list[str], **options: Any) -> Formula:
    step = {"name": "y", "op": op, **{name: name for name in operands}, **options}
    return Formula(operands, [step], ["y"])


def pack_index(index: Any) -> tuple[int, ...]:
    """Encodes an index as integers. `SetValue.index` decodes it."""
    packed: list[int] = []
    for entry in index if isinstance(index, tuple) else (index,):
        if entry is None or entry is ...:
            packed += [_NEW_AXIS if entry is None else _ELLIPSIS, 0, 0, 0]
        elif isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            packed += [_SLICE, *[_ABSENT if n is None else operator.index(n) for n in bounds]]
        elif isinstance(entry, bool | list | tuple) or _is_array_or_mask(entry):
            detail = "index may hold only integers, slices, None and ..., not arrays or masks"
            raise InvalidArgumentError(detail, "index")
        else:
            packed += [_INTEGER, operator.index(entry), 0, 0]
    return tuple(packed)


def rank_after(packed_index: Sequence[int], rank: int) -> int:
    """Returns the rank of `x[index]`."""
    return rank + sum([(kind == _NEW_AXIS) - (kind == _INTEGER) for kind in packed_index[::4]])


def _is_array_or_mask(entry: Any) -> bool:
    return hasattr(entry, "dtype") and (entry.ndim > 0 or "bool" in str(entry.dtype).lower())
