"""Each refusal says what the user called, and what to write in its place."""

import math

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.sparse
import scipy.special
import scipy.stats

import gradserve.numpy
import gradserve.scipy
from gradserve import TraceError
from gradserve.tracing.capture import capture_run

X, RNG = np.eye(3), np.random.default_rng(0)
IMPORT = ".*`import gradserve.numpy as np`"


def writing(x):
    np.zeros(3)[:] = x


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda x: np.array([x[0], 1.0]), "np.array" + IMPORT),
        (lambda x: np.sum([x[0], 1.0]), "np.sum" + IMPORT),
        (lambda x: np.exp([x[0], 1.0]), "np.exp" + IMPORT),
        (lambda x: np.r_[x, 1], "np.r_" + IMPORT),
        (lambda x: np.take(X, x.argmax()), "np.take" + IMPORT),
        (lambda x: X * [x[0], 1, 2], "operator on a list" + IMPORT),
        (lambda x: X[x.argmax()], "indexing a plain array" + IMPORT),
        (writing, "write into a plain array" + IMPORT),
        (lambda x: np.add.at(np.zeros(3), [0, 0, 1], x), "np.add.at" + IMPORT),
        (lambda x: X.dot(x), r"X\.dot.*X @ w"),
        (lambda x: np.float32(x), r"np.float32.*astype\(np.float32\)"),
        (lambda x: float(x[0]), r"float\(\).*keep the value"),
        (lambda x: math.exp(x[0]), "math.exp.*np.exp"),
        (lambda x: math.lgamma(x[0]), "math.lgamma.*scipy.special.gammaln"),
        (lambda x: int(x[0]), r"int\(\).*astype"),
        (lambda x: range(x.argmax()), "range.*plain numbers"),
        (lambda x: max(x[0], 0), "branch.*np.maximum"),
        (lambda x: RNG.normal(x), "RNG.normal.*standard_normal"),
        (lambda x: gradserve.numpy.random.poisson(x), "np.random.poisson.*standard_normal"),
        (scipy.special.softmax, "scipy.special.softmax.*from gradserve.scipy.special import soft"),
        (lambda x: scipy.stats.norm.cdf(x), "norm.cdf.*from gradserve.scipy.stats import norm"),
        (lambda x: scipy.stats.norm(x).logpdf(0), "norm.logpdf.*gradserve.scipy.stats"),
        (lambda x: scipy.linalg.cho_solve((X, True), x), "cho_solve.*gradserve.scipy.linalg"),
        (lambda x: scipy.stats.skew(x), "scipy.stats.skew cannot be traced"),
        (lambda x: gradserve.scipy.stats.norm(x).rvs(), "norm.rvs.*noise"),
        (lambda x: gradserve.scipy.integrate.odeint(lambda y, t: x, X[0], [0, 1]), "odeint.*scan"),
        (lambda x: scipy.fft.fft(x), "scipy.fft.fft.*FFTs"),
        (lambda x: np.fft.fft(x), "np.fft.fft.*FFTs"),
        (lambda x: scipy.sparse.csr_array(X) @ x, "sparse matrices.*toarray"),
        (lambda x: x @ scipy.sparse.csr_array(X), "sparse matrices.*toarray"),
        (lambda x: x @ X.astype(object), "objects.*astype"),
        (lambda x: np.unique(x), "np.unique.*shape would depend"),
        (lambda x: x.nonzero(), "nonzero.*np.where"),
        (lambda x: np.repeat(x, x.argsort()), "np.repeat.*plain counts"),
        (lambda x: np.delete(x, x.argmax()), "np.delete.*plain integers"),
        (lambda x: np.vectorize(math.exp)(x), "np.vectorize.*vmap"),
        (lambda x: np.linspace(0, x[0], x.argmax()), "np.linspace.*pass a plain value"),
        (lambda x: x.view("i8"), r"\.view.*astype"),
    ],
)
def test_a_refusal_names_the_call_and_the_cure(function, says):
    with pytest.raises(TraceError, match=says) as refused:
        capture_run(function, [np.array([1.0, 2, 3])], False)
    assert "docs/" not in refused.value.detail
