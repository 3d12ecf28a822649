"""Whole jobs that were written without a look at the compiler, as their fields would write them.

They show what a new user can expect, so none should be reworded to suit the compiler.
"""

import math

import numpy as np

from benchmarks.jobs_base import Arrays, Job, numbers, shrunk


def orbit(shrink):
    """The likelihood of a star's radial velocities, as a planet on an ellipse pulls it about."""
    readings, newton_steps = shrunk(2**24, shrink), 4

    def loss(xp, elements, drift, log_jitter, days, velocities, errors):
        period, phase, eccentricity, periastron, amplitude = elements
        mean_anomaly = 2 * math.pi * days / period + phase
        # Kepler's equation has no closed solution.
        anomaly = mean_anomaly + eccentricity * xp.sin(mean_anomaly)
        for _ in range(newton_steps):
            miss = anomaly - eccentricity * xp.sin(anomaly) - mean_anomaly
            anomaly = anomaly - miss / (1 - eccentricity * xp.cos(anomaly))
        true_anomaly = 2 * xp.arctan2(
            xp.sqrt(1 + eccentricity) * xp.sin(anomaly / 2),
            xp.sqrt(1 - eccentricity) * xp.cos(anomaly / 2),
        )
        pull = amplitude * (xp.cos(true_anomaly + periastron) + eccentricity * xp.cos(periastron))
        residuals = velocities - pull - drift[0] - drift[1] * days
        variances = errors**2 + xp.exp(2 * log_jitter)
        return 0.5 * xp.mean(residuals**2 / variances + xp.log(2 * math.pi * variances))

    def make(draw):
        small = numbers([61.0, 0.4, 0.3, 1.1, 5.0], [0.5, 0.002], 0.0)
        days, velocities = draw.uniform(readings, high=365), draw.normal(readings, deviation=4)
        return Arrays(small, [], [days, velocities, draw.uniform(readings, low=0.5, high=2)])

    return Job(loss, make, readings)


def sea_heat(shrink):
    """The error of a day's forecasts of sea temperature, by four steps of drift and diffusion."""
    days, grid, steps = shrunk(96, shrink), (360, 720), 4

    def loss(xp, diffusivity, drag, cooling, today, tomorrow, east, north, is_sea):
        heat = today
        for _ in range(steps):
            to_west, to_east = xp.roll(heat, 1, 2), xp.roll(heat, -1, 2)
            # The map wraps round in longitude, but no heat crosses the poles.
            to_south = xp.concatenate([heat[:, :1], heat[:, :-1]], axis=1)
            to_north = xp.concatenate([heat[:, 1:], heat[:, -1:]], axis=1)
            spread = to_west + to_east + to_south + to_north - 4 * heat
            carried = (east * (to_east - to_west) + north * (to_north - to_south)) / 2
            change = diffusivity[:, None] * spread - drag * carried - cooling * heat
            heat = heat + is_sea * change / steps
        return xp.sum(is_sea * (heat - tomorrow) ** 2) / (days * xp.sum(is_sea))

    def make(draw):
        small = [draw.uniform(grid[0], low=0.1, high=0.3), *numbers(0.8, 0.05)]
        today = draw.normal(days, *grid)
        tomorrow = 0.8 * today + draw.normal(days, *grid, deviation=0.3)
        currents = [draw.normal(days, *grid, deviation=0.5) for _ in range(2)]
        is_sea = (draw.uniform(*grid) < 0.7).astype(np.float32)
        return Arrays(small, [], [today, tomorrow, *currents, is_sea])

    return Job(loss, make, days)


def force_field(shrink):
    """Lennard-Jones and Coulomb terms, fitted to the energies of clusters of 12 atoms."""
    clusters, lattice, elements = shrunk(2**20, shrink), (2, 2, 3), 4
    atoms = math.prod(lattice)

    def loss(xp, radii, log_depths, charges, element, first, second, positions, energies):
        one, other = element[first], element[second]
        sigma = (radii[one] + radii[other]) / 2
        depth = xp.exp((log_depths[one] + log_depths[other]) / 2)
        distances = xp.linalg.norm(positions[:, first] - positions[:, second], axis=-1)
        sixth = (sigma / distances) ** 6
        pairs = 4 * depth * (sixth**2 - sixth) + 332.06 * charges[one] * charges[other] / distances
        errors = xp.sum(pairs, axis=1) - energies
        # Only differences of energy have a meaning.
        return xp.mean((errors - xp.mean(errors)) ** 2)

    def make(draw):
        small = numbers([2.5, 3.4, 3.25, 3.0], [-3.5, -2.4, -1.8, -1.6], [0.3, 0.1, -0.15, -0.25])
        element = np.arange(atoms, dtype=np.int32) % elements
        pairs = [each.astype(np.int32) for each in np.triu_indices(atoms, 1)]
        positions = draw.uniform(clusters, atoms, 3, low=-0.4, high=0.4)
        positions += 3.8 * np.indices(lattice, np.float32).reshape(3, atoms).T
        return Arrays(small, [], [element, *pairs, positions, draw.normal(clusters)])

    return Job(loss, make, clusters)


def loudspeaker(shrink):
    """A speaker as a soft clip and an equalizer, fitted to the spectra of recorded frames."""
    frames, length, bands = shrunk(2**16, shrink), 1024, 16
    bins = length // 2 + 1

    def loss(xp, drive, bias, decibels, window, band_shapes, cosines, sines, played, recorded):
        clipped = xp.tanh(drive * played + bias) - xp.tanh(bias)
        response = 10 ** (decibels @ band_shapes / 20)
        # gradserve has no FFT, so every library takes the spectrum by two products.
        frame = clipped * window
        heard = xp.hypot(frame @ cosines, frame @ sines) * response
        convergence = xp.sqrt(xp.sum((heard - recorded) ** 2) / xp.sum(recorded**2))
        return convergence + xp.mean((xp.log1p(heard) - xp.log1p(recorded)) ** 2)

    def make(draw):
        small = [*numbers(1.5, 0.2), draw.normal(bands, deviation=2)]
        places = np.linspace(0, bands - 1, bins)
        band_shapes = np.maximum(0, 1 - np.abs(places - np.arange(bands)[:, None]))
        played = draw.normal(frames, length, deviation=0.3)
        angles = 2 * np.pi * np.outer(np.arange(length), np.arange(bins)) / length
        large = [*numbers(np.hanning(length), band_shapes, np.cos(angles), np.sin(angles)), played]
        return Arrays(small, [], [*large, draw.uniform(frames, bins, high=8)])

    return Job(loss, make, frames)


def registration(shrink):
    """The correlation of two scans, after an affine warp of the slices of one of them."""
    slices, side = shrunk(192, shrink), 512

    def loss(xp, matrix, shift, moving, fixed):
        middle = (side - 1) / 2
        line = xp.arange(side, dtype=fixed.dtype) - middle
        y = matrix[0, 0] * line[:, None] + matrix[0, 1] * line + shift[0] + middle
        x = matrix[1, 0] * line[:, None] + matrix[1, 1] * line + shift[1] + middle
        y, x = xp.clip(y, 0, side - 1), xp.clip(x, 0, side - 1)
        top, left = xp.clip(xp.floor(y), 0, side - 2), xp.clip(xp.floor(x), 0, side - 2)
        down, across = y - top, x - left
        row, column = xp.astype(top, xp.int32), xp.astype(left, xp.int32)
        upper = (1 - across) * moving[:, row, column] + across * moving[:, row, column + 1]
        lower = (1 - across) * moving[:, row + 1, column] + across * moving[:, row + 1, column + 1]
        warped = (1 - down) * upper + down * lower
        covariance = xp.mean((warped - xp.mean(warped)) * (fixed - xp.mean(fixed)))
        return -covariance / (xp.std(warped, correction=0) * xp.std(fixed, correction=0))

    def make(draw):
        # These fractions are exact in float32, so every precision picks the same pixels.
        small = numbers([[63 / 64, 1 / 32], [-1 / 32, 65 / 64]], [2 + 1 / 256, -3 + 1 / 256])
        wave = np.sin(np.arange(side, dtype=np.float32) / 12)
        scans = [
            wave[:, None] * wave + draw.normal(slices, side, side, deviation=0.1) for _ in range(2)
        ]
        return Arrays(small, [], scans)

    return Job(loss, make, slices)
