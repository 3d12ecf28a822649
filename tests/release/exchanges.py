"""Requests for every op and every step of a graph, right and wrong, and how replies are compared.

Requests and replies are kept as JSON, in which a complex number is text such as "(1+2j)".
"""

import ml_dtypes
import msgpack
import numpy as np

from accuracy import DTYPES

_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 4e-6, "complex64": 4e-6}
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_X, _Y = [[3, 1.5, 2], [2, 4, 4]], [1.25, 3, 2]

_REDUCING = [
    {"axis": 1},
    {},
    {"axis": [0, -1], "keepdim": True},
    {"axis": 0, "keepdims": True},
    {"axis": 0, "reduce_all": True},
    {"axis": 2},
]
_WINDOW = {"axes": [1], "starts": [-1], "ends": [-9], "steps": [-2]}
_ROW = {"axes": [0], "starts": [1], "ends": [2], "decrease_axes": [0], "none_axes": [1]}
_SCANS = [{"axis": 1}, {"axis": 0, "exclusive": True}, {"axis": -1, "reverse": True}, {}]
_PAIRS = [{"y": "y"}, {"y": 2}, {"x": 0.5, "y": "x"}, {"y": "mask"}, {"y": "column"}, {"y": "odd"}]
_UNARY = "negative abs exp expm1 log log1p sqrt tanh sigmoid"
_BINARY = "add subtract multiply divide power maximum minimum"
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"
# By step: sets of arguments. The first is tried in every dtype, and the others in float64.
_STEPS = {
    **{op: [{}, {"x": 2}, {"x": "mask"}] for op in _UNARY.split()},
    **dict.fromkeys(f"{_BINARY} {_COMPARISONS}".split(), _PAIRS),
    **dict.fromkeys(["sum", "mean", "prod", "logsumexp", "frobenius_norm"], _REDUCING),
    **{
        op: [*_REDUCING, {"ties": "full"}, {"ties": "first"}]
        for op in ("max", "min", "amax", "amin")
    },
    "p_norm": [
        {},
        *({"porder": order} for order in (0, 1, 3, -1.5, "Infinity", "-Infinity", "NaN")),
        {"porder": "Infinity", "ties": "full", "axis": [0, 1], "keepdims": True},
        {"asvector": True, "epsilon": 0.5, "keepdim": True},
        {"epsilon": -1},
    ],
    "cumprod": [*_SCANS, {"dim": 1}, {"dim": 1, "axis": 0}],
    "cumsum": [*_SCANS, {"reverse": 1}],
    "softmax": [{}, {"axis": 0}, {"axis": 5}],
    "topk": [{"k": 2}, {"k": 1, "axis": 0, "largest": False, "sorted": False}, {"k": 4}],
    "clip": [{"min": 2, "max": 3}, {"min": "y"}, {"max": "y"}, {}, {"min": "odd"}],
    "where": [
        {"condition": "mask", "y": "y"},
        {"condition": "y", "y": 0},
        {"condition": "mask", "y": "odd"},
    ],
    "astype": [{"dtype": name} for name in ("float64", "<f2", "int32", "complex64", "object")],
    "matmul": [{"y": "y"}, {"x": "column", "y": "row"}, {"x": "y", "y": "y"}, {"y": "x"}],
    "reshape": [{"shape": [3, -1]}, {"shape": [1, 6, 1]}, {"shape": [4]}],
    "transpose": [{}, {"axes": [0, -1]}, {"axes": [0]}],
    "broadcast_to": [{"shape": [2, 2, 3]}, {"shape": [3]}],
    "concatenate": [{"x": ["x", "row", "x"]}, {"x": ["x", "column"], "axis": 1}, {"x": ["x", "y"]}],
    "slice": [_WINDOW, _ROW, _WINDOW | {"steps": [0]}],
    "set_value": [
        _WINDOW | {"value": "column"},
        _ROW | {"value": "y"},
        _WINDOW | {"value": 7},
        _WINDOW | {"value": "y"},
    ],
}


def written(array):
    array = np.asarray(array)
    if array.dtype.kind == "c":
        data = [str(each) for each in array.ravel().tolist()]
    else:
        numbers = array.ravel().astype("i8" if array.dtype.kind == "i" else "f8").tolist()
        data = [_NON_FINITE.get(str(each), each) for each in numbers]
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


def read(tensor):
    dtype, data = np.dtype(getattr(ml_dtypes, tensor["dtype"], tensor["dtype"])), tensor["data"]
    if isinstance(data, bytes):
        return np.frombuffer(data, dtype).reshape(tensor["shape"])
    number = {"c": complex, "i": int}.get(dtype.kind, float)
    return np.array(list(map(number, data))).astype(dtype).reshape(tensor["shape"])


def with_tensors(value, convert):
    if not isinstance(value, dict):
        return value
    if value.keys() >= {"dtype", "shape", "data"}:
        return convert(value)
    return {key: with_tensors(each, convert) for key, each in value.items()}


def ask(http, path, request, encoding="msgpack"):
    """The reply's status, and its body in the form in which it is kept."""
    if encoding == "json":
        response = http.post(path, json=request)
    else:
        body = msgpack.packb(with_tensors(request, lambda t: t | {"data": read(t).tobytes()}))
        response = http.post(path, content=body, headers={"Content-Type": "application/msgpack"})
    is_json = "json" in response.headers["Content-Type"]
    reply = response.json() if is_json else msgpack.unpackb(response.content)
    return response.status_code, with_tensors(reply, lambda tensor: written(read(tensor)))


def assert_same_reply(found, wanted):
    """Numbers may differ in their last places, and an error's `detail` may be reworded."""
    if "code" in wanted:
        assert found | {"detail": ""} == wanted | {"detail": ""}, found
    elif "data" in wanted:
        assert (found["dtype"], found["shape"]) == (wanted["dtype"], wanted["shape"])
        tolerance = _TOLERANCES.get(wanted["dtype"], 1e-12)
        found, wanted = (read(each).astype("c16") for each in (found, wanted))
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(found, wanted, tolerance, tolerance * largest)
    else:
        assert found.keys() == wanted.keys()
        for key in wanted:
            assert_same_reply(found[key], wanted[key])


def _tensor(numbers, dtype):
    array = np.array(numbers)
    return written((array * (1 + 0.25j) if "complex" in dtype else array).astype(dtype))


def _graph(op, arguments, dtype):
    """The step's value alone."""
    step = {"name": "z", "op": op, "x": "x", **arguments}
    steps = [step, {"name": "out", "op": "astype", "x": "z", "dtype": "int32"}]
    steps = steps if op in _COMPARISONS.split() else steps[:1]
    used = {name for each in step.values() for name in np.ravel(each).tolist()}
    if "mask" in used:
        steps.insert(0, {"name": "mask", "op": "not_equal", "x": "x", "y": 2})
    tensors = {"x": _X, "y": _Y, "row": [_Y], "column": [[2], [5]], "odd": [1, 2]}
    inputs = {n: _tensor(each, dtype) for n, each in tensors.items() if n in used | {"x"}}
    return {"inputs": inputs, "steps": steps, "output": steps[-1]["name"], "wrt": []}


def _graph_requests(http):
    for op, (first, *others) in _STEPS.items():
        mistakes = [first | {"x": "nothing"}, first | {"x": None}, first | {"stray": 1}]
        cases = [(first, dtype) for dtype in DTYPES] + [(n, "float64") for n in others + mistakes]
        for arguments, dtype in cases:
            request = _graph(op, arguments, dtype)
            out = ask(http, "/grad", request)[1].get("out")
            if out and "int" not in out["dtype"] + dtype:
                weights = np.arange(1, 1 + len(out["data"])).reshape(out["shape"])
                request |= {"wrt": [*request["inputs"]], "out_grad": _tensor(weights, out["dtype"])}
            yield op, "/grad", request
    total = _graph("sum", {}, "float64")
    yield "topk", "/grad", _graph("topk", {"k": 2}, "float32") | {"output": "z.indices"}
    for changes in [
        {"wrt": ["x"], "return_out": False},
        {"wrt": ["z"]},
        {"wrt": ["x"], "output": "x"},
        {"wrt": ["x"], "out_grad": [1, 2]},
        {"output": "nothing"},
        {"steps": [{"name": "z", "op": "nothing", "x": "x"}]},
        {"steps": [{"name": "x", "op": "exp", "x": "x"}]},
        {"inputs": {"x": {"ref": "gone"}}},
        {"stray": 1},
    ]:
        yield "graph", "/grad", total | changes


def _op_requests(http):
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        if path.startswith("/grad/"):
            example = operations["post"]["requestBody"]["content"]["application/json"]["example"]
            tensors = [name for name in ("x", "out_grad") if name in example]
            for dtype in DTYPES:
                yield "ops", path, example | {n: _tensor(example[n], dtype) for n in tensors}
            for changes in ({}, {"out_grad": None}, {"out_grad": [[[1]]]}, {"stray": 1}):
                yield "ops", path, example | changes
    yield "ops", "/grad/nothing", {}
    yield "ops", "/nothing", {}
    yield "ops", "/info", {}
    yield "ops", "/grad/sum", {"out_grad": 1, "x_shape": [2**40]}
    yield "ops", "/grad/topk", {"indices": [1, 1], "out_grad": [1, 2], "x_shape": [3]}
    yield "ops", "/tensors", {"dtype": "float32"}


def record(http):
    for about, path, request in [*_op_requests(http), *_graph_requests(http)]:
        status, reply = ask(http, path, request)
        yield {"about": about, "path": path, "request": request, "status": status, "reply": reply}
