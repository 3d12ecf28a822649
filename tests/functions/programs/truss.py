"""A plane truss by finite elements: its compliance and its lowest frequency, by the bars' areas."""

import numpy as np
from scipy import linalg


def objective(areas, nodes, bars):
    stiffness = np.zeros((nodes.size, nodes.size))
    for area, (a, b) in zip(areas, bars, strict=True):
        length = np.hypot(*(nodes[b] - nodes[a]))
        c, s = (nodes[b] - nodes[a]) / length
        freedoms = [2 * a, 2 * a + 1, 2 * b, 2 * b + 1]
        stiffness[np.ix_(freedoms, freedoms)] += (
            area / length * np.outer([c, s, -c, -s], [c, s, -c, -s])
        )
    load = np.zeros(nodes.size - 4)
    load[-1] = -1
    shifts = linalg.solve(stiffness[4:, 4:], load, assume_a="pos")
    return load @ shifts - np.sqrt(np.linalg.eigvalsh(stiffness[4:, 4:])[0]) + 0.1 * areas.sum()


def arguments(rng):
    nodes = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1], [2, 0.5]])
    return rng.uniform(1, 2, 7), nodes, [(0, 2), (1, 3), (0, 3), (1, 2), (2, 3), (2, 4), (3, 4)]
