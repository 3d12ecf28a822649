"""A plate's conductivity from sensors, by explicit steps of the heat equation."""

import numpy as np


def objective(log_conductivity, start, readings):
    k = np.kron(np.exp(log_conductivity), np.ones((2, 2)))
    u = start.copy() * np.ones_like(k)
    trace = []
    for _ in range(len(readings)):
        around = sum(np.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
        u[1:-1, 1:-1] += 0.1 * (k * (around - 4 * u))[1:-1, 1:-1]
        u[0], u[:, -1] = 1.0, u[:, -2]
        trace.append(np.interp([1.5, 3.25], np.arange(len(u)), u[:, 2]))
    dy, dx = np.gradient(log_conductivity)
    return np.nansum((np.array(trace) - readings) ** 2) + 0.01 * np.sqrt(dx**2 + dy**2 + 1e-6).sum()


def arguments(rng):
    readings = rng.random((6, 2))
    return rng.normal(size=(3, 3)) / 3, rng.random((6, 6)), readings
