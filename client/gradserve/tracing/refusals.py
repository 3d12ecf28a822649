"""Words the errors of a trace: what the user called, and what to write in its place."""

import re
import sys
from collections.abc import Container

from gradserve.tracing.callers import find_caller
from gradserve.tracing.labels import check_numbers

IMPORT = "write `import gradserve.numpy as np` in place of `import numpy as np`"
MAKE_INSIDE = f"{IMPORT}, and make the array inside the traced function, or copy it with np.array"
_SHAPE = "its result's shape would depend on traced data"
_MASK = f"{_SHAPE}; keep the shape, and pick with np.where(mask, x, 0)"
_DRAW = (
    "draw plain noise and then shift and scale it, as in mu + sigma * rng.standard_normal(n), "
    "or use gradserve.functions.normal or uniform"
)
_LOOP = "write the steps as a Python loop, or with gradserve.functions.scan"
_INCOMPLETE = (
    "the incomplete gamma and beta functions are not supported; "
    "integrate the density over fixed nodes, as with scipy.integrate.simpson"
)
# By a pattern for the whole name of a function that has no rule. The first that fits is used.
_WAYS_ROUND = {
    r"np\.unique\w*|np\.(union|intersect|setdiff|setxor)1d": (
        f"{_SHAPE}; call it on plain data, or use np.sort, or np.bincount with minlength"
    ),
    r"np\.(nonzero|flatnonzero|argwhere|trim_zeros|place)": _MASK,
    r".*\.(fft|fftpack)\..*|.*\.fftconvolve": (
        "FFTs are not supported; use np.convolve, or multiply by the transform's matrix"
    ),
    r"scipy\.sparse\..*": (
        "sparse matrices are not supported; use .toarray(), or index arrays with np.add.at"
    ),
    r"np\.histogram\w*": "use np.searchsorted, and np.bincount with minlength",
    r".*\.linalg\.eig(vals)?": "for a symmetric matrix, use np.linalg.eigh or eigvalsh",
    r"np\.(poly1d|polymul|polynomial\b.*)": (
        "keep the coefficients in an array, highest power first, "
        "and use np.polyval, np.polyfit, np.polyder or np.convolve"
    ),
    r"np\.(vectorize|frompyfunc)": "call the function on whole arrays, or use gradserve.vmap",
    r"np\.array_equiv": "use np.all(a == b)",
    r"np\.(testing\..*|save\w*)": (
        "it needs the elements; return the value from the traced function, and use it there"
    ),
    r"np\.(zeros|ones|empty|eye|identity|tri)": f"{_SHAPE}; pass plain integers",
    r"np\.apply_along_axis": "use gradserve.vmap",
    r"np\.(fromiter|bmat|asmatrix|matrix|require|asarray_chkfinite)": "use np.array or np.block",
    r"np\.arange": f"{_SHAPE}; write start + step * np.arange(n), or use np.linspace",
    r"np\.ma\..*": "masked arrays are not supported; use np.where(mask, 0, x)",
    r"np\.lib\.stride_tricks\.as_strided": "use sliding_window_view, or an array of indices",
    r"np\.random\..*(shuffle|permutation|permuted)": "write x[rng.permutation(len(x))]",
    r"np\.random\..*|scipy\.stats\..*\.rvs": _DRAW,
    r"scipy\.stats\.(skew|kurtosis|moment)": "take the mean of a power of scipy.stats.zscore(x)",
    r"scipy\.stats\.(poisson|binom|nbinom)\.(log)?(cdf|sf)": "sum its pmf over np.arange(k + 1)",
    r"scipy\.stats\.(gamma|invgamma|chi2|beta|t|f)\.((log)?(cdf|sf)|ppf|isf)": _INCOMPLETE,
    r"scipy\.special\.(gammainc|betainc|stdtr|chdtr)\w*": _INCOMPLETE,
    r"scipy\.linalg\.solveh?_banded": "build the matrix with np.diag, and use np.linalg.solve",
    r"scipy\.linalg\.(sqrtm|logm)": "for a symmetric matrix, apply it to the values from eigh",
    r"scipy\.(signal|ndimage)\.(convolve|correlate)\w*": (
        "use np.convolve or np.correlate, or np.tensordot with a sliding_window_view"
    ),
    r"scipy\.stats\..*": "write its formula with np and gradserve.scipy.special",
    r"scipy\.interpolate\..*": "use np.interp",
    r"scipy\.integrate\.(odeint|solve_ivp)": _LOOP,
    r"scipy\.integrate\..*": "use np.trapezoid, or a weighted sum over fixed nodes",
    r"scipy\.optimize\..*": (
        "call it outside the traced function, or write a fixed number of its steps as a loop"
    ),
    r"scipy\.spatial\..*": "use np.linalg.norm(a[:, None] - b, axis=-1)",
}
_DRAWS = (
    "normal|uniform|lognormal|exponential|gamma|beta|poisson|binomial|choice|dirichlet|"
    "multivariate_normal|standard_t|standard_gamma|laplace|logistic|gumbel|weibull"
)
_CURES = {
    "bool": (
        "a branch (if, while, and, or, not, Python's max or min)",
        "use np.where(condition, a, b), np.maximum or np.minimum, and & or | between masks",
    ),
    "complex": ("complex()", "write x + 1j * y, or x.astype(complex)"),
    "int": ("int()", "write x.astype(int)"),
    "index": (
        "a size, a range, a slice's bound or an index into a list",
        "shapes must be plain numbers; to look values up, index an array with it",
    ),
    "round": ("round()", "use np.round"),
    "item": (".item()", "leave it out, since a traced value with no axes works as a number"),
    "tolist": (".tolist()", "list(x) gives its rows as traced values"),
}
_ATTRIBUTES = {
    "resize": "use np.resize, which gives a new array",
    "view": "use .astype to convert it, or x[...] for a view",
}


def no_rule(title: str) -> str:
    found = (way for pattern, way in _WAYS_ROUND.items() if re.fullmatch(pattern, title))
    usual = "write it with functions that can, or call it on plain data outside the trace"
    return f"{title} cannot be traced: {next(found, usual)}"


def outer_write(title: str) -> str:
    detail = f"{title} inside a function that grad, vmap, scan or the like was given cannot change"
    return f"{detail} an array from outside it; write into a .copy(), and return that"


def repeated_draw(title: str, loop: str) -> str:
    detail = f"{title} would give the same numbers in every turn, since {loop} traces only one"
    return f"{detail}; draw them all beforehand, and pass them in with the data"


def no_attribute(name: str, is_labelled: bool) -> str | None:
    """It is None for a name that neither an array nor a Series would have."""
    if is_labelled and _is_of_pandas(name):
        return f".{name} is pandas's, and cannot be traced; call .to_numpy(), and go on in NumPy"
    if name in _ATTRIBUTES:
        return f".{name} cannot be traced; {_ATTRIBUTES[name]}"
    return None


def _is_of_pandas(name: str) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and (hasattr(pandas.Series, name) or hasattr(pandas.DataFrame, name)))


def no_elements(use: str, value: str, rules: Container[object]) -> str:
    """`use` is "array", "float" or a key of the cures. `value` describes the stand-in."""
    caller = find_caller()
    if caller.rule:
        detail = f"{caller.rule} cannot take {value} in this place, since it needs the elements"
        return f"{detail}; pass a plain value, as for any size, axis or option"
    if caller.library_function == "pandas.DataFrame" and caller.action == "operator":
        check_numbers(caller.owner)
    if name := caller.library_function:
        return no_rule(name) if caller.is_mirrored else _from_library(name, value, rules)
    what, cure = _CURES.get(use) or _from_user(use, caller.action, caller.callee)
    if use == "index" and caller.action == "call" and caller.callee:
        what = f"{caller.callee}(), which takes it as a size or an index,"
    return f"{what} needs the elements of {value}, which a trace does not have; {cure}"


def _from_library(name: str, value: str, rules: Container[object]) -> str:
    if name.startswith("pandas."):
        detail = f"{name} needs the elements of {value}, since pandas cannot hold traced values"
        return f"{detail}; call .to_numpy() on the Series or DataFrame, and go on in NumPy"
    if name.startswith("scipy.") and name in rules:
        parts = name.split(".")
        # A distribution is imported in place of its method.
        module, _, own = ".".join(parts[:3] if parts[1] == "stats" else parts).rpartition(".")
        cure = f"write `from gradserve.{module} import {own}`"
        return f"SciPy's own {name} cannot take {value}; {cure}"
    if name.startswith("np.polynomial.") and name.endswith("val"):
        return f"NumPy's own {name} cannot take {value}; {IMPORT}"
    if name.startswith("scipy.") or any(re.fullmatch(each, name) for each in _WAYS_ROUND):
        return no_rule(name)
    return f"NumPy's own {name} cannot take {value} here; {IMPORT}"


def _from_user(use: str, action: str, callee: str) -> tuple[str, str]:
    """For a use that compiled code has made, which leaves no frame of its own on the stack."""
    owner, _, last = callee.rpartition(".")
    if action == "read":
        return "indexing a plain array", MAKE_INSIDE
    if action == "write":
        return "a write into a plain array", MAKE_INSIDE
    if action == "operator" and use == "array":
        return "a plain array's operator on a list", f"{IMPORT}, and pass the list to np.array"
    if re.fullmatch(r"(float|complex)\d+|u?int\d+|double|single", last):
        return f"{callee}()", f"write x.astype({callee})"
    if re.fullmatch(_DRAWS, last) and owner not in ("", "math"):
        return f"{callee}()", _DRAW
    if use == "float":
        if owner == "math":
            special = {"erf": "erf", "erfc": "erfc", "lgamma": "gammaln", "gamma": "gamma"}
            own = f"scipy.special.{special[last]}" if last in special else f"np.{last}"
            return f"{callee}(), of the math module,", f"use {own}"
        what = "float()" if callee == "float" else "float(), np.float64() or the math module"
        return what, "keep the value as it is, and use NumPy's functions, as np.exp for math.exp"
    if owner in ("np", "numpy"):
        return f"NumPy's own {callee}", IMPORT
    if last == "dot":
        return f"{callee}(), a plain array's method,", f"write {owner} @ w"
    what = f"{callee}()" if callee else "np.array, np.asarray or a plain array's method"
    return what, f"{IMPORT}; and use NumPy's function for a method, as @ for X.dot"
