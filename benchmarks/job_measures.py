"""Times a job's calls and checks its results, in the same way for gradserve and for its peers."""

import statistics
import time
import traceback

import numpy as np

from benchmarks.jobs_base import TRAINING

SECONDS, FEWEST_CALLS, PATIENCE_SECONDS = 0.25, 5, 1.5


def timed(call):
    """The call's result, and the seconds that it took."""
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def median_ms(call, seconds=SECONDS):
    """A slow call is made fewer times, so that no row holds up the rest."""
    times, start = [], time.perf_counter()
    while True:
        times.append(timed(call)[1])
        if time.perf_counter() - start > (
            PATIENCE_SECONDS if len(times) < FEWEST_CALLS else seconds
        ):
            return 1000 * statistics.median(times)


def flat(results):
    return np.concatenate([np.ravel(each).astype(float) for each in results])


def error_of(job, small, found, exact):
    """The worst result's largest error, as a share of its largest element. Both sides are flat."""
    sizes = [each.size for each in small]
    if job.kind == TRAINING:
        # A step barely moves the parameters, so the move itself is what is compared.
        before = flat([*small, 0])
        found, exact, sizes = found - before, exact - before, [*sizes, 1]
    elif len(exact) > sum(sizes):
        sizes = [1, *sizes]
    ends = np.cumsum(sizes)[:-1]
    pairs = zip(np.split(found - exact, ends), np.split(exact, ends), strict=True)
    return float(np.max([np.abs(error).max() / np.abs(part).max() for error, part in pairs]))


def checked(job, small, found, exact):
    """The fields that say how right a result is. There are none without a reference."""
    if exact is None:
        return {}
    error = error_of(job, small, found, np.asarray(exact))
    return {"error": error, "is_wrong": not error <= job.tolerance}


def attempt(measure, *arguments):
    """The figures that `measure` gives, or why it failed, so that one row never loses another."""
    try:
        return measure(*arguments)
    except Exception as error:
        traceback.print_exc(limit=-4)
        reason = str(error).strip().partition("\n")[0][:200]
        return {"failure": f"{type(error).__name__}: {reason}"}
