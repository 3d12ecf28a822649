"""Reads a program's inputs in one step, if they are in the form that the clients send.

Reading field by field, as a good error needs, would take a tenth of a small call.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, Raw

from gradserve_compiler.reading.requests import INPUTS
from gradserve_core.dtypes import MAX_RANK, SPELLINGS, TensorType
from gradserve_kernels.runtime.job import Array
from gradserve_service.codec.encodings import UNMEASURED_BYTES, Encoding, Msgpack
from gradserve_service.codec.fields import ABSENT, UNREADABLE


class _Tensor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    dtype: str = ""
    shape: tuple[int, ...] | msgspec.UnsetType = UNSET
    data: memoryview | msgspec.UnsetType = UNSET
    pad: Raw = ABSENT
    ref: str | msgspec.UnsetType = UNSET


class _Call(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    inputs: dict[str, _Tensor]
    keep: bool | tuple[str, ...] = False
    donate: tuple[str, ...] = ()


_decode = msgspec.msgpack.Decoder(_Call).decode
_decode_inputs = msgspec.msgpack.Decoder(dict[str, _Tensor]).decode


def read_plain_call(
    body: memoryview,
    encoding: Encoding,
    types: Mapping[str, TensorType],
    find: Callable[[str, str], Array],
) -> tuple[dict[str, Array], list[str], bool | tuple[str, ...], Sequence[str]] | None:
    """Returns the inputs by field, the fields that are not resident, `keep` and `donate`.

    It returns None unless each input is bytes or a bare ref, of the type that `types` has for it.
    """
    if type(encoding) is not Msgpack or encoding.has_more_plain_bytes(body, UNMEASURED_BYTES):
        return None
    try:
        call = _decode(body)
    except UNREADABLE:
        return None
    if call.inputs.keys() != types.keys():
        return None
    tensors, uploads = {}, []
    for name, (shape, dtype) in types.items():
        given, field = call.inputs[name], INPUTS + name
        if given.ref is not UNSET:
            array = _resident(given, field, find)
            if array is None or array.shape != shape or array.dtype != dtype:
                return None
        elif given.shape == shape and (array := _view(given)) is not None and array.dtype == dtype:
            uploads.append(field)
        else:
            return None
        tensors[field] = array
    return tensors, uploads, call.keep, call.donate


def read_plain_inputs(
    raw: Raw, encoding: Encoding, most: int, find: Callable[[str, str], Array]
) -> dict[str, Array] | None:
    """Returns the inputs by name, or None unless each is bytes or a bare ref."""
    if type(encoding) is not Msgpack or len(raw) > UNMEASURED_BYTES:
        return None
    try:
        inputs = _decode_inputs(raw)
    except UNREADABLE:
        return None
    if encoding.least_entries(raw) > most:
        return None
    arrays = {}
    for name, given in inputs.items():
        if given.ref is not UNSET:
            array = _resident(given, INPUTS + name, find)
        else:
            # An empty tensor's size does not bound its lengths, so it is left to the full checks.
            shape = given.shape
            is_usual = shape is not UNSET and len(shape) <= MAX_RANK and min(shape, default=1) > 0
            array = _view(given) if is_usual else None
        if array is None:
            return None
        arrays[name] = array
    return arrays


def _resident(given: Any, field: str, find: Callable[[str, str], Array]) -> Array:
    is_bare = not given.dtype and given.shape is given.data is UNSET
    return find(given.ref, field) if is_bare else None


def _view(given: Any) -> Array:
    """Returns None unless the bytes fill the shape, which must have been checked."""
    if given.data is UNSET or (dtype := SPELLINGS.get(given.dtype)) is None:
        return None
    is_filled = len(given.data) == math.prod(given.shape) * dtype.itemsize
    return np.ndarray(given.shape, dtype, given.data) if is_filled else None
