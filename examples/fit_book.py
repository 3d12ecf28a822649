"""Finds the shift in hazard rates that explains a loan book's market price, by gradient descent.

The book stays on the server, so each step moves about a kilobyte. The plot needs matplotlib.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from tqdm import trange

from gradserve import Client


def book(shift, hazard, cash):
    """The expected value of all payments: each is made only if its loan has not yet defaulted."""
    return np.sum(np.cumprod(1 - hazard * np.exp(shift), axis=1) * cash)


def mispricing(shift, hazard, cash, price):
    return np.log(book(shift, hazard, cash) / price) ** 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--loans", type=int, default=100_000)
    parser.add_argument("--plot", default="fit_book.png")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    hazard = rng.random((options.loans, 360), np.float32) * 0.004
    cash = rng.random((options.loans, 360), np.float32) * 1000
    true_shift, shift, losses = 0.7, 0.0, []
    price = float(book(np.float32(true_shift), hazard, cash))

    with Client(options.url) as client, client.put(hazard) as hazard, client.put(cash) as cash:
        loss_and_slope = client.value_and_grad(mispricing)
        for _ in (bar := trange(30)):
            loss, slope = loss_and_slope(shift, hazard, cash, price)
            shift -= 1.2 * float(slope)
            losses.append(loss)
            bar.set_postfix(shift=shift)

    print(f"fitted shift {shift:.3f}, true shift {true_shift:.3f}")
    plt.semilogy(losses)
    plt.xlabel("step")
    plt.ylabel("squared log of value over price")
    plt.savefig(options.plot)


if __name__ == "__main__":
    main()
