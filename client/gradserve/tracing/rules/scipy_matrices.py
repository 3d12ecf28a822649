"""scipy.linalg's special matrices and its matrix exponential, as steps."""

import math
from typing import Any

import numpy as np

from gradserve.tracing.rules import linalg, norms
from gradserve.tracing.rules.products import conjugated, in_dtype, reshaped
from gradserve.tracing.steps import lift, rule_for
from gradserve.tracing.values import Traced
from gradserve_core.dtypes import promote
from gradserve_core.errors import TraceError

# These are the coefficients of exp's Padé approximant of degree 13. It is right to float64's
# rounding for a matrix whose powers grow no faster than those of PADE_REACH.
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
PADE_REACH = 4.25
# A trace has a fixed length, so it has this many squarings, of which a matrix uses what it needs.
SQUARINGS = 32


@rule_for("scipy.linalg.block_diag")
def _block_diag(*arrs: Any) -> Any:
    blocks = [reshaped(x, (1,) * (2 - x.ndim) + x.shape) for x in map(lift, arrs)]
    stack = np.broadcast_shapes(*(x.shape[:-2] for x in blocks))
    sides = [sum(x.shape[axis] for x in blocks) for axis in (-2, -1)]
    zero = lift(np.zeros((), promote(*(x.dtype for x in blocks))))
    result: Any = np.broadcast_to(zero, (*stack, *sides)).copy()
    row = column = 0
    for x in blocks:
        rows, columns = x.shape[-2:]
        result[..., row : row + rows, column : column + columns] = x
        row, column = row + rows, column + columns
    return result


@rule_for("scipy.linalg.toeplitz")
def _toeplitz(c: Any, r: Any = None) -> Any:
    c = lift(c)
    r = conjugated(c) if r is None else lift(r)
    if max(c.ndim, r.ndim) > 1:
        raise TraceError("scipy.linalg.toeplitz can be traced only for vectors; use vmap or ravel")
    c, r = reshaped(c, [c.size]), reshaped(r, [r.size])
    places = lift(np.arange(c.size)[::-1])[:, None] + np.arange(r.size)
    return np.concatenate([c[::-1], r[1:]])[places]


@rule_for("scipy.linalg.expm")
def _expm(A: Any) -> Traced:  # noqa: N803
    """Scales and squares, by the sizes of the matrix's powers, as Al-Mohy and Higham do."""
    x = linalg.matrices("scipy.linalg.expm", A)
    a = linalg.in_double(x)
    fourth = (second := a @ a) @ second
    powers = {0: linalg.identity(x.shape[-1], a.dtype), 2: second, 4: fourth, 6: fourth @ second}
    growth = np.maximum(*(norms.norm(powers[k], 1, (-2, -1), True) ** (1 / k) for k in (4, 6)))
    halvings = np.ceil(np.log2(np.maximum(growth / PADE_REACH, 1)))
    scale = np.where(halvings <= SQUARINGS, 0.5**halvings, math.nan)
    scaled = {k: each * scale**k for k, each in powers.items()}

    def every_other_term(first: int) -> Any:
        low = sum(_PADE[first + k] * scaled[k] for k in (0, 2, 4, 6))
        return low + scaled[6] @ sum(_PADE[first + 6 + k] * scaled[k] for k in (2, 4, 6))

    even, odd = every_other_term(0), (a * scale) @ every_other_term(1)
    result: Any = linalg.solve(even - odd, even + odd)
    for turn in range(SQUARINGS):
        result = np.where(turn < halvings, result @ result, result)
    return in_dtype(result, linalg.floating_dtype(x))
