"""The restricted likelihood of a linear model with random intercepts and slopes."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.stats import multivariate_normal


def objective(theta, times, outcomes):
    root = np.array([[np.exp(theta[0]), 0], [theta[1], np.exp(theta[2])]])
    design = np.stack([np.ones_like(times), times], axis=-1)
    covariance = design @ root @ root.T @ design.T + np.exp(theta[3]) * np.identity(len(times))
    information = design.T @ cho_solve(cho_factor(covariance), design)
    beta = (
        np.linalg.inv(information) @ design.T @ np.linalg.solve(covariance, outcomes.mean(axis=0))
    )
    fit = multivariate_normal(mean=design @ beta, cov=covariance).logpdf(outcomes).sum()
    return 0.5 * np.linalg.slogdet(information)[1] - fit


def arguments(rng):
    return rng.normal(size=4) / 3, np.arange(5.0), rng.normal(size=(8, 5)) + np.arange(5)
