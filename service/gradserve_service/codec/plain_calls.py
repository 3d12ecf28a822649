"""Reads a prepared program's call in one step, if it is in the form that the clients send.

Reading field by field, as a good error needs, would take a tenth of a small call.
"""

from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
from msgspec import Raw

from gradserve_compiler.reading.requests import INPUTS
from gradserve_core.dtypes import SPELLINGS, TensorType
from gradserve_kernels.runtime.job import Array
from gradserve_service.codec.encodings import LIGHT_BYTES, Encoding, Msgpack
from gradserve_service.codec.fields import ABSENT, UNREADABLE

# A call of a thousand resident tensors has this many bytes beside its tensors' elements.
MOST_PLAIN_BYTES = 16 * LIGHT_BYTES


class _Tensor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    dtype: str = ""
    shape: tuple[int, ...] | msgspec.UnsetType = msgspec.UNSET
    data: memoryview | msgspec.UnsetType = msgspec.UNSET
    pad: Raw = ABSENT
    ref: str | msgspec.UnsetType = msgspec.UNSET


class _Call(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    inputs: dict[str, _Tensor]
    keep: bool | tuple[str, ...] = False
    donate: tuple[str, ...] = ()


_decode = msgspec.msgpack.Decoder(_Call).decode


def read_plain_call(
    body: memoryview,
    encoding: Encoding,
    types: Mapping[str, TensorType],
    find: Callable[[str, str], Array],
) -> tuple[dict[str, Array], list[str], bool | tuple[str, ...], Sequence[str]] | None:
    """Returns the inputs by field, the fields that are not resident, `keep` and `donate`.

    It returns None unless each input is bytes or a bare ref, of the type that `types` has for it.
    """
    if type(encoding) is not Msgpack or encoding.has_more_plain_bytes(body, MOST_PLAIN_BYTES):
        return None
    try:
        call = _decode(body)
    except UNREADABLE:
        return None
    if call.inputs.keys() != types.keys():
        return None
    tensors, uploads = {}, []
    for name, wanted in types.items():
        given, field = call.inputs[name], INPUTS + name
        if given.ref is not msgspec.UNSET:
            if given.dtype or not (given.shape is given.data is msgspec.UNSET):
                return None
            tensors[field] = array = find(given.ref, field)
            if (array.shape, array.dtype) != wanted:
                return None
        elif (
            given.data is msgspec.UNSET
            or given.dtype not in SPELLINGS
            or (given.shape, SPELLINGS[given.dtype]) != wanted
            or len(given.data) != wanted.nbytes
        ):
            return None
        else:
            tensors[field] = np.ndarray(wanted.shape, wanted.dtype, given.data)
            uploads.append(field)
    return tensors, uploads, call.keep, call.donate
