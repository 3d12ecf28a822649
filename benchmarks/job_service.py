"""Runs jobs on a real server on loopback, and reads its compute times from its log."""

import json
import statistics
import time
from contextlib import ExitStack
from functools import partial

import optree

from benchmarks.job_measures import SECONDS, attempt, flat, median_ms, timed
from benchmarks.jobs_base import TRAINING
from gradserve import Client
from servers import running_server

SILENCE_SECONDS = {"cuda": 60, "cpu": 300}


class Service:
    """A server whose caches of compiled programs are in `folder`, with a client for each key."""

    def __init__(self, device, folder, *flags, keys=1):
        self._flags = (f"--device={device}", f"--cache-dir={folder}/programs", *flags)
        self._keys = [f"key-{number}" for number in range(keys)]
        self._settings = {
            "GRADSERVE_API_KEYS": ",".join(self._keys),
            # NVRTC and the driver have a cache of their own, which would outlast the run.
            "CUDA_CACHE_PATH": f"{folder}/driver",
        }
        self._timeout, self._stack = SILENCE_SECONDS[device], ExitStack()

    def __enter__(self):
        self.restart()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def restart(self):
        self._stack.close()
        enter = self._stack.enter_context
        self._server = enter(running_server(*self._flags, env=self._settings))
        self._log, self._resident, self._jitted = enter(self._server.log_path.open("rb")), {}, {}
        connect = partial(Client, self._server.url, timeout=self._timeout, retries=2)
        self.clients = [enter(connect(key)) for key in self._keys]

    def attempt(self, measure, *arguments):
        """A kernel's fault ends the server, so after a failure a dead server is started again."""
        if "failure" in (figures := attempt(measure, *arguments)):
            lines = self._server.log.splitlines()
            print(*[line[-2000:] for line in lines if '"ERROR"' in line][-2:], sep="\n", flush=True)
            if "failure" in attempt(self._probe):
                self.restart()
        return figures

    def _probe(self):
        self.clients[0].run(lambda x: x + 1, 1.0)
        return {}

    def resident(self, name, arrays, key=0):
        if name not in self._resident:
            self._resident[name] = [self.clients[key].put(each) for each in arrays.large]
        return self._resident[name]

    def start(self, name, job, arrays, key=0, uses_jit=True):
        """Makes a first call. Gives its flat results, its seconds, and a later call."""
        client, large = self.clients[key], self.resident(name, arrays, key)
        is_training = job.kind == TRAINING
        small = [client.put(each) for each in arrays.small] if is_training else arrays.small
        if not uses_jit:
            function = partial(client.run, job.program, keep=job.options.get("keep", False))
        elif not (function := self._jitted.get(name)):
            function = self._jitted[name] = client.jit(job.program, **job.options)

        def step():
            small[:], value = function(small, arrays.sent, large)
            return value

        call = step if is_training else partial(function, small, arrays.sent, large)
        results, seconds = timed(call)
        if is_training:
            results = [each.numpy() for each in small], results
        return flat(optree.tree_leaves(results)), seconds, call

    def times(self, call, seconds=SECONDS):
        """The median round trip, and the median of what the server logged as compute."""
        self._new_records()
        trip = median_ms(call, seconds)
        logged = [each["ms"] for each in self._new_records() if "compute" in each.get("ms", {})]
        return {"ms": trip, "compute_ms": statistics.median(each["compute"] for each in logged)}

    def _new_records(self):
        """The log is written late, so this makes one more request and reads up to its line."""
        self.clients[0].info()
        text, deadline = b"", time.monotonic() + 10
        while b'"info"' not in text or not text.endswith(b"\n"):
            if time.monotonic() > deadline:
                raise TimeoutError("the server's log has no line for the last request")
            time.sleep(0.005)
            text += self._log.read()
        return [json.loads(line) for line in text.splitlines() if line.startswith(b"{")]
