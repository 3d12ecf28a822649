"""The example graphs that the /docs page offers to run."""

from typing import Any

GRAPH = {
    "inputs": {"hazard": [0.1, 0.2, 0.5], "cash": [100, 100, 1000]},
    "steps": [
        {"name": "stay", "op": "subtract", "x": 1, "y": "hazard"},
        {"name": "alive", "op": "cumprod", "x": "stay", "axis": 0},
        {"name": "paid", "op": "multiply", "x": "alive", "y": "cash"},
        {"name": "value", "op": "sum", "x": "paid"},
    ],
    "output": "value",
    "wrt": ["hazard"],
}
PROGRAM = {
    "inputs": {"hazard": {"dtype": "float64", "shape": [3]}},
    "constants": {"cash": [100, 100, 1000]},
    "steps": GRAPH["steps"],
    "outputs": ["value"],
}
CALL = {"inputs": {"hazard": [0.1, 0.2, 0.5]}}


def _function(op: str, **options: int) -> dict[str, Any]:
    step = {"name": "y", "op": op, "x": "v", **options}
    return {"inputs": ["v"], "steps": [step], "outputs": ["y"]}


def _run(summary: str, inputs: dict[str, Any], op: str, function: Any, **more: Any) -> Any:
    step = {"name": "result", "op": op, "function": function, "x": ["x"], **more}
    return {"summary": summary, "value": {"inputs": inputs, "steps": [step], "outputs": ["result"]}}


_PRODUCT, _RUNNING = _function("prod"), _function("cumprod", axis=0)
_X = {"x": [2, 0, 5]}
_DIRECTED = _X | {"direction": [1, 10, 100]}
_GRADIENT = {
    "inputs": ["row"],
    "steps": [{"name": "slope", "op": "grad", "function": _PRODUCT, "x": ["row"]}],
    "outputs": ["slope"],
}
RUNS = {
    "hessian": _run("The Hessian of a product", _X, "hessian", _PRODUCT),
    "hvp": _run("That Hessian times a vector", _DIRECTED, "hvp", _PRODUCT, tangents=["direction"]),
    "grad": _run("The gradient of a product", _X, "grad", _PRODUCT),
    "jacobian": _run("The Jacobian of cumprod", _X, "jacobian", _RUNNING),
    "jvp": _run("That Jacobian times a vector", _DIRECTED, "jvp", _RUNNING, tangents=["direction"]),
    "vjp": _run("A vector times it", _DIRECTED, "vjp", _RUNNING, out_grads=["direction"]),
    "vmap": _run("A gradient for each row", {"x": [[2, 0, 5], [1, 3, 4]]}, "vmap", _GRADIENT),
}
