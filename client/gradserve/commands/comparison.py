"""Measures how far a gradient is from the exact one, in units in the last place (ulps)."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# By default this many ulps pass even where the error bound is tighter, as for 16-bit dtypes.
USUAL_ULPS = 4


def widened(array: NDArray[Any]) -> NDArray[Any]:
    """Converts floats exactly to float64 or complex128, the precision of the reference."""
    kinds = {"f": "f8", "V": "f8", "c": "c16"}
    return array.astype(kinds.get(array.dtype.kind, array.dtype), copy=False)


def ulps(theirs: NDArray[Any], exact: NDArray[Any], atol: float) -> NDArray[np.float64]:
    """Returns each element's error in ulps of its dtype at the exact value, or 0 within `atol`."""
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


class Comparison:
    """An element passes if it is within `most` ulps, or within `bound` where there is one."""

    def __init__(
        self,
        theirs: NDArray[Any],
        exact: NDArray[Any],
        atol: float,
        most: float,
        bound: NDArray[Any] | None,
    ) -> None:
        self._theirs, self._exact = theirs, exact
        self._errors = ulps(theirs, exact, atol).reshape(-1)
        self.is_past, self._tolerance = self._errors > most, f"{most:g} ulps"
        if bound is not None and self.is_past.any():
            with np.errstate(all="ignore"):
                is_within = (np.abs(widened(theirs) - exact) <= bound) & np.isfinite(bound)
            self.is_past &= ~is_within.reshape(-1)
            self._tolerance = "the error bound"

    def report(self, name: str, shown: int) -> Iterator[str]:
        theirs, errors, past = self._theirs, self._errors, int(self.is_past.sum())
        verdict = f"{past:,} of {errors.size:,} past" if past else f"all {errors.size:,} within"
        yield f"{name} {theirs.dtype.name}{list(theirs.shape)}: {verdict} {self._tolerance}"
        if not errors.any():
            return
        yield f"  worst {errors.max():.3g} ulps, median {np.median(errors):.3g}"
        # A sum that cancels can be many ulps off and still pass, so failures are listed first.
        for among in (self.is_past, ~self.is_past):
            places = np.flatnonzero(among & (errors > 0))
            for at in places[np.argsort(-errors[places], stable=True)[:shown]]:
                place = tuple(int(n) for n in np.unravel_index(at, theirs.shape))
                yours, exact = widened(np.asarray(theirs[place])), self._exact[place]
                values = f"yours {yours:.9g}, exact {exact:.9g}"
                yield f"  {list(place)}: {values}, {errors[at]:.3g} ulps"
            shown = max(0, shown - len(places))
