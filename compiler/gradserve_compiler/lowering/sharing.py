"""Lets the turns of an unrolled loop share their bytecode, and so its launch plan."""

from dataclasses import replace

from gradserve_kernels.elementwise import Bytecode, StridedView

# Skipping a multiple of this many elements leaves a buffer of any dtype as aligned as it was.
ALIGNED_ELEMENTS = 16


class SharedBytecode:
    """Turns differ only in where their views start and in their literals. Both go into the call."""

    def __init__(self) -> None:
        self._known: dict[object, Bytecode] = {}

    def like(self, bytecode: Bytecode) -> tuple[Bytecode, dict[str, int], tuple[int, ...]]:
        """Equivalent bytecode, the elements to skip in each tensor, and the literals' slots."""
        offsets, slots, operands = {}, list[int](), []
        for number, operand in enumerate(bytecode.operands):
            if operand.view:
                offsets[str(number)], view = _moved(operand.view)
                operand = operand._replace(view=view)
            elif operand.slot is not None:
                slots.append(operand.slot)
                operand = operand._replace(slot=len(slots) - 1)
            operands.append(operand)
        offsets["out"], target = _moved(bytecode.target)
        # The text of a number tells -0.0 from 0.0, which are equal as keys.
        numbers = [repr(each.number) for each in operands if not each.view]
        key = (bytecode.machine, bytecode.dtype, bytecode.is_summed, bytecode.code, target)
        if not (found := self._known.get(full := (*key, *operands, *numbers))):
            found = self._known[full] = replace(bytecode, operands=tuple(operands), target=target)
        return found, offsets, tuple(slots)


def _moved(view: StridedView) -> tuple[int, StridedView]:
    """How many elements of the buffer lie unused before the view, and the view without those."""
    shape, strides, start = view
    if start < ALIGNED_ELEMENTS:
        return 0, view
    lowest = start + sum(min(0, n * (size - 1)) for size, n in zip(shape, strides, strict=True))
    offset = lowest - lowest % ALIGNED_ELEMENTS
    return offset, StridedView(shape, strides, start - offset)
