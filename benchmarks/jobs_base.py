"""What a whole job is: its loss, its random arrays, and the program that one call runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradserve import functions, hvp, value_and_grad

GRADIENT, HVP, TRAINING = "gradient", "hvp", "training"
LEARNING_RATE = 0.1


class Library:
    """A module like NumPy, with a few functions added or replaced."""

    def __init__(self, module, **functions):
        self._module = module
        vars(self).update(functions)

    def __getattr__(self, name):
        return getattr(self._module, name)


NUMPY = Library(
    np,
    logsumexp=functions.logsumexp,
    softmax=functions.softmax,
    softplus=lambda x: np.logaddexp(0, x),
)


class Arrays(NamedTuple):
    """`small` is differentiated, `sent` also goes with each call, and `large` is resident."""

    small: list
    sent: list
    large: list


class Draws:
    """Random float32 arrays, which are the same in each run."""

    def __init__(self):
        self._rng = np.random.default_rng(2027)

    def normal(self, *shape, mean=0.0, deviation=1.0):
        return self._moved(self._rng.standard_normal(shape, np.float32), mean, deviation)

    def uniform(self, *shape, low=0.0, high=1.0):
        return self._moved(self._rng.random(shape, np.float32), low, high - low)

    def integers(self, count, low, high):
        return self._rng.integers(low, high, count, np.int32)

    def one_hot(self, count, classes):
        found = np.zeros((count, classes), np.float32)
        found[np.arange(count), self.integers(count, 0, classes)] = 1
        return found

    def coins(self, count):
        return self.integers(count, 0, 2).astype(np.float32)

    @staticmethod
    def _moved(array, offset, scale):
        if (offset, scale) != (0, 1):
            array *= scale
            array += offset
        return array


@dataclass(frozen=True)
class Job:
    """`loss(xp, *small, *sent, *large)` is a number, and `kind` says what a call does with it.

    The sent arrays of a Hessian-vector product are its direction, which the loss does not take.
    `tolerance` bounds each result's error, as a share of that result's largest element.
    """

    loss: Callable
    make: Callable[[Draws], Arrays]
    rows: int
    kind: str = GRADIENT
    tolerance: float = 5e-4
    share_read: float = 1.0

    def draw(self):
        return self.make(Draws())

    def function(self, *arguments):
        """The loss in NumPy."""
        return self.loss(NUMPY, *arguments)

    def program(self, small, sent, large):
        """What one call computes. It is for `client.jit` or `client.run`, with `options`."""
        given = large if self.kind == HVP else [*sent, *large]

        def of_small(small):
            return self.function(*small, *given)

        if self.kind == HVP:
            return hvp(of_small)(small, sent)
        value, gradients = value_and_grad(of_small)(small)
        return (descended(small, gradients), value) if self.kind == TRAINING else (value, gradients)

    @property
    def options(self):
        return {"keep": (True, False), "donate_argnums": 0} if self.kind == TRAINING else {}


def descended(parameters, gradients):
    return [x - LEARNING_RATE * slope for x, slope in zip(parameters, gradients, strict=True)]


def numbers(*values):
    return [np.array(each, np.float32) for each in values]


def shrunk(rows, shrink):
    return max(1, rows // shrink)
