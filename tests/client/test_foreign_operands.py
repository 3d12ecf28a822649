"""pandas objects and matrices, constants that are used often, and NumPy's rarer rules."""

import numpy as np
import pandas as pd
import pytest

import gradserve
from traced_jobs import request_of

W = np.array([0.5, 2, 3])
SERIES = pd.Series([1.0, 4, 9], list("abc"))
GAPPY, SHUFFLED = SERIES.where(SERIES > 1), SERIES[["c", "a", "b"]]
FRAME = pd.DataFrame(np.arange(9.0).reshape(3, 3) ** 2, list("abc"), list("abc"))
MATRIX = np.arange(9.0).reshape(3, 3).view(np.matrix)


@pytest.mark.parametrize(
    "function",
    [
        lambda w: np.sum(w * SERIES) + (SERIES * w).mean(),
        lambda w: (w * SERIES).std() + np.exp(w / SERIES).var() + np.std(w * SERIES),
        lambda w: np.sum((w * SERIES)[1:] * SERIES[1:]),
        lambda w: np.sum(np.where(GAPPY.isna(), 0, w * GAPPY)),
        lambda w: (w * pd.Series([1.0, 2, 3]))[1],
        lambda w: np.sum((w @ FRAME - SERIES) ** 2),
        lambda w: ((FRAME * w).sum() * SERIES).max(),
        lambda w: ((FRAME * w).std(axis=1) * SERIES).sum(),
        lambda w: np.sum(FRAME.to_numpy() @ w * SHUFFLED),
        lambda w: np.sum(MATRIX @ w - 2 * (MATRIX + w)),
    ],
)
def test_what_means_the_same_is_traced(client, function):
    np.testing.assert_allclose(client.run(function, W), function(W), 1e-13)


@pytest.mark.parametrize(
    ("function", "cure"),
    [
        (lambda w: np.sum(w * GAPPY), "to_numpy"),
        (lambda w: (GAPPY + w).cumsum(), "to_numpy"),
        (lambda w: w * SERIES + SHUFFLED, "to_numpy"),
        (lambda w: (y := w * SERIES)[1:] - y[:-1], "to_numpy"),
        (lambda w: (w * SHUFFLED) @ FRAME, "to_numpy"),
        (lambda w: (w * pd.Series([1.0, 2, 3], [2, 1, 0]))[0], "to_numpy"),
        (lambda w: (pd.DataFrame(FRAME.to_numpy()) * w)[0], "to_numpy"),
        (lambda w: FRAME @ w, "to_numpy"),
        (lambda w: MATRIX * w[:, None], "np.asarray"),
        (lambda w: (MATRIX + w) ** 2, "np.asarray"),
        (lambda w: (MATRIX + w)[0], "np.asarray"),
    ],
)
def test_what_may_mean_something_else_is_refused(function, cure):
    with pytest.raises(gradserve.TraceError, match=cure):
        gradserve.Client("unix:///nowhere").run(function, W)


def test_what_pandas_would_refuse_is_done_as_for_an_array(client):
    assert client.grad(lambda b: b[0] * b[1])(SERIES).tolist() == [4, 1, 0]
    np.testing.assert_array_equal(
        client.run(lambda w: (w * SERIES)[:, None], W), [[0.5], [8], [27]]
    )


TABLE = np.arange(9.0).reshape(3, 3)
CONSTANTS = {
    "a NaN": lambda: np.where(TABLE > 0, TABLE, np.nan),
    "bool": lambda: TABLE > 2,
    "uint8": lambda: TABLE.astype("u1"),
    "big-endian": lambda: TABLE.astype(">f8"),
    "a new view": lambda: TABLE.T,
}


@pytest.mark.parametrize("get", CONSTANTS.values(), ids=CONSTANTS)
def test_a_constant_is_sent_once(get):
    request = request_of(lambda w: sum(get() @ w + n for n in range(100)), W)
    assert len(request["inputs"]) == 2


def test_large_constants_that_differ_in_one_place_are_told_apart(client):
    def function(x):
        return [np.sum(x * (np.arange(50_000) == place) * np.arange(50_000.0)) for place in (7, 8)]

    assert client.run(function, 1.0) == [7, 8]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sum(x[0], axis=0) + np.max(x[1], -1) + np.prod(x[2], 0),
        lambda x: np.diff(x > 1),
        lambda x: np.diff(x, 2, prepend=1, append=[[5, 6]][0]),
        lambda x: np.std(x[:0]),
        lambda x: np.var(np.broadcast_to(x[:0], (2, 0)), 1),
        lambda x: np.var(x * (1 + 2j)) + np.std(x > 1),
        lambda x: np.dot(x, 2.0),
        lambda x: np.dot(x, np.arange(24.0).reshape(2, 3, 4)),
        lambda x: np.exp(x > 1),
        lambda x: np.logaddexp(x > 1, x > 2),
        lambda x: (x > 1) / (x > 0),
        lambda x: (x > 1) ** 2,
        lambda x: np.power(x > 1, 2),
        lambda x: np.square(x > 1) * 100 * 2,
        lambda x: (x > 1) ** 2 * x.astype("f2"),
    ],
)
def test_numpys_rarer_rules(client, function):
    expected, found = np.asarray(function(x := W.astype("f4"))), client.run(function, x)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found * 1.0, expected * 1.0, 1e-3 if found.itemsize == 2 else 1e-6)


def test_a_table_that_is_put_names_its_nullable_column(client):
    table = pd.DataFrame({"age": [1.0, 2], "claims": pd.array([1, None], "Int64")})
    with pytest.raises(gradserve.InvalidArgumentError, match=r"'claims' has dtype Int64.*na_value"):
        client.put(table)
