"""A formula is a function in the form of steps. Its derivatives and batches are formulas too."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradserve_core.dtypes import NAMES, DType, TensorType

Step: TypeAlias = dict[str, Any]
# These are positions among a function's inputs or outputs.
Places: TypeAlias = tuple[int, ...]


class Formula(NamedTuple):
    """Its steps may also read a call's constants. `depth` keeps each new layer's names apart."""

    inputs: Sequence[str]
    steps: Sequence[Step]
    outputs: Sequence[str]
    depth: int = 0

    def vjp(self, wanted: Places, seeded: Places) -> "Formula":
        """It takes the inputs and the `seeded` outputs' gradients, and gives the `wanted` ones'."""
        return self._inside("vjp", wanted, seeded, len(wanted), out_grads=len(seeded))

    def jvp(self, moving: Places, pushed: Places) -> "Formula":
        """It takes the inputs and the `moving` ones' tangents, and gives the `pushed` outputs'."""
        return self._inside("jvp", moving, pushed, len(pushed), tangents=len(moving))

    def vmap(self, mapped: Places) -> "Formula":
        return self._inside("vmap", mapped, self._all_outputs, len(self.outputs))

    def with_slopes(self, dtypes: Mapping[int, tuple[DType, DType]]) -> "Formula":
        """Adds the first output's gradients. `dtypes` has those inputs' dtypes and the slopes'."""
        own, wide = ({place: pair[side] for place, pair in dtypes.items()} for side in (0, 1))
        count = len(dtypes) + len(self.outputs)
        whole = self._casting(own)._inside("grad", tuple(dtypes), self._all_outputs, count)
        outputs = [*whole.outputs[len(dtypes) :], *whole.outputs[: len(dtypes)]]
        return whole._casting(wide)._replace(outputs=outputs)

    def at_zero(self, types: Mapping[int, TensorType]) -> "Formula":
        """Fixes the inputs at those places to zeros, so that they need not be sent."""
        steps: list[Step] = []
        for place, (shape, dtype) in types.items():
            name, zero = self.inputs[place], f"zero {self.depth} {place}"
            steps.append(cast(zero, 0, dtype))
            steps.append({"name": name, "op": "broadcast_to", "x": zero, "shape": shape})
        inputs = [name for place, name in enumerate(self.inputs) if place not in types]
        return Formula(inputs, [*steps, *self.steps], self.outputs, self.depth + 1)

    @property
    def _all_outputs(self) -> Places:
        return tuple(range(len(self.outputs)))

    def _casting(self, dtypes: Mapping[int, DType]) -> "Formula":
        """Returns a formula that first casts the inputs at those places to these dtypes."""
        inputs = self._renamed("cast", tuple(dtypes))
        casts = [cast(self.inputs[place], inputs[place], dtypes[place]) for place in dtypes]
        return Formula(inputs, [*casts, *self.steps], self.outputs, self.depth + 1)

    def _inside(self, op: str, x: Places, outputs: Places, count: int, **more: int) -> "Formula":
        """Makes this the function of one step. `more` counts that step's further operands."""
        name, inputs = f"{op} {self.depth}", self._renamed(op, x)
        function = {
            "inputs": [self.inputs[place] for place in x],
            "steps": self.steps,
            "outputs": [self.outputs[place] for place in outputs],
        }
        step = {"name": name, "op": op, "function": function, "x": [inputs[place] for place in x]}
        for key, number in more.items():
            step[key] = names = [f"{name} {key} {n}" for n in range(number)]
            inputs += names
        return Formula(inputs, [step], [f"{name}.{n}" for n in range(count)], self.depth + 1)

    def _renamed(self, op: str, places: Places) -> list[str]:
        names = enumerate(self.inputs)
        return [f"{op} {self.depth} x {n}" if n in places else name for n, name in names]


def cast(name: str, x: str | int, dtype: DType) -> Step:
    return {"name": name, "op": "astype", "x": x, "dtype": NAMES[dtype]}
