"""A graded response model's marginal likelihood, by quadrature, with unanswered items."""

import numpy as np
from scipy import special, stats


def objective(params, answers):
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    cuts = np.cumsum(np.hstack([params["first"][:, None], np.exp(params["gaps"])]), axis=1)
    above = special.expit(params["slope"][:, None] * (nodes[:, None, None] - cuts))
    bounds = np.pad(above, [(0, 0), (0, 0), (1, 1)], constant_values=[(0, 0), (0, 0), (1, 0)])
    chances = bounds[..., :-1] - bounds[..., 1:]
    logs = np.log(chances[:, np.arange(answers.shape[1]), np.maximum(answers, 0)])
    logs[:, answers < 0] = 0
    people = special.logsumexp(logs.sum(axis=2), axis=0, b=weights[:, None] / weights.sum())
    return -people.sum() - stats.lognorm(0.5).logpdf(params["slope"]).sum()


def arguments(rng):
    params = {
        "slope": rng.uniform(0.7, 2, 5),
        "first": rng.normal(-1, 0.3, 5),
        "gaps": rng.normal(size=(5, 2)),
    }
    return params, rng.integers(-1, 4, (30, 5), dtype=np.int8)
