"""Fits a Weibull survival model with SciPy's Newton method, and prints its standard errors.

The data stays on the server. Each gradient and each Hessian-vector product is one request.
"""

import argparse

import numpy as np
from scipy.optimize import minimize

from gradserve import Client, hessian, hvp

NAMES = ["log shape", "intercept", "age", "dose"]
TRUTH = np.array([0.4, -1.0, 0.5, -0.3])


def negative_log_likelihood(params, covariates, log_time, has_died):
    """A patient who is still alive adds only the chance of having survived so long."""
    log_shape, beta = params[0], params[1:]
    log_cumulative_hazard = covariates @ beta + np.exp(log_shape) * log_time
    log_hazard = log_shape + log_cumulative_hazard - log_time
    return np.sum(np.exp(log_cumulative_hazard) - has_died * log_hazard)


def simulate(patients):
    rng = np.random.default_rng(0)
    covariates = np.column_stack([np.ones(patients), rng.normal(size=(patients, 2))])
    log_death = (np.log(rng.exponential(size=patients)) - covariates @ TRUTH[1:]) / np.exp(TRUTH[0])
    log_end = np.log(rng.uniform(0.5, 4, patients))
    return covariates, np.minimum(log_death, log_end), (log_death < log_end) * 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--patients", type=int, default=200_000)
    options = parser.parse_args()

    with Client(options.url) as client:
        data = tuple(map(client.put, simulate(options.patients)))
        fit = minimize(
            client.value_and_grad(negative_log_likelihood),
            np.zeros(len(NAMES)),
            args=data,
            jac=True,
            hessp=lambda *given: client.run(hvp(negative_log_likelihood), *given),
            method="Newton-CG",
        )
        covariance = np.linalg.inv(client.run(hessian(negative_log_likelihood), fit.x, *data))
        for handle in data:
            handle.free()

    print(fit.message)
    print(f"{'':10}{'estimate':>10}{'std. error':>12}{'truth':>8}")
    for row in zip(NAMES, fit.x, np.sqrt(np.diag(covariance)), TRUTH, strict=True):
        print("{:10}{:10.5f}{:12.5f}{:8.2f}".format(*row))


if __name__ == "__main__":
    main()
