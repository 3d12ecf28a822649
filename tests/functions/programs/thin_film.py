"""The reflectance of a stack of thin films over a band, by complex transfer matrices."""

import numpy as np


def objective(thicknesses, indices, wavelengths):
    total = np.tile(np.eye(2, dtype=complex), (len(wavelengths), 1, 1))
    for d, n in zip(thicknesses, indices, strict=True):
        phase = 2 * np.pi * n * d / wavelengths
        layer = np.empty_like(total)
        layer[:, 0, 0] = layer[:, 1, 1] = np.cos(phase)
        layer[:, 0, 1] = 1j * np.sin(phase) / n
        layer[:, 1, 0] = 1j * n * np.sin(phase)
        total = total @ layer
    b, c = (total @ [1, 1.52]).T
    r = (b - c) / (b + c)
    return np.trapezoid(np.abs(r) ** 2, wavelengths) + 1e-3 * np.ptp(np.angle(r))


def arguments(rng):
    return rng.uniform(0.05, 0.15, 3), [1.38, 2.1 + 0.01j, 1.7], np.linspace(0.4, 0.7, 7)
