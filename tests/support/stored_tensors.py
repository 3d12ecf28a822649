"""Reads a data folder as the manual describes it, and puts tensors, with none of our own code."""

import json
from hashlib import sha256

import ml_dtypes
import numpy as np

PART = 8 * 2**20


def hash_of(*lines):
    return sha256("\n".join(lines).encode()).hexdigest()[:32]


def folder_of(data, name):
    return data / "tensors" / hash_of(name)


def file_of(data, name, suffix=".npy"):
    folder = folder_of(data, name)
    return folder / (json.loads((folder / "record.json").read_text())["version"] + suffix)


def checksums_of(array):
    data = array.tobytes()
    return [sha256(data[at : at + PART]).hexdigest() for at in range(0, len(data), PART)]


def read_stored(data, name):
    """Returns the array and its record, after checking every hash."""
    record = json.loads((folder_of(data, name) / "record.json").read_text())
    array, listed = np.load(file_of(data, name)), file_of(data, name, ".sha256").read_bytes()
    assert listed.decode().split() == checksums_of(array)
    assert sha256(listed).hexdigest() == record["checksum"]
    shape, shared = ",".join(map(str, array.shape)), json.dumps(record["shared"])
    assert record["version"] == hash_of(name, record["dtype"], shape, record["checksum"])
    assert record["seal"] == hash_of(record["version"], record["owner"], shared)
    array = array.view(ml_dtypes.bfloat16) if record["dtype"] == "bfloat16" else array
    assert [record[key] for key in ("name", "dtype", "shape")] == [
        *(name, array.dtype.name, list(array.shape))
    ]
    return array, record


def leftovers(data):
    """Returns all that is in the folder beside each name's three files, and the two locks."""
    wanted = {
        data / name
        for name in ("gradserve.lock", "gradserve.servers", "tensors", "trash", "uploads")
    }
    for path in data.glob("tensors/*/record.json"):
        version = json.loads(path.read_text())["version"]
        wanted |= {path, path.parent, *(path.with_name(version + s) for s in (".npy", ".sha256"))}
    return sorted(set(data.rglob("*")) - wanted)


def announce(http, name, array, **more):
    """Sends the request that begins an upload, and that ends it once all parts have come."""
    type = {"dtype": array.dtype.name, "shape": array.shape}
    request = {"name": name, **type, "checksums": checksums_of(array)}
    return http.post("/names/put", json=request | more)


def send_part(http, ref, array, number):
    part = array.tobytes()[number * PART : (number + 1) * PART]
    return http.put(f"/tensors/{ref}/{number}", content=part)
