"""An SEIR model with a lockdown, by Runge-Kutta steps, fitted to daily counts of cases."""

import numpy as np
from scipy.stats import nbinom


def rates(state, beta, sigma, gamma):
    s, e, i, _ = state
    infected = beta * s * i / np.sum(state)
    return np.array([-infected, infected - sigma * e, sigma * e - gamma * i, gamma * i])


def objective(params, cases):
    beta, sigma, gamma, dispersion = np.exp(params)
    states = np.zeros((len(cases) + 1, 4))
    states[0] = [9990, 5, 5, 0]
    for day in range(len(cases)):
        given = (beta * (0.6 if day > 6 else 1), sigma, gamma)
        k1 = rates(states[day], *given)
        k2 = rates(states[day] + k1 / 2, *given)
        states[day + 1] = states[day] + k2
    expected = -np.diff(states[:, 0])
    return -nbinom.logpmf(cases, dispersion, dispersion / (dispersion + expected)).sum()


def arguments(rng):
    return np.log([0.9, 0.3, 0.2, 8]), rng.poisson(np.linspace(4, 12, 12))
