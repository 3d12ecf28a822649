"""What the tests of tracing share with those of the adapters."""

import numpy as np


def differences(function, arguments, place, weights):
    def at(index, shift):
        moved = [each.copy() for each in arguments]
        moved[place][index] += shift
        return np.sum(function(*moved) * weights)

    shape = arguments[place].shape
    return np.reshape([(at(i, 1e-6) - at(i, -1e-6)) / 2e-6 for i in np.ndindex(shape)], shape)


def aliased(s):
    """3 s^2 for a scalar and 9 s^2 for an array. At 2, each equals its own slope."""
    old = s
    s *= 3
    return old * s
