"""The wire contract, spoken with plain httpx and msgpack."""

import json
import re
import socket

import httpx
import msgpack
import numpy as np
import pytest

from servers import answer_on, assert_problem, gradients, pack, post, running_server, tensor

X = np.array([3, 0, 5, 2], "float32")
SCAN = {"x": X, "out_grad": np.array([1, 2, 3, 4], "float32"), "axis": 0}
RIGHT = [1, 171, 0, 0]

ACCEPTED = {
    "keys in another order": dict(reversed(SCAN.items())),
    "dim for axis": SCAN | {"axis": None, "dim": -1},
    "the forward result": SCAN | {"out": np.zeros(4, "float16")},
    "a type string": SCAN | {"x": tensor([4], X.tobytes(), "<f4")},
    "numbers as data": SCAN | {"x": tensor([4], [3, 0, 5.0, 2])},
    "a bare list": SCAN | {"x": [3, 0, 5, 2]},
    **{
        f"a pad of {size}": SCAN | {"x": {"pad": bytes(size)} | tensor([4], X.tobytes())}
        for size in range(4)
    },
}


@pytest.mark.parametrize("arguments", ACCEPTED.values(), ids=ACCEPTED)
def test_accepted_forms(http, arguments):
    got = gradients(post(http, "cumprod", arguments))["x_grad"]
    assert (got.dtype, got.tolist()) == ("float32", RIGHT)


@pytest.mark.parametrize(
    "media_type", ["application/x-msgpack", "application/vnd.msgpack", "Application/MsgPack; v=5"]
)
def test_msgpack_media_types(http, media_type):
    assert gradients(post(http, "cumprod", SCAN, media_type))["x_grad"].tolist() == RIGHT


def test_a_chunked_body(http):
    body = pack(SCAN)
    chunks = (body[start : start + 7] for start in range(0, len(body), 7))
    assert gradients(post(http, "cumprod", chunks))["x_grad"].tolist() == RIGHT


@pytest.mark.parametrize(
    ("x", "out_grad", "reply"),
    [
        ([3, 0, 5, 2], [1, 1, 1, 1], tensor([4], [1, 48, 0, 0], "float64")),
        (5, "NaN", tensor([], ["NaN"], "float64")),
        (5, 3, tensor([], [3], "float64")),
        (tensor([2, 1], [[2], [3]], "bfloat16"), [[1], [5]], tensor([2, 1], [16, 10], "bfloat16")),
        (
            tensor([2, 1], [2, 3], "int64"),
            [[2**60 + 1], [0]],
            tensor([2, 1], [2**60 + 1, 0], "int64"),
        ),
        (tensor([0, 3], []), tensor([0, 3], []), tensor([0, 3], [])),
        (
            [[1, 1, 1]],
            [["NaN", "Infinity", "-Infinity"]],
            tensor([1, 3], ["NaN", "Infinity", "-Infinity"], "float64"),
        ),
    ],
)
def test_json_is_answered_in_json(http, x, out_grad, reply):
    response = http.post("/grad/cumprod", json={"x": x, "out_grad": out_grad, "axis": 0})
    assert response.headers["Content-Type"] == "application/json"
    assert response.json() == {"x_grad": reply}


def test_json_as_windows_saves_it(http):
    text = json.dumps({"x": [2], "out_grad": [7], "axis": 0}, indent=2).replace("\n", "\r\n")
    response = post(http, "cumprod", text.encode("utf-8-sig"), "application/json; charset=utf-8")
    assert response.json()["x_grad"]["data"] == [7]


INVALID = {
    "missing tensor": ({"x": X, "axis": 0}, "out_grad", "required"),
    "missing axis": ({"x": X, "out_grad": X}, "axis", "required"),
    "null tensor": (SCAN | {"x": None}, "x", "required"),
    "misspelt option": (SCAN | {"exclusiv": True}, "exclusiv", "did you mean exclusive"),
    "axis out of range": (SCAN | {"axis": 1}, "axis", "from -1 to 0"),
    "axis as a float": (SCAN | {"axis": 0.5}, "axis", "an integer"),
    "axis as a flag": (SCAN | {"axis": False}, "axis", "an integer"),
    "flag as text": (SCAN | {"reverse": "no"}, "reverse", "true or false"),
    "axis against dim": ({"x": [[1]], "out_grad": [[1]], "axis": 0, "dim": 1}, "dim", "synonym"),
    "shapes differ": (SCAN | {"out_grad": X[:2]}, "out_grad", "[4]"),
    "dtypes differ": (SCAN | {"out_grad": X.astype("float64")}, "out_grad", "float32"),
    "wrong forward result": (SCAN | {"out": X[:2]}, "out", "[4]"),
    "too few bytes": (SCAN | {"x": tensor([4], bytes(8))}, "x", "takes 16"),
    "negative length": (SCAN | {"x": tensor([-1], bytes(16))}, "x", "negative"),
    "size wraps to zero": (SCAN | {"x": tensor([2**32, 2**32], b"")}, "x", "0 bytes"),
    "empty but vast": (SCAN | {"x": tensor([0, 2**40, 2**40], b"")}, "x", "too large"),
    "rank 17": (SCAN | {"x": tensor([1] * 17, bytes(4))}, "x", "16"),
    "object dtype": (SCAN | {"x": tensor([4], bytes(32), "object")}, "x", "'object'"),
    "big-endian dtype": (SCAN | {"x": tensor([4], bytes(16), ">f4")}, "x", "'>f4'"),
    "bytes without a shape": (SCAN | {"x": {"dtype": "float32", "data": bytes(16)}}, "x", "shape"),
    "stray tensor key": (SCAN | {"x": tensor([4], bytes(16)) | {"order": "F"}}, "x", "order"),
    "text as data": (SCAN | {"x": tensor([4], "AAAA")}, "x", "is text"),
    "text as a tensor": (SCAN | {"x": "3,0,5,2"}, "x", "is text"),
    "ragged list": (SCAN | {"x": [[1, 2], [3]]}, "x", "ragged"),
    "null in a list": (SCAN | {"x": [1, None, 3, 4]}, "x", "None"),
    "list against its shape": (SCAN | {"x": tensor([2, 3], [[1, 2]] * 3)}, "x", "[3, 2]"),
    "empty against its shape": (SCAN | {"x": tensor([0, 5], [[], []])}, "x", "[2, 0]"),
    "fraction as an integer": (SCAN | {"x": tensor([1], [0.5], "int32")}, "x", "fraction"),
    "integer out of range": (SCAN | {"x": tensor([1], [2**31], "int32")}, "x", "out of range"),
    "half out of range": (SCAN | {"x": tensor([1], [1e6], "float16")}, "x", "out of range"),
}


@pytest.mark.parametrize(("arguments", "field", "says"), INVALID.values(), ids=INVALID)
def test_invalid_arguments(http, arguments, field, says):
    assert_problem(post(http, "cumprod", arguments), 422, "invalid_argument", field, says)


def test_json_carries_no_complex_tensors(http):
    request = {"x": tensor([1], [1], "complex64"), "out_grad": [1], "axis": 0}
    assert_problem(
        http.post("/grad/cumprod", json=request), 422, "invalid_argument", "x", "msgpack"
    )


MALFORMED = {
    "empty": (b"", "msgpack", "truncated"),
    "cut short": (pack(SCAN)[:-12], "msgpack", "truncated"),
    "trailing bytes": (pack(SCAN) + b"\0", "msgpack", "trailing"),
    "not a map": (msgpack.packb([1]), "msgpack", "one msgpack map"),
    "deep nesting": (b"\x81\xa1x" + b"\x91" * 200_000, "msgpack", "too deeply"),
    "single quotes": (b"{'x': 1}", "json", "one UTF-8 JSON map"),
    "bare NaN": (b'{"x": [NaN]}', "json", "in quotes"),
}


@pytest.mark.parametrize(("body", "kind", "says"), MALFORMED.values(), ids=MALFORMED)
def test_malformed_bodies(http, body, kind, says):
    response = post(http, "cumprod", body, f"application/{kind}")
    assert_problem(response, 400, "malformed_body", says=says)


FOREIGN = {
    "msgpack-numpy": {b"nd": True, b"type": "<f4", b"kind": b"", b"shape": [1], b"data": bytes(4)},
    "flax": msgpack.ExtType(1, msgpack.packb(([1], "float32", bytes(4)))),
    "flax, past the limit on numbers": msgpack.ExtType(1, bytes(20 * 2**20)),
    "bare bytes": bytes(4),
}


@pytest.mark.parametrize("x", FOREIGN.values(), ids=FOREIGN)
def test_another_librarys_tensor_is_shown_our_layout(http, x):
    layout = '{"dtype": "float32", "shape": [2, 3], "data": '
    assert_problem(post(http, "cumprod", SCAN | {"x": x}), 422, "invalid_argument", "x", layout)
    assert_problem(post(http, "cumprod", msgpack.packb(x)), 400, "malformed_body", says=layout)


@pytest.mark.parametrize("marker", list(b"\xc6\xc9\xdb\xdd\xdf"))
@pytest.mark.parametrize("start", [b"", b"\x81\xa1x", b"\x81\xa1x\x81\xa4data"])
def test_a_huge_declared_length(http, start, marker):
    response = post(http, "cumprod", start + bytes([marker]) + b"\xff" * 4 + b"\xa1x" * 9000)
    assert_problem(response, 400, "malformed_body")


def test_of_a_repeated_key_the_last_counts(http):
    repeats = 1_000_000
    body = b"\xdf" + (repeats + len(SCAN)).to_bytes(4) + b"\xa1x\x01" * repeats + pack(SCAN)[1:]
    assert post(http, "cumprod", body).content == post(http, "cumprod", SCAN).content


@pytest.mark.parametrize("head", [b"\xdf\x01\0\0\0", b"\x81\xa3out\xdd\x01\x80\0\0"])
def test_millions_of_values_are_refused_unread(http, head):
    response = post(http, "cumprod", head + b"\xa1x\x01" * 2**24)
    assert_problem(response, 413, "too_large", says="as bytes")


@pytest.mark.parametrize("kind", ["json", "msgpack"])
def test_long_number_lists(http, kind):
    def send(x):
        request = {"out_grad": x, "x_shape": [len(x), 1], "axis": 1}
        return (
            http.post("/grad/sum", json=request) if kind == "json" else post(http, "sum", request)
        )

    numbers = list(range(200_000))
    reply = send(numbers)
    found = reply.json()["x_grad"]["data"] if kind == "json" else gradients(reply)["x_grad"].T[0]
    assert list(found) == numbers
    assert_problem(send([*numbers, "many"]), 422, "invalid_argument", "out_grad", "'many'")


def test_heads_that_cannot_be_served(server):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as tunnel:
        tunnel.sendall(b"CONNECT test:80 HTTP/1.1\r\nHost: test\r\n\r\n")
        assert answer_on(tunnel).status_code == 400
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as endless:
        endless.sendall(b"GET / HTTP/1.1\r\nCookie: " + b"a" * 70_000)
        assert "head may have" in answer_on(endless).text


def test_other_refusals(http):
    assert_problem(post(http, "cumsun", SCAN), 404, "unknown_op", says="cumprod")
    assert_problem(post(http, "cumprod", SCAN, "text/plain"), 415, "unsupported_media_type")
    assert_problem(http.post("/grad/cumprod", content=b"{}"), 415, "unsupported_media_type")
    assert_problem(http.get("/grad/cumprod"), 405, "method_not_allowed", says="use POST")
    assert_problem(post(http, "cumprod?reverse=true", SCAN), 422, "invalid_argument", says="URL")
    zipped = post(http, "cumprod", SCAN, **{"Content-Encoding": "gzip"})
    assert_problem(zipped, 415, "unsupported_media_type", says="gzip")
    assert_problem(http.get("/nowhere"), 404, "not_found", says="/docs")


@pytest.mark.parametrize("arguments", [SCAN, {}])
def test_replies_carry_an_id_and_timing(http, arguments):
    response = post(http, "cumprod", arguments, **{"X-Request-ID": "job 7 %s"})
    assert response.headers["X-Request-ID"] == "job 7 %s"
    assert re.fullmatch(r"(\w+;dur=[\d.]+, )*total;dur=[\d.]+", response.headers["Server-Timing"])
    assert len({post(http, "cumprod", arguments).headers["X-Request-ID"] for _ in range(3)}) == 3


def test_size_limits():
    flags = ["--max-request-bytes=40000", "--max-reply-bytes=10000", "--max-json-bytes=1000"]
    with (
        running_server("--device=cpu", *flags) as server,
        httpx.Client(base_url=server.url) as http,
    ):

        def scan(x):
            return {"x": x, "out_grad": x, "axis": 0}

        large = pack(scan(np.ones(6000, "float32")))
        assert_problem(post(http, "cumprod", large), 413, "too_large", says="40,000")
        assert_problem(post(http, "cumprod", iter([large])), 413, "too_large", says="40,000")
        too_much_reply = post(http, "cumprod", scan(np.ones(2501, "float32")))
        assert_problem(too_much_reply, 413, "too_large", says="10,000")
        assert_problem(
            post(http, "cumprod", scan([1] * 600)), 413, "too_large", "out_grad", "bytes"
        )
        assert_problem(
            http.post("/grad/cumprod", json=scan([1] * 600)), 413, "too_large", says="JSON"
        )
        assert_problem(
            http.post("/grad/cumprod", json=scan([1] * 126)), 413, "too_large", says="125"
        )
        http.timeout = 120
        fits = gradients(post(http, "cumprod", scan(np.ones(2500, "float32"))))
        assert fits["x_grad"].tolist() == list(range(2500, 0, -1))
