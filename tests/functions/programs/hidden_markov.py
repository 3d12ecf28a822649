"""A hidden Markov model of animal steps, which starts from its stationary distribution."""

import numpy as np
from scipy.special import softmax
from scipy.stats import gamma


def objective(params, steps):
    logits = np.zeros((3, 3))
    logits[~np.eye(3, dtype=bool)] = params[:6]
    moves = softmax(logits, axis=1)
    belief = np.linalg.solve((np.eye(3) - moves + 1).T, np.ones(3))
    means = np.sort(np.exp(params[6:9]))
    shapes = np.exp(params[9:])
    densities = np.column_stack(
        [gamma.pdf(steps, k, scale=m / k) for k, m in zip(shapes, means, strict=True)]
    )
    total = 0
    for row in densities:
        belief = belief.dot(moves) * row
        total += np.log(belief.sum())
        belief /= belief.sum()
    return -total


def arguments(rng):
    return rng.normal(size=12) / 2, rng.gamma(2, 1, 15)
