"""Has the peers compile each job on a core of its own, and then times them one by one."""

import json
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.job_worker import COMPILED, EAGER, JAX
from gradserve_kernels.runtime.machine import usable_cores

ANSWER_SECONDS = {"cuda": 60, "cpu": 300}


class Worker:
    """A `job_worker` process. One that does not answer in time is ended."""

    def __init__(self, peer, options, folder):
        settings = {
            "JAX_PLATFORMS": options.device,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            # Each worker would otherwise start a compiler for every core.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        arguments = map(str, (peer, options.device, options.shrink, folder))
        self._seconds = ANSWER_SECONDS[options.device]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.job_worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parent.parent,
            env=os.environ | settings,
            process_group=0,
        )

    def ask(self, *request, seconds=None):
        seconds = seconds or self._seconds
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            self.end()
            return {"failure": f"none in {seconds:g} s", "is_late": True}
        if line := self._process.stdout.readline():
            return json.loads(line)
        return {"failure": "its process ended"}

    def end(self):
        """Ends the worker's own group of processes, which holds the compilers that it started."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.end()


def measure_peers(eager, references, options, folder, record):
    """Calls `record(name, peer, figures)` for each job that `references` names, and each peer."""
    for name, exact in references.items():
        record(name, EAGER, _best_form(eager, name, eager.ask("prepare", name), exact))
    with ExitStack() as stack:

        def compile_one(name, peer):
            worker = stack.enter_context(Worker(peer, options, folder))
            answer = worker.ask("prepare", name, seconds=options.compile_seconds)
            print(f"{name}, {peer}: {answer.get('failure', 'compiled')}", flush=True)
            return worker, answer

        # With more compilers than cores, each would get only a part of its time limit.
        with ThreadPoolExecutor(usable_cores()) as threads:
            compiled = {
                (name, peer): threads.submit(compile_one, name, peer)
                for peer in (COMPILED, JAX)
                for name in references
            }
        for (name, peer), future in compiled.items():
            worker, prepared = future.result()
            record(name, peer, _best_form(worker, name, prepared, references[name]))
            worker.end()


def _best_form(worker, name, prepared, exact):
    """The figures of the fastest form that is right, with those of all forms under "forms"."""
    if "failure" in prepared:
        return prepared
    if "failure" in (measured := worker.ask("measure", name, exact)):
        return measured
    forms = {
        title: figures | measured["forms"].get(title, {})
        for title, figures in prepared["forms"].items()
    }

    def rank(title):
        figures = forms[title]
        return "failure" in figures, figures.get("is_wrong", False), figures.get("ms", 0)

    best = min(forms, key=rank)
    return forms[best] | {"form": best, "forms": forms}
