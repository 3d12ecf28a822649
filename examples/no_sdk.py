"""The protocol from Python with only `pip install msgpack httpx`: `python no_sdk.py [URL]`."""

import struct
import sys

import httpx
import msgpack


def tensor(numbers):
    data = struct.pack(f"<{len(numbers)}f", *numbers)
    return {"dtype": "float32", "shape": [len(numbers)], "data": data}


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
request = {"x": tensor([3, 0, 5, 2]), "out_grad": tensor([1, 2, 3, 4]), "axis": 0}
response = httpx.post(
    f"{url}/grad/cumprod",
    content=msgpack.packb(request),
    headers={"Content-Type": "application/msgpack"},
)
if response.is_error:
    sys.exit(response.json()["detail"])
x_grad = msgpack.unpackb(response.content)["x_grad"]
print(*struct.unpack(f"<{x_grad['shape'][0]}f", x_grad["data"]))
