"""Moves tensors to and from a server: whole if they can be, and otherwise in parts."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradserve.http.calls import Call, Dialogue, Parts, unique_id
from gradserve.http.wire import Body, RawBody
from gradserve_core.dtypes import NAMES, TensorType
from gradserve_core.errors import GradserveError, TooLargeError, TransportError, UnknownRefError
from gradserve_core.parts import PART_BYTES, part_count, part_of

# A server takes and sends this much at once, unless it was told otherwise.
MOST_WHOLE_BYTES = 2**31
# A named tensor's upload starts again if a server that restarts has dropped it, this many times.
MOST_UPLOADS = 16
# A larger tensor takes long to checksum, so the server is first asked whether it would refuse it.
MOST_UNASKED_BYTES = 8 * PART_BYTES


def post(path: str, request: Any, session: str = "", is_once: bool = False) -> Call:
    """With `is_once` the call takes effect once, however often it is tried."""
    return Call("POST", path, Body(request), {}, dict, session, unique_id() if is_once else "")


def uploading(tensor: Any, session: str, explain: Callable[[str], str]) -> Dialogue:
    """Gives the description of a new unnamed tensor."""
    if tensor.nbytes < MOST_WHOLE_BYTES or not isinstance(tensor, np.ndarray):
        try:
            call = post("tensors", _native(tensor), session, is_once=True)
            return (yield call._replace(explain_ref=explain))
        except TooLargeError:
            if not isinstance(tensor, np.ndarray):
                raise
    described = yield post("tensors/begin", _type_of(tensor), session, is_once=True)
    ref = described["ref"]
    try:
        yield _sending(tensor, ref, range(part_count(tensor.nbytes)), session, "tensor")
    except (TransportError, GeneratorExit):
        raise
    except BaseException:
        # After Ctrl-C the caller has no handle by which to free the unfinished tensor.
        with suppress(GradserveError):
            yield post("tensors/free", {"refs": [ref]}, session)
        raise
    return described


def uploading_named(array: NDArray[Any], name: str, shared: bool) -> Dialogue:
    """Gives the named tensor's description. The server asks only for the parts that it lacks."""
    # One session keeps an upload on one replica of a cluster, for as long as that lives.
    request, session = {"name": name, **_type_of(array), "shared": shared}, unique_id()
    if array.nbytes > MOST_UNASKED_BYTES:
        yield post("names/put", request | {"dry_run": True}, session)
    checksums = request["checksums"] = [""] * part_count(array.nbytes)

    def checksum(number: int) -> None:
        checksums[number] = sha256(_bytes_of(array, number)).hexdigest()

    yield Parts(f"checksum {name}", array.nbytes, range(len(checksums)), checksum)
    for _ in range(MOST_UPLOADS):
        described = yield post("names/put", request, session)
        if not described["missing"]:
            return described
        with suppress(UnknownRefError):
            yield _sending(array, described["ref"], described["missing"], session, name)
    detail = f"the server dropped the upload of {name!r} {MOST_UPLOADS} times"
    raise UnknownRefError(f"{detail}. In a cluster, all replicas must share one --data-dir")


def downloading(
    ref: str,
    name: str | None,
    type: TensorType,
    into: NDArray[Any] | None,
    session: str,
    explain: Callable[[str], str],
) -> Dialogue:
    """A named tensor always comes in parts, which the server reads from its disk."""
    get = partial(Call, "GET", session=session, pick=np.asarray, explain_ref=explain)
    if type.nbytes <= (0 if name else MOST_WHOLE_BYTES):
        with suppress(TooLargeError):
            array = yield get(f"tensors/{ref}", into={} if into is None else {"": into})
            return array if into is None else into
    array = np.empty(*type) if into is None else into

    def call_for(number: int) -> Call:
        part = {"": part_of(np.asarray(array), number)}
        return get(f"tensors/{ref}/{number}", into=part, is_part=True)

    yield Parts(f"get {name or 'tensor'}", type.nbytes, range(part_count(type.nbytes)), call_for)
    return array


def _sending(
    array: NDArray[Any], ref: str, numbers: Iterable[int], session: str, title: str
) -> Parts:
    def call_for(number: int) -> Call:
        body = RawBody(_bytes_of(array, number))
        return Call("PUT", f"tensors/{ref}/{number}", body, session=session, is_part=True)

    return Parts(f"put {title}", array.nbytes, list(numbers), call_for)


def _type_of(array: NDArray[Any]) -> dict[str, Any]:
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return {"dtype": NAMES[dtype], "shape": array.shape}


def _native(array: Any) -> Any:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _bytes_of(array: NDArray[Any], number: int) -> memoryview:
    """Returns a part. If the array is in another order, only about that much of it is copied."""
    count = PART_BYTES // array.itemsize
    flat = _elements(array, number * count, min(array.size, (number + 1) * count))
    return memoryview(_native(flat).view(np.uint8))


def _elements(array: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
    """Does what `array.flat[start:stop]` does, which would copy one element at a time."""
    if array.flags.c_contiguous:
        return array.reshape(-1)[start:stop]
    row = array.size // len(array)
    first, end = start // row, -(-stop // row)
    if row <= stop - start:
        skipped = first * row
        return np.ascontiguousarray(array[first:end]).reshape(-1)[start - skipped : stop - skipped]
    spans = [(n, max(0, start - n * row), min(row, stop - n * row)) for n in range(first, end)]
    return np.concatenate([_elements(array[n], *span) for n, *span in spans])
