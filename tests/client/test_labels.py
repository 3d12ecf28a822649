"""A call that meets a Series or a DataFrame gives what pandas would, or is refused."""

import numpy as np
import pandas as pd
import pytest
import scipy.special

from gradserve import TraceError

W = np.array([0.4, -0.3, 0.9])
SERIES = pd.Series([1.0, 2, 0.5], [2, 0, 1])
GAPS = pd.Series([1.0, np.nan, 3])
FRAME = pd.DataFrame(np.arange(9.0).reshape(3, 3) ** 2, columns=list("abc"))


@pytest.mark.parametrize(
    "function",
    [
        lambda w: scipy.special.expit(w * SERIES).std(),
        lambda w: np.round(w * SERIES, 1).std(),
        lambda w: np.maximum.accumulate(w * SERIES).std(),
        lambda w: np.modf(w * SERIES)[0].std(),
        lambda w: (w * SERIES)[SERIES > 0.7].std(),
        lambda w: (w * pd.Series([1.0, 2, 3]))[[0, 2]].std(),
        lambda w: (w * SERIES).to_numpy().std() + (w * SERIES).values[0],
        lambda w: np.atleast_1d(w * SERIES).std() + np.real(w * SERIES)[0],
        lambda w: np.sort(w * SERIES).std() + np.roll(w * SERIES, 1)[0],
        lambda w: np.column_stack([w, SERIES]).std(),
        lambda w: (w * FRAME).dot(FRAME.T[0]).std(),
        lambda w: w[pd.Series([2, 0], [7, 8])].std(),
        lambda w: np.sum(w * SERIES.astype("Float64")),
    ],
)
def test_against_pandas(client, function):
    assert client.run(function, W) == pytest.approx(function(W))


@pytest.mark.parametrize(
    "function",
    [
        lambda w: scipy.special.xlogy(w * SERIES, GAPS),
        lambda w: np.clip(w * SERIES, min=GAPS),
        lambda w: (w * SERIES).dot(GAPS),
        lambda w: np.argmax(w * GAPS),
        lambda w: np.argsort(w * SERIES),
        lambda w: np.repeat(w * SERIES, 2),
        lambda w: (w * SERIES).take([0]),
        lambda w: (w * SERIES)[GAPS > 0],
        lambda w: (w * SERIES)[w.argmax()],
        lambda w: (w * SERIES).shift(1),
        lambda w: (w * FRAME)["a"],
        lambda w: FRAME @ w,
        pd.Series,
    ],
)
def test_what_pandas_would_do_otherwise_is_refused(client, function):
    with pytest.raises(TraceError, match=r"\.to_numpy\(\)"):
        client.run(function, W)


@pytest.mark.parametrize("dtype", ["Float64", "str", "bool"])
@pytest.mark.parametrize(
    "function", [lambda w, t: w * t, lambda w, t: t @ w, lambda w, t: np.vstack([w, t])]
)
def test_a_column_that_is_no_plain_number_is_named(client, function, dtype):
    frame = FRAME.astype({"b": dtype})
    with pytest.raises(TraceError, match="column 'b'"):
        client.run(lambda w: function(w, frame), W)
