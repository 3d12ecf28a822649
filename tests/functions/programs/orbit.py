"""A planet's radial velocities, with Kepler's equation solved by Newton's method."""

import numpy as np
import scipy.stats


def objective(params, times, velocities):
    period, e, omega, amplitude, jitter = params
    mean_anomaly = 2 * np.pi * (times / period % 1)
    anomaly = mean_anomaly.copy()
    for _ in range(5):
        anomaly -= (anomaly - e * np.sin(anomaly) - mean_anomaly) / (1 - e * np.cos(anomaly))
    true = 2 * np.arctan(np.sqrt((1 + e) / (1 - e)) * np.tan(anomaly / 2))
    left = velocities - amplitude * (np.cos(true + omega) + e * np.cos(omega))
    trend, *_ = np.linalg.lstsq(np.vander(times, 2), left, rcond=None)
    return -scipy.stats.t.logpdf(left, 4, np.polyval(trend, times), np.hypot(0.5, jitter)).sum()


def arguments(rng):
    return np.array([3.7, 0.3, 1.0, 5, 0.8]), np.sort(rng.uniform(0, 20, 14)), rng.normal(0, 4, 14)
