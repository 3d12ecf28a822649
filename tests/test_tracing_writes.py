"""Random programs of views, copies and writes in place, traced and held to NumPy's own run."""

import copy
import operator
import random

import numpy as np
import pytest

from gradserve import TraceError, functions
from test_tracing import differences

# Each takes any array or scalar, and may or may not share its memory.
DERIVATIONS = [
    lambda a: a,
    lambda a: a[...],
    lambda a: a[()],
    lambda a: a[None],
    lambda a: a[(-1,) * a.ndim],
    lambda a: a[(*[0] * a.ndim, ...)],
    lambda a: a[0] if a.ndim else a,
    lambda a: a[..., ::-2] if a.ndim else a,
    lambda a: a.T,
    lambda a: np.moveaxis(a, 0, -1) if a.ndim else a,
    lambda a: a.squeeze(),
    lambda a: np.expand_dims(a, -1),
    lambda a: a.reshape(a.shape),
    lambda a: a.reshape(-1),
    lambda a: a.flatten(),
    lambda a: np.broadcast_to(a, (2, *a.shape)),
    lambda a: a.copy(),
    lambda a: a.astype("f8"),
    lambda a: a.astype("f8", copy=False),
    lambda a: a.sum(),
    lambda a: a.sum(keepdims=True),
    lambda a: np.where(a > 0, a, 0.5 * a),
    lambda a: functions.set_value(a, ..., 2 * a),
    functions.logsumexp,
    np.ravel,
    np.flip,
    np.copy,
    np.ones_like,
    copy.copy,
    copy.deepcopy,
    operator.pos,
]


def write(rng, target, amount):
    match rng.randrange(3 if target.ndim else 1):
        case 0:
            target += amount
        case 1:
            target[-1] = amount
        case 2:
            np.multiply(target, amount, out=target)
    return target


def program(seed):
    def run(x, scale):
        rng, values = random.Random(seed), [x, scale]
        for _ in range(8):
            place = rng.randrange(len(values))
            if rng.random() < 0.65:
                values.append(rng.choice(DERIVATIONS)(values[place]))
            else:
                values[place] = write(rng, values[place], np.tanh(rng.choice(values).sum() / 9))
        return np.concatenate([np.ravel(each) for each in values])

    return run


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_against_numpy(client, first):
    rng, traced = np.random.default_rng(first), 0
    arguments = [rng.normal(size=(2, 1, 3)), np.array(0.7)]
    for seed in range(first, first + 100):
        try:
            expected = program(seed)(*copy.deepcopy(arguments))
        except ValueError:
            with pytest.raises((ValueError, TraceError), match=r"read-only|may be a view"):
                client.vjp(program(seed), *arguments)
            continue
        try:
            out, pullback = client.vjp(program(seed), *arguments)
        except TraceError as error:
            assert "may be a view" in error.detail, seed  # noqa: PT017
            continue
        traced += 1
        np.testing.assert_allclose(out, expected, 1e-12, 1e-14, err_msg=str(seed), strict=True)
        weights = rng.normal(size=out.shape)
        for place, grad in enumerate(pullback(weights)):
            slopes = differences(program(seed), arguments, place, weights)
            np.testing.assert_allclose(grad, slopes, 1e-5, 1e-5, err_msg=str(seed))
    assert traced > 70
