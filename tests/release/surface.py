"""Describes the public surface of whichever gradserve is imported, as nested dicts.

A later surface keeps an earlier one if it has all of its keys, with the same values.
"""

import inspect
from importlib import import_module

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

import gradserve
from gradserve_service.cli import main
from servers import eventually

MODULES = ["gradserve", "gradserve.functions", "gradserve_kernels"]
ADAPTERS = ["gradserve.jax", "gradserve.paddle", "gradserve.torch"]
_PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__len__", "__getitem__"}


def missing(old, new, path=""):
    """Lists what `new` has lost or changed of `old`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{path} was {old!r} and is {new!r}"]
    faults = [f"{path}/{key} is gone" for key in old if key not in new]
    for key in (key for key in old if key in new):
        # An old caller gives only what was required then.
        if key == "required" and isinstance(old[key], list):
            faults += [f"{path} now requires {n}" for n in new[key] if n not in old[key]]
        else:
            faults += missing(old[key], new[key], f"{path}/{key}")
    return faults


def python_names(modules):
    found = {}
    for module in map(import_module, modules):
        found[module.__name__] = {name: _object(getattr(module, name)) for name in module.__all__}
    return found


def _object(value):
    if not inspect.isclass(value):
        return _signature(value) if callable(value) else {}
    own = set(dir(value)) - set(dir(Exception))
    names = sorted(name for name in own if name[0] != "_" or name in _PROTOCOLS)
    public = ("builtins", "gradserve_core.errors")
    found = {
        "bases": {base.__name__: {} for base in value.__mro__[1:] if base.__module__ in public},
        "members": {name: _object(getattr(value, name)) for name in names},
    }
    if issubclass(value, Exception):
        found |= {"code": value.code, "status": value.status}
    # Only a client makes handles.
    return found if value is gradserve.Handle else found | {"init": _signature(value.__init__)}


def _signature(function):
    places, keywords, defaults, required = {}, {}, {}, []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_POSITIONAL:
            places["*"] = place
        elif each.kind is not each.VAR_KEYWORD:
            if each.kind is not each.KEYWORD_ONLY:
                places[each.name] = place
            if each.kind is not each.POSITIONAL_ONLY:
                keywords[each.name] = True
            if each.default is each.empty:
                required.append(each.name)
            else:
                defaults[each.name] = repr(each.default)
    return {"places": places, "keywords": keywords, "defaults": defaults, "required": required}


def commands(command=main):
    if isinstance(command, click.Group):
        return {name: commands(each) for name, each in sorted(command.commands.items())}
    flags = {}
    for each in command.params:
        described = {"is_flag": getattr(each, "is_flag", False)}
        if each.envvar:
            described["variable"] = each.envvar
        if isinstance(each.default, str | int | float):
            described["default"] = each.default
        flags |= dict.fromkeys(each.opts, described)
    return {"flags": flags, "required": [each.opts[0] for each in command.params if each.required]}


def service(server):
    """The routes, a graph's steps, the metrics, and the keys of /info and of a log line."""
    with httpx.Client(base_url=server.url, timeout=120) as http:
        http.post("/grad/sum", json={"out_grad": 1, "x_shape": [1]}).raise_for_status()
        eventually(lambda: server.records("request"))
        spec, info = http.get("/openapi.json").json(), http.get("/info").json()
        families = text_string_to_metric_families(http.get("/metrics").text)
    steps = spec["components"]["schemas"]["Step"]["anyOf"]
    return {
        "routes": {
            f"{method.upper()} {path}": _route(operation)
            for path, operations in spec["paths"].items()
            for method, operation in operations.items()
        },
        "steps": {schema["title"]: _fields(schema) for schema in steps},
        "metrics": {each.name: _metric(each) for each in families if "gradserve" in each.name},
        "info": {key: {} for key in info} | {"limits": {key: {} for key in info["limits"]}},
        "dtypes": {op: {name: {} for name in names} for op, names in info["ops"].items()},
        "log": {key: {} for key in server.records("request")[0]},
    }


def _route(operation):
    content = operation.get("requestBody", {}).get("content", {})
    return {
        "id": operation["operationId"],
        "statuses": {status: {} for status in operation["responses"]},
        "takes": {kind: _fields(each["schema"]) for kind, each in content.items()},
    }


def _fields(schema):
    fields = schema.get("properties", {})
    return {
        "fields": {name: {"default": each.get("default")} for name, each in fields.items()},
        "required": schema.get("required", []),
    }


def _metric(family):
    # Which routes and codes have been counted depends on the requests so far.
    fixed = family.name.removesuffix("_created") != "gradserve_requests"
    labels = {}
    for sample in family.samples:
        for name, value in sample.labels.items():
            labels.setdefault(name, {}).update({value: {}} if fixed else {})
    return {"type": family.type, "labels": labels}
