"""The gradient of a volume rendering in which some samples are fully opaque.

Light that reaches a sample is the exclusive product of `1 - opacity` before it. An opacity of 1
puts a zero in that product, and a backward pass that divides by its factors then gives NaN.
"""

import argparse

import numpy as np

from gradserve import Client, functions


def render(opacity, colour):
    light = functions.cumprod(1 - opacity, axis=1, exclusive=True)
    return np.sum((light * opacity)[..., None] * colour, axis=1)


def error(opacity, colour, photo):
    return np.mean((render(opacity, colour) - photo) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--rays", type=int, default=4096)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    colour, photo = rng.random((options.rays, 64, 3)), rng.random((options.rays, 3))
    opacity = 0.05 * rng.random((options.rays, 64))
    opacity[:, 20] = 1

    with Client(options.url) as client, client.put(colour) as kept_colour:
        loss, grad = client.value_and_grad(error)(opacity, kept_colour, photo)

    # The error is quadratic in each opacity, so a central difference is exact.
    nudge = np.zeros_like(opacity)
    nudge[0, 20] = 0.5
    difference = error(opacity + nudge, colour, photo) - error(opacity - nudge, colour, photo)
    print(f"loss {loss:.6f}; all gradients finite: {np.isfinite(grad).all()}")
    print(f"behind the opaque samples, the largest is {np.abs(grad[:, 21:]).max()}")
    print(f"at an opaque sample {grad[0, 20]:.6e}, by differences {difference:.6e}")


if __name__ == "__main__":
    main()
