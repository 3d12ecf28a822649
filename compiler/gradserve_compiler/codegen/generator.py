"""Makes kernels of regions, and compiles them on other threads meanwhile."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeAlias

from gradserve_compiler.codegen.cpu import Cpu
from gradserve_compiler.codegen.cuda import Cuda
from gradserve_compiler.codegen.tuning import Budget, tuned
from gradserve_compiler.regions.grouping import bytes_of
from gradserve_compiler.regions.rows import OutOfTimeError, Region, UnfitError
from gradserve_kernels.generated import FIRST_BUFFER, MOST_WORDS, Generated
from gradserve_kernels.runtime.lanes import ceil_div

Machine: TypeAlias = Cpu | Cuda
# Compiling a statement takes about this many times as long as writing it.
COMPILING_OVER_WRITING = 6
# Even the smallest region takes as long as this many.
STATEMENTS_PER_TRY = 2000


class Generator:
    """`regions` has each kernel's region and the size of its team, once the kernel is compiled."""

    def __init__(self, machine: Machine, threads: Executor) -> None:
        self._machine, self._threads, self._budget = machine, threads, Budget()
        self._loaded = threads.submit(machine.load_compiler)
        # The turns of an unrolled loop may give the same source many times.
        self._binaries: dict[str, Future[bytes]] = {}
        self.regions: dict[Generated, tuple[Region, int]] = {}

    def generate(self, region: Region) -> Callable[[], Generated]:
        """The function that it gives waits for the compiler."""
        machine, program = self._machine, region.program
        buffers = len(program.inputs) + len(program.outputs)
        _check_words(buffers)
        if self._budget.statements < machine.most_statements:
            raise OutOfTimeError
        self._budget.statements -= STATEMENTS_PER_TRY
        thread, _, row_cost, *_ = found = tuned(region, machine, self._budget)
        _check_words(buffers + len(thread.literals))
        if (source := machine.source(found, buffers)) not in self._binaries:
            self._binaries[source] = self._threads.submit(self._compile, source)
            self._budget.statements -= COMPILING_OVER_WRITING * thread.code.size
        team, rows, threads = thread.tiling.team, thread.tiling.rows, thread.tiling.threads
        tiles, written = ceil_div(region.row_count, rows), sum(map(bytes_of, program.outputs))
        work = max(1, written // 4, machine.work(row_cost * team * region.row_count))

        def kernel() -> Generated:
            made = Generated(
                self._binaries[source].result(),
                len(program.inputs),
                len(program.outputs),
                thread.literals,
                thread.totals,
                tiles,
                threads,
                machine.most_blocks(tiles, threads, work),
                work,
            )
            self.regions[made] = region, team
            return made

        return kernel

    def _compile(self, source: str) -> bytes:
        self._loaded.result()
        return self._machine.compile(source)


def _check_words(count: int) -> None:
    if FIRST_BUFFER + count > MOST_WORDS:
        raise UnfitError("one kernel for all of it would need too many tensors and numbers")
