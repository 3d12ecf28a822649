"""The energy of a chain of atoms in a periodic box, with a cut-off and bending terms."""

import numpy as np


def objective(positions, box):
    i, j = np.triu_indices(len(positions), 1)
    gaps = positions[i] - positions[j]
    gaps -= box * np.round(gaps / box)
    r = np.linalg.norm(gaps, axis=1)
    pairs = np.where(r < 2.5, 4 * (r**-12 - r**-6), 0.0)
    bonds = np.diff(positions, axis=0)
    bonds /= np.sqrt(np.einsum("ij,ij->i", bonds, bonds))[:, np.newaxis]
    angles = np.arccos(np.clip((bonds[1:] * bonds[:-1]).sum(-1), -1, 1))
    normals = np.cross(bonds[:-1], bonds[1:])
    twists = np.arctan2(
        np.vecdot(np.cross(normals[:-1], normals[1:]), bonds[1:-1]),
        np.vecdot(normals[:-1], normals[1:]),
    )
    return (
        pairs.sum() + 0.5 * np.sum((angles - np.deg2rad(70)) ** 2) + np.sum(1 + np.cos(3 * twists))
    )


def arguments(rng):
    return np.cumsum(rng.uniform(0.4, 1.0, (7, 3)), axis=0), 9.0
