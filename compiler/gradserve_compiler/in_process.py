"""Runs graphs in this process, for the adapters that have no server."""

from collections.abc import Mapping
from typing import Any

from gradserve_compiler.planner import Planner, arranged
from gradserve_core.operands import as_arrays
from gradserve_kernels import foreign
from gradserve_kernels.devices import device_of
from gradserve_kernels.in_process import InProcess

PLANNER = Planner()


class _Engine(InProcess):
    def _run_graph(self, request: Mapping[str, Any]) -> dict[str, Any]:
        given = {f"inputs.{name}": tensor for name, tensor in request["inputs"].items()}
        given |= {name: request[name] for name in request.keys() & {"out_grad"}}
        with foreign.CallerStream(given.values()) as caller:
            tensors = as_arrays(given, caller.as_array)
            inputs = {name: tensors[f"inputs.{name}"] for name in request["inputs"]}
            job = PLANNER.graph(
                **{**request, "inputs": inputs, "out_grad": tensors.get("out_grad")}
            )
            return arranged(caller.give_back(device_of(tensors).run(job, {}), {}))


ENGINE = _Engine()
