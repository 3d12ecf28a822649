"""Times three jobs through `client.jit` over row lengths, layouts and dtypes, to show cliffs."""

import json
import math
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np

from benchmarks.job_measures import attempt, checked
from benchmarks.job_service import Service
from benchmarks.jobs_base import Arrays, Draws, Job
from benchmarks.report import options_parser, table, write_page

LENGTHS = (1, 3, 8, 17, 32, 100, 255, 512, 1001, 2048, 4099, 8192, 16384)
FEW_LENGTHS = (17, 512, 4099)
DTYPES = {
    "float32": np.float32,
    "float64": np.float64,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
# The GPU's is five times an H100's cache.
DEFAULT_MIB = {"cuda": 256, "cpu": 32}
TIMING_SECONDS = 0.03


def cumprod(xp, axis, log_stress, rates, payments):
    return xp.sum(xp.cumprod(1 - rates * xp.exp(_along(log_stress, axis)), axis) * payments)


def matvec(xp, axis, weights, features, outcomes):
    logits = features @ weights if axis else weights @ features
    return xp.mean(xp.softplus(logits) - outcomes * logits)


def softmax(xp, axis, sharpness, scores, bonuses):
    logits = scores * _along(sharpness, axis)
    return xp.mean(xp.sum(xp.softmax(logits, axis) * (logits + bonuses), axis))


def _along(vector, axis):
    return vector if axis else vector[:, None]


LOSSES = {each.__name__: each for each in (cumprod, matvec, softmax)}


class Case(NamedTuple):
    """Each row lies along `axis`."""

    loss: str
    dtype: str
    axis: int
    length: int

    def job(self, pool):
        """The resident arrays are views of the pool, and between them they nearly fill it."""
        second_length = 1 if self.loss == "matvec" else self.length
        rows = len(pool) // (self.length + second_length)
        shape = (rows, self.length) if self.axis else (self.length, rows)
        first, second = np.split(pool[: rows * (self.length + second_length)], [math.prod(shape)])
        large = [first.reshape(shape), second if self.loss == "matvec" else second.reshape(shape)]
        # These keep the products and the logits near 1 at every length.
        mean, deviation = {
            "cumprod": (-math.log(self.length + 1), 0.1),
            "matvec": (3 / self.length, 0.2 / self.length**0.5),
            "softmax": (2, 0.3),
        }[self.loss]
        is_wide = self.dtype == "float64"

        def make(draw):
            small = draw.normal(self.length, mean=mean, deviation=deviation)
            return Arrays([small.astype(float) if is_wide else small], [], large)

        def loss(xp, *arrays):
            return LOSSES[self.loss](xp, self.axis, *arrays)

        return Job(loss, make, rows, tolerance=1e-9 if is_wide else 2e-4)


def chosen_cases(options):
    kinds = [("float32", axis, length) for axis in (1, 0) for length in options.lengths or LENGTHS]
    kinds += [(dtype, 1, n) for dtype in list(DTYPES)[1:] for n in options.lengths or FEW_LENGTHS]
    return [Case(loss, *kind) for kind in kinds for loss in options.only]


def pool_of(dtype, size):
    return Draws().uniform(size // np.dtype(DTYPES[dtype]).itemsize).astype(DTYPES[dtype])


def sweep(options, cases, folder):
    """Gives the machine's copy rate and name, and each case's figures."""
    size, keys, began = options.mib * 2**20, min(options.keys, len(cases)), time.perf_counter()
    share = f"--max-key-bytes={(math.ceil(len(cases) / keys) + 1) * size}"
    with ThreadPoolExecutor(keys + len(DTYPES)) as threads:
        pools = {dtype: threads.submit(pool_of, dtype, size) for dtype in DTYPES}
        with Service(options.device, folder, share, keys=keys) as service:

            def parts(case):
                job = case.job(pools[case.dtype].result())
                return job, job.draw()

            def start(case):
                return service.start(case, *parts(case), key=cases.index(case) % keys)

            def prepare_all_of(key):
                for case in cases[key::keys]:
                    attempt(start, case)

            prepared = threads.map(prepare_all_of, range(keys))
            # PyTorch takes seconds to load, and the server can work meanwhile.
            from benchmarks.jobs_torch import reference
            from benchmarks.timing import copy_rate, machine

            def exact_of(case):
                return {"exact": reference(case.loss, *parts(case), options.device)}

            references = {case: attempt(exact_of, case).get("exact") for case in cases}
            list(prepared)
            print(f"prepared {len(cases)} in {time.perf_counter() - began:.0f} s", flush=True)
            rate, rows = copy_rate(options.device), []

            def measure(case):
                (job, arrays), (results, _, call) = parts(case), start(case)
                figures = service.times(call, TIMING_SECONDS)
                figures["reach"] = (
                    sum(x.nbytes for x in arrays.large) / rate / figures["compute_ms"]
                )
                return figures | checked(job, arrays.small, results, references[case])

            for case in cases:
                rows.append(case._asdict() | service.attempt(measure, case))
                print(*case, cell(rows[-1]), rows[-1].get("failure", ""), flush=True)
    return {"hardware": machine(options.device), "copy_rate": rate, "cases": rows}


def cell(row):
    if "failure" in row:
        return "failed"
    mark = " (unchecked)" if "error" not in row else " (wrong)" * row["is_wrong"]
    return f"{row['reach']:.0%}{mark}"


def grid(rows, column_of):
    """A table with a line for each length."""
    cells = {(row["length"], column_of(row)): cell(row) for row in rows}
    lengths, columns = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
    return table(
        ["length", *columns], [[n, *(cells[n, each] for each in columns)] for n in lengths]
    )


def write_sweep_page(options, figures):
    rows, path = figures["cases"], options.out / "row-sweep.md"
    in_float32 = [row for row in rows if row["dtype"] == "float32"]
    others = [row for row in rows if row["dtype"] != "float32"]
    errors = [row["error"] for row in rows if "error" in row]
    words = [f"python -m benchmarks.row_sweep --device {options.device}"]
    words += [f"--mib {options.mib}"] * (options.mib != DEFAULT_MIB[options.device])
    words += ["--only", *options.only] * (options.only != list(LOSSES))
    words += ["--lengths", *map(str, options.lengths)] if options.lengths else []
    write_page(
        path,
        "# Row kernels over lengths, layouts and dtypes",
        f"Written by `{' '.join(words)}` on {figures['hardware']}. "
        "[The raw figures](row-sweep.json).",
        f"Each case is a value and a gradient through `client.jit`, over {options.mib} MiB of "
        "resident data. A cell is its **reach**: the time to read that data once at the rate of a "
        f"plain copy, {figures['copy_rate'] / 1e6:,.0f} GB/s, over the server's compute.",
        "## float32, with each row along the last axis or the first",
        grid(in_float32, lambda row: f"{row['loss']}, {'last' if row['axis'] else 'first'}"),
        "## Other dtypes, along the last axis",
        "With 16-bit data, the parameters and the arithmetic are float32.",
        grid(others, lambda row: f"{row['loss']}, {row['dtype']}"),
        f"{len(errors)} of {len(rows)} cases were checked against PyTorch in float64. The largest "
        f"error is {np.max(errors, initial=0):.0e} of a result's largest element.",
    )
    path.with_suffix(".json").write_text(json.dumps(figures, indent=1) + "\n")


def main():
    parser = options_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--mib", type=int, help="each case's data; 256 on a GPU by default")
    parser.add_argument("--only", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--lengths", nargs="+", type=int, help="other row lengths, for all dtypes")
    parser.add_argument(
        "--keys", type=int, default=max(1, os.cpu_count() - 2), help="how many prepare at once"
    )
    options = parser.parse_args()
    options.mib = options.mib or DEFAULT_MIB[options.device]
    with tempfile.TemporaryDirectory() as folder:
        write_sweep_page(options, sweep(options, chosen_cases(options), folder))


if __name__ == "__main__":
    main()
