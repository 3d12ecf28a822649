"""Takes the numbers out of a request's steps, so that a new number needs no new plan."""

from typing import Any

from gradserve_compiler.reading.signatures import KINDS
from gradserve_core.errors import TooLargeError
from gradserve_core.steps.operands import literal_class

# How deeply functions may lie inside one another.
MOST_NESTED = 16
OPERANDS_PER_STEP = 8
_OPERANDS = {
    op: [name for name, kind in kinds.items() if kind == "operand"] for op, kinds in KINDS.items()
}


class Literals:
    """`pattern` is all that a plan may depend on. A malformed step is left to the reader."""

    def __init__(self, steps: object) -> None:
        self.numbers: list[Any] = []
        self.step_count = 0
        # Equal numbers share a slot, so that equal steps can still be merged.
        self._slots: dict[str, int] = {}
        self._uses: list[object] = []
        self.pattern = [self._without_numbers(steps, 0), self._uses]

    def slot_of(self, op: str, number: object) -> int | None:
        return None if literal_class(op, number) is None else self._slots[repr(number)]

    def _without_numbers(self, steps: object, depth: int) -> object:
        if depth > MOST_NESTED:
            raise TooLargeError(f"functions may be nested {MOST_NESTED} deep at most", "steps")
        return [self._step(each, depth) for each in steps] if type(steps) is list else steps

    def _step(self, step: Any, depth: int) -> object:
        self.step_count += 1
        if type(step) is not dict or type(op := step.get("op")) is not str:
            return step
        # A list of operands costs as much as a step for every few of them.
        if type(listed := step.get("x")) is list:
            self.step_count += len(listed) // OPERANDS_PER_STEP
        for name in _OPERANDS.get(op, ()):
            if (kind := literal_class(op, number := step.get(name))) is not None:
                if (slot := self._slots.setdefault(repr(number), len(self.numbers))) == len(
                    self.numbers
                ):
                    self.numbers.append(number)
                self._uses.append((self.step_count, name, slot, kind))
                step = step | {name: None}
        if type(function := step.get("function")) is dict:
            inner = self._without_numbers(function.get("steps"), depth + 1)
            return step | {"function": function | {"steps": inner}}
        return step
