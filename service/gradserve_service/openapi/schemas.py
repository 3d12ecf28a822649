"""Builds the JSON Schemas of the routes' requests and replies."""

import inspect
from collections.abc import Mapping
from typing import Any

import msgspec

from gradserve_compiler.reading.signatures import STEPS, kind_of
from gradserve_core.dtypes import MAX_RANK, SPELLINGS
from gradserve_core.operands import NON_FINITE
from gradserve_service.codec.parameters import Parameter, parameters_of
from gradserve_service.http.problems import Problem

Schema = dict[str, Any]


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def any_of(*names: str) -> Schema:
    return {"anyOf": [named(name) for name in names]}


def record(properties: Mapping[str, Schema], *required: str, **more: Any) -> Schema:
    fixed = {"properties": dict(properties), "required": list(required)}
    return {"type": "object", **more, **fixed, "additionalProperties": False}


def map_of(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


GIVEN_TENSOR = any_of("Tensor", "Numbers", "Ref")
RESULT = any_of("Tensor", "Ref")
NAMES: Schema = {"type": "array", "items": {"type": "string"}}
STEP_LIST = {"type": "array", "items": named("Step")}
_OPERAND = [{"type": "string"}, {"type": "number"}]


def arguments(parameters: Mapping[str, Parameter], **own: Schema) -> Schema:
    """Returns the schema of a map of arguments. `own` has those that a signature cannot give."""
    derived = {name: _argument(each) for name, each in parameters.items() if name not in own}
    required = [*own, *(name for name in derived if parameters[name].required)]
    return record(own | derived, *required)


def shared() -> dict[str, Schema]:
    """Returns the schemas that others refer to by name."""
    numbers = [{"type": "number"}, {"type": "boolean"}, {"enum": list(NON_FINITE)}]
    raw_bytes = {"type": "string", "format": "binary", "description": "msgpack's bin."}
    shape = {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": MAX_RANK}
    tensor_type: dict[str, Schema] = {"dtype": {"enum": list(SPELLINGS)}, "shape": shape}
    steps = [
        arguments(parameters_of(step, keep=False), name={"type": "string"}, op={"const": op})
        | {"title": op}
        | ({"description": inspect.getdoc(step)} if step.__doc__ else {})
        for op, step in STEPS.items()
    ]
    return {
        "Problem": msgspec.json.schema(Problem)["$defs"]["Problem"],
        "Numbers": {
            "description": "A number, or a flat or nested list of them.",
            "anyOf": [*numbers, {"type": "array", "items": named("Numbers")}],
        },
        "Tensor": record(
            tensor_type | {"data": {"anyOf": [named("Numbers"), raw_bytes]}, "pad": {}},
            *("dtype", "data"),
            description="Little-endian and in C order. Bytes need `shape`; `pad` is ignored.",
        ),
        "TensorType": record(tensor_type, *tensor_type),
        "Ref": record(
            {"ref": {"type": "string"}, **tensor_type, "expires_in": {"type": "number"}},
            "ref",
            description="A resident tensor. Each use gives it `expires_in` seconds anew.",
        ),
        "Function": record(
            {"inputs": NAMES, "steps": STEP_LIST, "outputs": NAMES},
            *("inputs", "steps", "outputs"),
            description="Its steps may use its inputs, and any name from before the step it is in.",
        ),
        "Step": {"description": "An operand is an earlier name or a number.", "anyOf": steps},
    }


def _argument(parameter: Parameter) -> Schema:
    absent = [] if parameter.required else [{"type": "null"}]
    if parameter.holds_tensors:
        return {"anyOf": GIVEN_TENSOR["anyOf"] + absent}
    if (kind := kind_of(parameter.annotation)) == "operand":
        return {"anyOf": [*_OPERAND, *absent]}
    if kind == "operands":
        return {"type": "array", "items": {"anyOf": _OPERAND}}
    if kind == "function":
        return named("Function")
    schema = msgspec.json.schema(parameter.annotation)
    return schema if parameter.required else schema | {"default": parameter.default}
