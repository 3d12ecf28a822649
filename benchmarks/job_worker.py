"""A process that runs jobs in one peer. It answers each line of JSON on its input with another."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.job_measures import attempt, checked, median_ms, timed
from benchmarks.jobs import JOBS
from benchmarks.jobs_base import Arrays

EAGER, COMPILED, JAX = PEERS = ("PyTorch", "torch.compile", "JAX")
# Workers compile at the same time, so a runaway graph must not take the others' memory.
COMPILING_SHARE_OF_GPU = 0.3


def save_arrays(folder, name, arrays):
    for field, group in arrays._asdict().items():
        for number, array in enumerate(group):
            np.save(folder / f"{name}.{field}.{number:02}.npy", array)


def load_arrays(folder, name):
    def load(field):
        paths = sorted(folder.glob(f"{name}.{field}.*.npy"))
        return [np.load(path, "c" if field == "large" else None) for path in paths]

    return Arrays(*map(load, Arrays._fields))


class Peer:
    def __init__(self, peer, device, shrink, folder):
        self._peer, self._device, self._shrink = peer, device, int(shrink)
        self._folder, self._starts = Path(folder), {}
        if peer == JAX:
            from benchmarks import jobs_jax

            self._forms, self._prepare = jobs_jax.forms, jobs_jax.prepare
            return
        import torch

        from benchmarks import jobs_torch
        from gradserve_kernels.runtime.machine import usable_cores

        torch.set_num_threads(usable_cores())
        if peer == COMPILED and device == "cuda":
            torch.cuda.set_per_process_memory_fraction(COMPILING_SHARE_OF_GPU)
        options = {"device": device, "is_compiled": peer == COMPILED}
        self._forms = partial(jobs_torch.forms, **options)
        self._prepare = partial(jobs_torch.prepare, **options)

    def prepare(self, name):
        """torch.compile is slow, so it stops at the first form that works. The others take all."""
        job, arrays = self._job(name)

        def prepare_form(title, form):
            start = self._prepare(job, arrays, form)
            if self._peer == COMPILED:
                start()
            self._starts[title] = start
            return {}

        found = {}
        for title, form in self._forms(name).items():
            failure, seconds = timed(partial(attempt, prepare_form, title, form))
            found[title] = failure | {"compile_s": seconds}
            if self._peer == COMPILED and not failure:
                break
        self._release_memory()
        return {"forms": found}

    def measure(self, name, exact):
        job, arrays = self._job(name)

        def measure_form(title):
            results, call = self._starts.pop(title)()
            return {"ms": median_ms(call)} | checked(job, arrays.small, results, exact)

        found = {title: attempt(measure_form, title) for title in list(self._starts)}
        self._release_memory()
        return {"forms": found}

    def reference(self, name):
        from benchmarks.jobs_torch import reference

        exact = reference(name, *self._job(name), self._device)
        self._release_memory()
        return {"exact": exact.tolist()}

    def machine(self):
        from benchmarks.timing import copy_rate, machine

        return {"copy_rate": copy_rate(self._device), "hardware": machine(self._device)}

    def _job(self, name):
        return JOBS[name](self._shrink), load_arrays(self._folder, name)

    def _release_memory(self):
        if self._peer != JAX and self._device == "cuda":
            sys.modules["torch"].cuda.empty_cache()


def main():
    # Libraries print too, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    peer = Peer(*sys.argv[1:])
    for line in sys.stdin:
        action, *arguments = json.loads(line)
        print(json.dumps(attempt(getattr(peer, action), *arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
