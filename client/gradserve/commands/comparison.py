"""How far a gradient is from the exact one, in units of the last place."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


def widened(array: NDArray[Any]) -> NDArray[Any]:
    """Exactly the same numbers, in which the reference keeps far more places than are judged."""
    kinds = {"f": "f8", "V": "f8", "c": "c16"}
    return array.astype(kinds.get(array.dtype.kind, array.dtype), copy=False)


def ulps(theirs: NDArray[Any], exact: NDArray[Any], atol: float) -> NDArray[np.float64]:
    """Each element's error, in the spacing of their dtype at the exact value. 0 within `atol`."""
    theirs, exact = np.atleast_1d(theirs.astype(theirs.dtype.newbyteorder("=")), exact)
    with np.errstate(all="ignore"):
        if theirs.dtype.kind == "i":
            error = np.where(theirs == exact, 0, np.abs(theirs.astype("f8") - exact).clip(1))
            return np.where(error <= atol, 0.0, error)
        limits = ml_dtypes.finfo(theirs.dtype)  # type: ignore[no-untyped-call]
        wide, rounded = widened(theirs), exact.astype(theirs.dtype)
        size = np.maximum(np.abs(exact), float(limits.smallest_normal))
        spacing = np.ldexp(1.0, np.frexp(size)[1] - 1 - limits.nmant)
        error = np.abs(wide - exact)
        error = np.where(
            error <= atol, 0, np.nan_to_num(error / spacing, nan=np.inf, posinf=np.inf)
        )
        is_same_special = (np.isinf(wide) & (theirs == rounded)) | (
            np.isnan(wide) & np.isnan(exact)
        )
    return np.where(is_same_special, 0.0, error)


def report(
    name: str,
    theirs: NDArray[Any],
    exact: NDArray[Any],
    errors: NDArray[Any],
    most: float,
    shown: int,
) -> Iterator[str]:
    flat, past = errors.reshape(-1), int((errors > most).sum())
    verdict = f"{past:,} of {flat.size:,} past" if past else f"all {flat.size:,} within"
    yield f"{name} {theirs.dtype.name}{list(theirs.shape)}: {verdict} {most:g} ulps"
    if not flat.any():
        return
    yield f"  worst {flat.max():.3g} ulps, median {np.median(flat):.3g}"
    worst = np.argpartition(flat, -min(shown, flat.size))[::-1][:shown]
    for at in sorted(worst, key=lambda at: (-flat[at], at)):
        place = tuple(int(n) for n in np.unravel_index(at, theirs.shape))
        if flat[at]:
            values = f"yours {widened(np.asarray(theirs[place])):.9g}, exact {exact[place]:.9g}"
            yield f"  {list(place)}: {values}, {flat[at]:.3g} ulps"
