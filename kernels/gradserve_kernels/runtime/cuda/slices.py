"""Launches a kernel whose threads are independent, in slices between which a job can stop."""

from gradserve_kernels.runtime.cuda.grid import FLAT_THREADS
from gradserve_kernels.runtime.cuda.launch import SLICE_WORK, Kernel, Launch
from gradserve_kernels.runtime.cuda.runtime import pace, start
from gradserve_kernels.runtime.lanes import ceil_div

# A slice has at least this many threads, since fewer would leave much of a GPU idle.
LEAST_THREADS = 1 << 17


def start_threads(kernel: Kernel, threads: int, work_each: int, *arguments: object) -> None:
    """The kernel takes the numbers of its first thread and of the one past its last, then these.

    Blocks have FLAT_THREADS threads, and every slice but the last is made of whole blocks.
    """
    step = max(LEAST_THREADS, SLICE_WORK // work_each) // FLAT_THREADS * FLAT_THREADS
    for first in range(0, threads, step):
        if first:
            pace(SLICE_WORK)
        count = min(step, threads - first)
        launch = Launch(kernel, (ceil_div(count, FLAT_THREADS),), (FLAT_THREADS,))
        start(launch, first, first + count, *arguments)
