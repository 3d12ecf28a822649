"""Fuzzes the whole request path in process. Arguments are libFuzzer's, as in -runs=100000."""

import asyncio
import json
import logging
import re
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import atheris
import msgpack
import numpy as np

# Numba reads its kernels' bytecode, so that must stay as it is.
KERNELS = Path(find_spec("gradserve_kernels").origin).parent
NUMBA = [
    ".".join(path.relative_to(KERNELS.parent).with_suffix("").parts)
    for path in KERNELS.rglob("*.py")
    if re.search("@kernel|@implements", path.read_text())
]
PACKAGES = ["gradserve", "gradserve_compiler", "gradserve_core", "gradserve_kernels"]
PACKAGES += ["gradserve_service"]
with atheris.instrument_imports(include=PACKAGES, exclude=NUMBA):
    from gradserve.http.calls import Call
    from gradserve.http.destination import Destination
    from gradserve_compiler.codegen import generator
    from gradserve_compiler.worker import answer_to
    from gradserve_core.dtypes import DTYPES, SPELLINGS
    from gradserve_kernels.warming import warm
    from gradserve_service.app import create_app
    from gradserve_service.config.settings import Settings
    from gradserve_service.execution import planning
    from gradserve_service.service import Service
    from gradserve_service.store.programs import Programs

    cache = tempfile.TemporaryDirectory(dir=".")
    budgets = {"max_host_bytes": 2**24, "max_device_bytes": 2**24}
    folders = {"cache_dir": cache.name, "data_dir": f"{cache.name}/data"}
    service = Service(Settings("cpu", ttl_seconds=1e-9, **folders, **budgets))
    warm(service.device, DTYPES)


async def in_this_process(needed, cover):
    """Stands in for the worker process, so that the fuzzer sees the compiler's branches."""
    return answer_to(needed.message)


planning._output_for = in_this_process
# Instrumented code is several times slower, so a full budget for compiling would look like a hang.
generator.Budget = partial(generator.Budget, 30_000)
lasting = replace(service.settings, ttl_seconds=1e9, max_key_programs=8)
service.programs = Programs(lasting, service.store)
app, loop = create_app(service), asyncio.new_event_loop()
service.lifecycle.is_warm = True
BODIES = {
    path: operations["post"]["requestBody"]["content"]["application/json"]
    for path, operations in app.openapi()["paths"].items()
    if "post" in operations
}
BODIES["/run"]["example"] = BODIES["/run"]["examples"]["vmap"]["value"]
PATHS = [*BODIES, *["/grad", "/run"] * 6]
CALL = "/programs/{program}"
ANNOUNCING = ("/tensors/begin", "/names/put")
STEPS = app.openapi()["components"]["schemas"]["Step"]["anyOf"]
TRANSFORMATIONS = ["grad", "vjp", "jvp", "jacobian", "hessian", "hvp", "vmap", "scan"]
EDGES = [None, True, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 1e308, -0.0, "NaN", "Infinity", "", {}]


def value(source, depth=0):
    kind = source.ConsumeIntInRange(0, 6 if depth < 4 else 3)
    if kind < 2:
        return source.ConsumeIntInRange(-4, 6)
    if kind == 2:
        return source.PickValueInList([*EDGES, "x", "value", "full", "<f2", "<c8", "<i4"])
    if kind == 3:
        return source.ConsumeFloat()
    if kind < 6:
        return [value(source, depth + 1) for _ in range(source.ConsumeIntInRange(0, 4))]
    return tensor(source)


def tensor(source):
    name = source.PickValueInList(list(SPELLINGS))
    shape = source.ConsumeIntListInRange(source.ConsumeIntInRange(0, 3), 0, 3)
    size = int(np.prod(shape)) * SPELLINGS[name].itemsize
    return {"dtype": name, "shape": shape, "data": source.ConsumeBytes(size).ljust(size, b"\1")}


def random_graph(source):
    names = ["a", "b", "c"]
    request = {"inputs": {name: tensor(source) for name in names}, "steps": []}
    for number in range(source.ConsumeIntInRange(1, 4)):
        schema = source.PickValueInList(STEPS)
        step = {"name": f"s{number}", "op": schema["title"]}
        for key, described in list(schema["properties"].items())[2:]:
            is_operand = {"type": "string"} in described.get("anyOf", ())
            if key in schema["required"] or source.ConsumeProbability() < 0.3:
                is_name = is_operand and source.ConsumeProbability() < 0.9
                step[key] = source.PickValueInList(names) if is_name else value(source)
            if {"type": "string"} in described.get("items", {}).get("anyOf", ()):
                count = source.ConsumeIntInRange(1, 2)
                step[key] = [source.PickValueInList(names) for _ in range(count)]
        request["steps"].append(step)
        names.append(step["name"])
    request["steps"].append({"name": "all", "op": "sum", "x": names[-1]})
    return request | {"output": "all", "wrt": names[: source.ConsumeIntInRange(0, 3)]}


def random_run(source):
    """A random graph inside up to three transformations."""
    graph, inputs = random_graph(source), ["a", "b", "c"]
    steps, output = graph["steps"], graph["steps"][source.PickValueInList([-1, -2])]["name"]
    for _ in range(source.ConsumeIntInRange(1, 3)):
        op = source.PickValueInList(TRANSFORMATIONS)
        function = {"inputs": inputs[:1], "steps": steps, "outputs": [output]}
        inputs, output = [inputs[0] + "'"], op
        more = {"vjp": {"out_grads": [1]}, "jvp": {"tangents": [1]}, "hvp": {"tangents": inputs}}
        steps = [{"name": op, "op": op, "function": function, "x": inputs, **more.get(op, {})}]
    graph["inputs"][inputs[0]] = graph["inputs"].pop("a")
    return {"inputs": graph["inputs"], "steps": steps, "outputs": [output]}


def random_program(source):
    run = random_run(source)
    constants = {"c": run["inputs"].pop("c")}
    types = {name: {"dtype": x["dtype"], "shape": x["shape"]} for name, x in run["inputs"].items()}
    return run | {"inputs": types, "constants": constants}


def changed_example(source, described):
    """Raw bytes seldom get past the decoder; these reach the checks and the kernels."""
    arguments = dict(described["example"])
    if "steps" not in arguments and "inputs" in arguments and source.ConsumeBool():
        fitting = {"dtype": "float64", "shape": [3], "data": source.ConsumeBytes(24)}
        arguments["inputs"] = {"hazard": fitting if source.ConsumeBool() else value(source)}
    elif "constants" in arguments and source.ConsumeProbability() < 0.1:
        return msgpack.packb(random_program(source))
    elif "steps" in arguments and "constants" not in arguments and source.ConsumeBool():
        return msgpack.packb((random_graph if "wrt" in arguments else random_run)(source))
    if "properties" not in described["schema"]:
        return msgpack.packb(value(source))
    for _ in range(source.ConsumeIntInRange(0, 4)):
        arguments[source.PickValueInList(list(described["schema"]["properties"]))] = value(source)
    return msgpack.packb(arguments)


async def reply_to(path, media_type, body):
    headers = [(b"content-type", media_type), (b"content-length", b"%d" % len(body))]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    received, sent = asyncio.Queue(), asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": body})
    await app(scope | {"headers": headers}, received.get, sent.put)
    return sent.get_nowait()["status"], sent.get_nowait()["body"]


async def call_example(media_type, body):
    """Calls the example program by the shortcut too, which must answer only what the app does."""
    example = json.dumps(BODIES["/programs"]["example"]).encode()
    prepared = json.loads((await reply_to("/programs", b"application/json", example))[1])
    path = f"/programs/{prepared['program']}"
    status, reply = await reply_to(path, media_type, body)
    call = Call("POST", path[1:], SimpleNamespace(size=len(body), media_type="application/msgpack"))
    head = Destination("http://127.0.0.1", None, 1, None).head(call, "0" * 32)
    is_taken = app.state.shortcut.answer(memoryview(head + body), None, len)
    assert status == 200 or not is_taken or b"json" in media_type, body
    return status, reply


def one_input(data):
    if len(data) < 2:
        return
    path, mode, body = PATHS[data[0] % len(PATHS)], data[1] % 3, data[2:]
    if mode == 2:
        body = changed_example(atheris.FuzzedDataProvider(body), BODIES[path])
    media_type = b"application/json" if mode == 1 else b"application/msgpack"
    send = call_example if path == CALL else partial(reply_to, path)
    status, _ = loop.run_until_complete(send(media_type, body))
    # A few bytes can ask for a tensor that the store has no room for.
    assert status < 500 or (status == 507 and path in ANNOUNCING), (path, body)
    service.store.expire()
    assert (service.admission.in_flight, *service.admission.claimed) == (0, 0, 0)


def main():
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as corpus:
        for number, described in enumerate(BODIES.values()):
            example = described["example"]
            seeds = [msgpack.packb(example), json.dumps(example).encode(), bytes(range(64))]
            for mode, seed in enumerate(seeds):
                Path(corpus, f"{number}-{mode}").write_bytes(bytes([number, mode]) + seed)
        limits = ["-rss_limit_mb=1024", "-timeout=60", "-max_len=8192"]
        atheris.Setup([sys.argv[0], corpus, *limits, *sys.argv[1:]], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
