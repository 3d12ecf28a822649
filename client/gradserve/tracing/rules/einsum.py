"""np.einsum and np.linalg.multi_dot, as matrix products in the order that opt_einsum plans."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradserve.tracing.rules.products import in_dtype, matmul, permuted, reshaped
from gradserve.tracing.steps import lift, rule_for
from gradserve.tracing.values import Traced
from gradserve_core.dtypes import BFLOAT16, DType, promote, tangent_dtype
from gradserve_core.errors import TraceError


class _Term(NamedTuple):
    """A tensor with an index for each axis.

    An index is a number: a letter's code, or the place from the end of an axis under an ellipsis,
    which is negative.
    """

    tensor: Traced
    indices: Sequence[int]

    def arranged(self, *groups: Sequence[int]) -> Traced:
        """With one axis for each group of indices."""
        axes = [[self.indices.index(index) for index in group] for group in groups]
        shape = [math.prod(self.tensor.shape[axis] for axis in group) for group in axes]
        return reshaped(permuted(self.tensor, [axis for group in axes for axis in group]), shape)


@rule_for(np.einsum)
def _einsum(
    *operands: Any,
    optimize: Any = False,
    dtype: Any = None,
    order: str = "K",
    casting: Any = "safe",
) -> Any:
    """The order of the products is always planned, whatever `optimize` says."""
    if order not in ("K", "C"):
        raise TraceError(f"np.einsum cannot be traced with order={order!r}; leave it out")
    given = list(operands)
    places = range(1, len(given)) if isinstance(given[0], str) else range(0, len(given) - 1, 2)
    tensors = [lift(given[place]) for place in places]
    # NumPy checks the subscripts and the casts, on one element of each operand.
    for place, x in zip(places, tensors, strict=True):
        given[place] = np.zeros((1,) * x.ndim, "f2" if x.dtype == BFLOAT16 else x.dtype)
    np.einsum(*given, dtype=dtype, casting=casting)
    dtype = promote(*(x.dtype for x in tensors)) if dtype is None else np.dtype(dtype)
    inputs, output = _indices(operands, [x.ndim for x in tensors])
    terms = [
        _diagonals(_Term(in_dtype(x, dtype), indices))
        for x, indices in zip(tensors, inputs, strict=True)
    ]
    if len(terms) == 1 and len(output) == len(terms[0].indices) > 0:
        # This is a view, as in NumPy.
        return np.transpose(terms[0].tensor, [terms[0].indices.index(each) for each in output])
    return _contracted(terms, output, dtype)


def _indices(operands: Sequence[Any], ranks: Sequence[int]) -> tuple[list[list[int]], list[int]]:
    """Those of each operand and of the result, from either of einsum's forms."""
    if isinstance(operands[0], str):
        left, arrow, right = operands[0].replace(" ", "").replace("...", ".").partition("->")
        texts = [*left.split(","), *([right] if arrow else [])]
        lists: list[Any] = [[... if x == "." else ord(x) for x in text] for text in texts]
    else:
        lists = [*operands[1::2], *operands[len(ranks) * 2 :]]

    def expanded(listed: Any, count: int) -> list[int]:
        return [n for x in listed for n in (range(-count, 0) if x is ... else [int(x)])]

    inputs = [expanded(x, rank - len(x) + 1) for x, rank in zip(lists, ranks, strict=False)]
    uses = Counter(index for indices in inputs for index in indices)
    if len(lists) > len(ranks):
        return inputs, expanded(lists[-1], sum(index < 0 for index in uses))
    return inputs, sorted(index for index, count in uses.items() if count == 1 or index < 0)


def _diagonals(term: _Term) -> _Term:
    """Leaves one axis for an index that is repeated."""
    x: Any = term.tensor
    indices = list(term.indices)
    while repeated := [index for index in indices if indices.count(index) > 1]:
        first = indices.index(repeated[0])
        second = indices.index(repeated[0], first + 1)
        if x.shape[first] != x.shape[second]:
            raise ValueError(f"an index is repeated on axes of unequal lengths, in shape {x.shape}")
        x = np.diagonal(x, 0, first, second)
        indices = [*(n for at, n in enumerate(indices) if at not in (first, second)), repeated[0]]
    return _Term(x, indices)


def _contracted(terms: Sequence[_Term], output: Sequence[int], dtype: DType) -> Traced:
    sizes: dict[int, int] = {}
    for x, indices in terms:
        for index, size in zip(indices, x.shape, strict=True):
            if size != 1 and sizes.setdefault(index, size) != size:
                shapes = ", ".join(str(each.tensor.shape) for each in terms)
                raise ValueError(f"an index has lengths {sizes[index]} and {size}, in {shapes}")
    # Axes of length 1 are dropped, which is how they broadcast. 16 bits are rounded only once.
    left = [_squeezed(_Term(in_dtype(x, tangent_dtype(dtype)), indices)) for x, indices in terms]
    kept = [index for index in output if index in sizes]
    for places in _path(left, kept, sizes):
        chosen = [left[place] for place in sorted(places)]
        left = [term for place, term in enumerate(left) if place not in places]
        while len(chosen) > 1:
            needed = {*kept, *(index for term in (*left, *chosen[2:]) for index in term.indices)}
            chosen[:2] = [_product(chosen[0], chosen[1], needed, sizes)]
        left += chosen
    result = _summed(left[0], set(kept)).arranged(*([index] for index in kept))
    return reshaped(in_dtype(result, dtype), [sizes.get(index, 1) for index in output])


def _path(terms: Sequence[_Term], output: Sequence[int], sizes: Mapping[int, int]) -> Any:
    """The places of the terms to multiply in each turn. Their product goes to the end."""
    if len(terms) <= 2:
        return [range(len(terms))]
    # It is imported late, since most programs never need it.
    from opt_einsum.paths import auto

    lengths = {index: max(size, 1) for index, size in sizes.items()}
    return auto([set(term.indices) for term in terms], set(output), lengths)


def _squeezed(term: _Term) -> _Term:
    x, indices = term
    axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    return _Term(reshaped(x, [x.shape[axis] for axis in axes]), [indices[axis] for axis in axes])


def _summed(term: _Term, needed: set[int]) -> _Term:
    x, indices = term
    if axes := tuple(axis for axis, index in enumerate(indices) if index not in needed):
        # Unlike np.sum, einsum keeps a mask's or a small integer's dtype.
        x = in_dtype(np.sum(x, axes), x.dtype)
    return _Term(x, [index for index in indices if index in needed])


def _product(a: _Term, b: _Term, needed: set[int], sizes: Mapping[int, int]) -> _Term:
    a, b = _summed(a, {*needed, *b.indices}), _summed(b, {*needed, *a.indices})
    stack = [index for index in a.indices if index in b.indices and index in needed]
    inner = [index for index in a.indices if index not in needed]
    rows = [index for index in a.indices if index not in b.indices]
    columns = [index for index in b.indices if index not in a.indices]
    if not inner or (stack and not rows and not columns):
        # BLAS gains nothing where nothing is summed, or where no element is used twice.
        indices = list(a.indices if len(rows) >= len(columns) else b.indices)
        indices += [index for index in (*rows, *columns) if index not in indices]
        x, y = (each.arranged(*([n] * (n in each.indices) for n in indices)) for each in (a, b))
        return _summed(_Term(x * y, indices), needed)
    product = matmul(a.arranged(stack, rows, inner), b.arranged(stack, inner, columns))
    indices = [*stack, *rows, *columns]
    return _Term(reshaped(product, [sizes[index] for index in indices]), indices)


@rule_for(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    if len(tensors := [lift(each) for each in arrays]) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(tensors) == 2:
        return np.dot(*arrays)
    first, *middle, last = tensors
    if any(x.ndim != 2 for x in middle) or not {first.ndim, last.ndim} <= {1, 2}:
        raise np.linalg.LinAlgError("np.linalg.multi_dot takes matrices, and vectors at the ends")
    if [x.shape[-1] for x in tensors[:-1]] != [x.shape[0] for x in tensors[1:]]:
        raise ValueError(f"shapes {', '.join(str(x.shape) for x in tensors)} are not aligned")
    dtype, end = promote(*(x.dtype for x in tensors)), len(tensors)
    output = [0] * (first.ndim - 1) + [end] * (last.ndim - 1)
    terms = [
        _Term(in_dtype(x, dtype), [n for n in (at, at + 1) if 0 < n < end or n in output])
        for at, x in enumerate(tensors)
    ]
    return _contracted(terms, output, dtype)
