"""POST /run as a caller with no SDK uses it: its examples, its errors and its limits."""

import threading

import numpy as np
import pytest
from fastapi.testclient import TestClient

from gradserve import TooLargeError, grad
from gradserve_compiler.planner import Planner
from gradserve_service.app import create_app
from gradserve_service.config.settings import Settings
from gradserve_service.service import Service
from servers import assert_problem

# For x = [2, 0, 5] and a direction of [1, 10, 100].
EXPECTED = {
    "grad": [0, 10, 0],
    "hessian": [[0, 5, 0], [5, 0, 2], [0, 2, 0]],
    "hvp": [50, 205, 20],
    "jacobian": [[1, 0, 0], [0, 2, 0], [0, 10, 0]],
    "jvp": [1, 20, 100],
    "vjp": [1, 1020, 0],
    "vmap": [[0, 10, 0], [12, 4, 3]],
}


def test_the_examples_in_the_spec(http):
    operation = http.get("/openapi.json").json()["paths"]["/run"]["post"]
    examples = operation["requestBody"]["content"]["application/json"]["examples"]
    assert examples.keys() == EXPECTED.keys()
    for name, example in examples.items():
        found = http.post("/run", json=example["value"]).json()["outputs"]["result"]
        assert np.reshape(found["data"], found["shape"]).tolist() == EXPECTED[name], name


SQUARE = {"name": "y", "op": "multiply", "x": "v", "y": "v"}
FUNCTION = {"inputs": ["v"], "steps": [SQUARE], "outputs": ["y"]}


def request(op="grad", outputs=("g",), **changes):
    step = {"name": "g", "op": op, "function": FUNCTION, "x": ["x"], **changes}
    inputs = {"x": 3, "row": {"dtype": "float64", "data": [1, 2]}}
    inputs["count"] = {"dtype": "int32", "data": 1}
    return {"inputs": inputs, "steps": [step], "outputs": outputs}


def test_results_are_numbered_and_some_can_be_kept(http):
    asked = request(outputs={"slope": "g.0", "value": "g.1"}) | {"keep": ["slope"]}
    found = http.post("/run", json=asked).json()["outputs"]
    kept = http.get(f"/tensors/{found['slope']['ref']}", headers={"Accept": "application/json"})
    assert (found["value"]["data"], kept.json()["data"]) == ([9], [6])


def with_steps(*steps):
    return request(function=FUNCTION | {"steps": steps})


@pytest.mark.parametrize(
    ("body", "field", "says"),
    [
        (request(outputs=["y"]), "outputs", "no input or earlier step"),
        (request(outputs="g"), "outputs", "a list of names"),
        (request() | {"keep": ["other"]}, "keep", "some of the outputs"),
        (request(function=[]), "steps[0].function", "a map such as"),
        (request(function=FUNCTION | {"outputs": []}), "steps[0].function.outputs", "one name"),
        (request(function=FUNCTION | {"inputs": ["x"]}), "steps[0].function.inputs", "taken"),
        (with_steps(SQUARE | {"y": "w"}), "steps[0].function.steps[0].y", "'w'"),
        (with_steps(SQUARE | {"y": "row"}), "steps[0].function", "must be 0-d"),
        (request(x=["x", "x"]), "steps[0].x", "2 entries"),
        (request(x=["count"]), "steps[0].x", "int32"),
        (request("jvp", tangents=["row"]), "steps[0].tangents", "shape [2]"),
        (request("vjp", out_grads=[1, 1]), "steps[0].out_grads", "2 entries"),
        (request("vmap"), "steps[0].x", "one first length"),
    ],
)
def test_a_mistake_is_named(http, body, field, says):
    assert_problem(http.post("/run", json=body), 422, "invalid_argument", field, says)


def nested(function, depth):
    return nested(grad(function), depth - 1) if depth else function


def test_nesting_is_limited(client):
    assert client.run(nested(np.exp, 16), 0.0) == 1
    with pytest.raises(TooLargeError, match="nested 16 deep"):
        client.run(nested(np.exp, 17), 0.0)


def test_size_is_limited_after_differentiating(client):
    with pytest.raises(TooLargeError, match="once it is differentiated"):
        client.run(nested(lambda x: np.tanh(x * np.exp(x)) / np.sqrt(x), 14), 1.0)


def test_a_new_graph_is_planned_off_the_event_loop(monkeypatch):
    planners, loops, plan = [], [], Planner._plan
    monkeypatch.setattr(
        Planner, "_plan", lambda *given: planners.append(threading.get_ident()) or plan(*given)
    )
    app = create_app(Service(Settings("cpu", warm="none")))
    with TestClient(app) as http:
        loops.append(http.portal.call(threading.get_ident))
        assert [http.post("/run", json=request()).status_code for _ in range(2)] == [200, 200]
    assert len(planners) == 1
    assert planners != loops


@pytest.mark.parametrize(
    "step",
    [
        {"op": "power", "y": "s0"},
        {"op": "softmax"},
        {"op": "topk", "k": 4, "axis": 0},
        {"op": "clip", "min": "s0", "max": 0.5},
    ],
    ids=lambda step: step["op"],
)
def test_a_graph_of_only_the_costliest_steps_is_within_the_limit(step):
    steps = [{"name": f"s{n + 1}", "x": f"s{n}", **step} for n in range(128)]
    x = np.ones((4, 4), "f2")
    assert Planner(128).graph({"s0": x}, steps, "s128", ["s0"], x).outputs.keys() == {
        "out",
        "grads.s0",
    }
