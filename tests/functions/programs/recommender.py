"""Matrix factorisation with implicit feedback and a pairwise ranking term."""

import numpy as np
from scipy.special import log_expit


def objective(params, users, items, ratings):
    people, things, implied, bias = params
    seen = np.zeros(people.shape)
    np.add.at(seen, users, implied[items])
    tastes = (
        people + seen / np.sqrt(np.maximum(np.bincount(users, minlength=len(people)), 1))[:, None]
    )
    scores = tastes @ things.T + bias
    errors = scores[users, items] + ratings.mean() - ratings
    hardest = scores.argsort(axis=1)[:, -2:]
    margins = scores[users, items][:, None] - np.take_along_axis(scores, hardest, 1)[users]
    decay = sum(np.square(each).sum() for each in params)
    return np.average(errors**2, weights=ratings) - log_expit(margins).mean() + 0.01 * decay


def arguments(rng):
    params = [rng.normal(size=shape) / 2 for shape in [(6, 3), (9, 3), (9, 3), 9]]
    return (
        params,
        rng.integers(0, 6, 40),
        rng.integers(0, 9, 40),
        rng.integers(1, 6, 40, dtype=np.uint8),
    )
