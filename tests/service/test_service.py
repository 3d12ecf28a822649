"""Starting the service, and what it says of itself."""

import json
import os
import re
import subprocess
from importlib.util import find_spec

import httpx
import jsonschema
import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from accuracy import DTYPES
from gradserve_service.config.settings import Settings
from gradserve_service.gate import Gate
from gradserve_service.http.access import Keys
from gradserve_service.metrics import Metrics
from gradserve_service.routes import add_tensor_routes
from gradserve_service.service import Service
from servers import COMMAND, ROOT, running_server

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# On macOS the tests run without CuPy.
LACKING = "CUDA" if find_spec("cupy") else "CuPy is not installed"


def test_health_and_info(http, server, device):
    for probe in ("live", "ready"):
        assert http.get(f"/health/{probe}").json() == {"status": "ok"}
    info = http.get("/info").json()
    assert info["device"] == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert info["ops"]["cumprod"] == DTYPES
    assert info["limits"]["max_request_bytes"] == 2**31
    assert f"Computing on {info['device']} ({info['device_detail']})" in server.log


def test_auto_says_why_it_took_the_cpu():
    with running_server(env=NO_GPU) as server:
        assert re.search(r"Computing on cpu \(.*(CUDA|CuPy)", server.log)


@pytest.mark.parametrize(
    ("name", "says"), [("cuda", LACKING), ("cuda:7", LACKING), ("gpu", "cuda:N")]
)
def test_a_device_that_cannot_be_had_stops_the_start(name, says):
    command = [*COMMAND, "serve", "--port=0", "--device", name]
    done = subprocess.run(command, env=os.environ | NO_GPU, capture_output=True, timeout=120)
    assert done.returncode == 1
    assert says in done.stderr.decode()
    assert b"Traceback" not in done.stderr


def test_settings_come_from_the_environment_too():
    with running_server(
        env={"GRADSERVE_DEVICE": "cpu", "GRADSERVE_MAX_JSON_BYTES": "99"}
    ) as server:
        info = httpx.get(f"{server.url}/info").json()
    assert (info["device_detail"], info["limits"]["max_json_bytes"]) == ("it was asked for", 99)


def test_the_committed_spec_is_current(http):
    committed = json.loads((ROOT / "openapi/openapi.json").read_text())
    assert http.get("/openapi.json").json() == committed, "run `make generate`"


def test_the_specs_examples_run_and_its_schemas_hold(http):
    spec = http.get("/openapi.json").json()

    def validate(value, content):
        jsonschema.validate(value, content["schema"] | {"components": spec["components"]})

    for op in http.get("/info").json()["ops"]:
        operation = spec["paths"][f"/grad/{op}"]["post"]
        request = operation["requestBody"]["content"]["application/json"]
        validate(request["example"], request)
        with pytest.raises(jsonschema.ValidationError):
            validate(request["example"] | {"stray": 1}, request)
        for body, status in [(request["example"], 200), ({}, 422)]:
            reply = http.post(f"/grad/{op}", json=body)
            assert reply.status_code == status
            documented = operation["responses"][str(status)]["content"]
            validate(reply.json(), documented[reply.headers["Content-Type"]])


def test_the_docs_page_needs_no_other_host(http):
    links = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
    assert len(links) >= 2
    for link in links:
        assert link.startswith("./")
        assert http.get(link.removeprefix(".")).status_code == 200


def test_a_dependency_of_the_app_runs_for_the_tensor_routes_too():
    seen = []
    app = FastAPI(dependencies=[Depends(lambda: seen.append(True))])
    service = Service(Settings("cpu", warm="none"))
    add_tensor_routes(app, service, metrics := Metrics(service))
    app.add_middleware(Gate, Keys(()), metrics, service.descriptors)
    found = TestClient(app).post("/grad/sum", json={"out_grad": 2, "x_shape": [1]})
    assert (found.json()["x_grad"]["data"], seen) == ([2], [True])
