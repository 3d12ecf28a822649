"""Numbers the ops, and writes kernel.cu's cases from the records of the elementwise primitives.

Python's encoder and CUDA's switches both come from this one table, so they cannot disagree.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gradserve_core.primitives.elementwise_rules import ELEMENTWISE, Elementwise
from gradserve_kernels.elementwise import LOOPED_WORK

# kernel.cu implements these by itself. They come first.
MACHINE_OPS: tuple[str, ...] = ("PUSH", "ROUND_FLOAT16", "ROUND_BFLOAT16", "ROUND_INT8", "ROUND_32")
MACHINE_OPS += ("ROUND_INT16", "ROUND_UINT8", "ROUND_UINT16", "ROUND_UINT32")
# Each has its own switch in kernel.cu, and its own range of opcodes, in this order.
FORMS = ("UNARY", "BINARY", "TERNARY", "LOOPED")
_MACHINES = {"f": "IS_REAL<M>", "i": "IS_INTEGER<M>", "c": "IS_COMPLEX<M>"}
# A mask is computed in the machine of the numbers that were compared.
_MACHINES["b"] = "!IS_COMPLEX<M>"


class _Case(NamedTuple):
    op: str
    is_swapped: bool
    form: str
    condition: str
    expression: str


def _cases_of(primitive: Elementwise) -> Iterator[_Case]:
    form = FORMS[3 if primitive.work >= LOOPED_WORK else primitive.arity - 1]
    condition = " || ".join(_MACHINES[kind] for kind in primitive.kinds)
    if not primitive.is_common:
        condition = f"IS_COMPLETE && ({condition})"
    # With a case of its own for each order of the arguments, no register has to move.
    for is_swapped in (False, True)[: 1 + (form == "BINARY" and not primitive.commutes)]:
        yield _Case(primitive.name, is_swapped, form, condition, primitive.cuda)


_CASES = [_Case("load", False, "BINARY", "true", "y")]
# The common ops of a form have adjacent opcodes, which keeps the smaller kernel's switches short.
_PRIMITIVES = sorted(ELEMENTWISE.values(), key=lambda primitive: not primitive.is_common)
_CASES += [case for primitive in _PRIMITIVES for case in _cases_of(primitive)]
_CASES.sort(key=lambda case: FORMS.index(case.form))
_NUMBERED = list(enumerate(_CASES, len(MACHINE_OPS)))
assert len(MACHINE_OPS) + len(_CASES) <= 256, "an opcode has one byte"

# By op, and whether its arguments are swapped.
OPCODES = {(name, False): number for number, name in enumerate(MACHINE_OPS)}
OPCODES |= {(case.op, case.is_swapped): number for number, case in _NUMBERED}


def _prelude() -> Iterator[str]:
    yield f"enum MachineOp {{ {', '.join(MACHINE_OPS)} }};"
    for form in FORMS:
        cases = [(number, case) for number, case in _NUMBERED if case.form == form]
        yield f"enum {{ FIRST_{form} = {cases[0][0]} }};"
        lines = (
            f"CASE({number}, {case.condition}, {int(case.is_swapped)}, {case.expression})"
            for number, case in cases
        )
        yield " \\\n  ".join([f"#define {form}_CASES(CASE)", *lines])


PRELUDE = "\n".join(_prelude()) + "\n"
