"""Puts into words which kernels a prepared program became, and why there are not fewer."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from gradserve_compiler.reading.reader import Origin
from gradserve_compiler.regions.rows import VIEWS, Region
from gradserve_compiler.running import KernelCall, Loop, Schedule
from gradserve_core.errors import quote
from gradserve_core.ir import Equation
from gradserve_kernels.generated import Generated

MOST_LINES, MOST_NAMES = 64, 8
_FAMILIES = {
    "elementwise": "fixed kernel: elementwise steps",
    "reduce.forward": "fixed kernel: a reduction",
    "reduce.backward": "fixed kernel: a reduction's gradient",
    "scan.forward": "fixed kernel: a cumulative sum, product or recurrence",
    "scan.backward": "fixed kernel: cumprod's gradient",
    "linalg.matmul": "BLAS: a matrix product",
    "index.verdict": "a look at whether an index was out of range",
}


def kernel_lines(schedule: Schedule, regions: Mapping[Generated, tuple[Region, int]]) -> list[str]:
    def lines(own: Schedule, indent: str) -> Iterator[str]:
        for call in own.calls:
            if isinstance(call.spec, Loop):
                yield f"{indent}a loop of {len(call.spec.turns):,} turns, each of which launches:"
                yield from lines(call.spec.body, f"{indent}  ")
            else:
                yield indent + (
                    _generated(*regions[call.spec])
                    if isinstance(call.spec, Generated)
                    else _fixed(call)
                )

    runs = [(line, len(list(alike))) for line, alike in groupby(lines(schedule, ""))]
    return _shortened([line + f", {count:,} times" * (count > 1) for line, count in runs])


def cut_lines(cuts: Sequence[tuple[Equation, str]], origins: Mapping[int, Origin]) -> list[str]:
    def title(equation: Equation) -> str:
        name, step = equation.primitive.name, origins.get(equation.origin)
        return f"the {name} in step {quote(step.name)}" if step else f"a {name}"

    return _shortened(list(dict.fromkeys(f"at {title(x)}: {why}" for x, why in reversed(cuts))))


def _generated(region: Region, team: int) -> str:
    equations = region.program.equations
    counts = Counter(each.primitive.name for each in equations if each.primitive not in VIEWS)
    # The rarer ones say most about which part of the function this is.
    names = sorted(counts, key=counts.__getitem__)
    steps = ", ".join(names[:MOST_NAMES]) + ", ..." * (len(names) > MOST_NAMES)
    rows = f"{region.row_count:,} rows" if region.lengths else "1 row"
    threads = f"{team} threads" if team > 1 else "1 thread"
    return f"row kernel: {rows}, {threads} for each, {counts.total():,} steps ({steps})"


def _fixed(call: KernelCall) -> str:
    family = call.family.partition(".")[2]
    return _FAMILIES.get(family) or f"fixed kernel: {family.rpartition('.')[2]}"


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - MOST_LINES
    return lines[:MOST_LINES] + [f"and {more:,} more"] * (more > 0)
