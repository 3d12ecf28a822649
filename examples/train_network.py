"""Trains a small network with Adam, on minibatches of a data set that has a name on the server.

Each step is one request. The weights and Adam's moments are small, so they travel with it. The
server then holds nothing of this fit but the named data, and may restart at any time.
"""

import argparse

import numpy as np
from gradserve.scipy.special import logsumexp
from tqdm import trange

from gradserve import Client, value_and_grad

CLASSES, HIDDEN, BATCH = 3, 32, 512


def spirals(count, seed):
    """Points on three arms that wind around each other, and the arm that each is on."""
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 5 * radius + rng.normal(0, 0.2, count)
    points = 3 * radius * np.stack([np.cos(angle), np.sin(angle)])
    return points.T.astype(np.float32), labels


def logits(weights, points):
    return np.tanh(points @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]


def cross_entropy(weights, points, labels):
    scores = logits(weights, points)
    return np.mean(logsumexp(scores, axis=1) - scores[np.arange(len(labels)), labels])


def adam_step(state, step, batch, points, labels, rate=0.03):
    """`state` has the weights, and the running means of their gradients and of those squared."""
    weights, means, squares = (dict(each) for each in state)
    loss, gradients = value_and_grad(cross_entropy)(weights, points[batch], labels[batch])
    for key, gradient in gradients.items():
        means[key] = 0.9 * means[key] + 0.1 * gradient
        squares[key] = 0.999 * squares[key] + 0.001 * gradient**2
        mean, square = means[key] / (1 - 0.9**step), squares[key] / (1 - 0.999**step)
        weights[key] = weights[key] - rate * mean / (np.sqrt(square) + 1e-8)
    return (weights, means, squares), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--cases", type=int, default=10_000_000)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    shapes = {"w1": (2, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}
    weights = {key: rng.normal(0, 0.5, shape).astype(np.float32) for key, shape in shapes.items()}
    zeros = {key: np.zeros_like(each) for key, each in weights.items()}
    state = weights, zeros, zeros

    with Client(options.url, progress=True) as client:
        # If the server has these contents already, nothing is sent. Colleagues can use client.get.
        points, labels = spirals(options.cases, seed=1)
        points = client.put(points, name="examples/spirals/points", shared=True)
        labels = client.put(labels, name="examples/spirals/labels", shared=True)

        take_step = client.jit(adam_step)
        for step in (bar := trange(1, options.steps + 1)):
            batch = rng.integers(options.cases, size=BATCH)
            # A float is an input of the program. An int would be a constant, and compile it anew.
            state, loss = take_step(state, float(step), batch, points, labels)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

    points, labels = spirals(10_000, seed=2)
    print(f"accuracy on new cases: {np.mean(logits(state[0], points).argmax(1) == labels):.1%}")


if __name__ == "__main__":
    main()
