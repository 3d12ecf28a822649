"""Cox's partial likelihood, with a robust penalty on the spread of the risks."""

import numpy as np
from scipy.stats import norm


def objective(beta, covariates, times, died):
    order = np.argsort(-times)
    risks = np.dot(covariates, beta)[order]
    partial = (risks - np.logaddexp.accumulate(risks))[died[order]].sum()
    spread = np.median(np.abs(risks - np.median(risks))) / norm.ppf(0.75)
    low, high = np.percentile(risks, [10, 90])
    return -partial + spread + 0.1 * (high - low) + np.corrcoef(risks, times[order])[0, 1]


def arguments(rng):
    return (
        rng.normal(size=3),
        rng.normal(size=(25, 3)),
        rng.exponential(size=25),
        rng.random(25) < 0.7,
    )
