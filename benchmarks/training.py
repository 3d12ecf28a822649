"""A PyTorch training step with `Offload()` and no server, beside the same on torch.cumprod."""

import torch

from benchmarks.report import options_parser, table, write_page
from benchmarks.timing import machine, milliseconds, waiter
from gradserve.torch import Offload

# Rows, the length of their scans, and whether some factors are exactly 0.
MODELS = {
    "rays, 524288 x 128": (524288, 128, False),
    "rays, some opaque": (524288, 128, True),
    "long rows, 16384 x 4096": (16384, 4096, False),
    "small, 1024 x 128": (1024, 128, False),
}


def trainer(cumprod, rows, length, has_zeros, device):
    """Fits the factors of a survival curve to each row's total."""
    torch.manual_seed(0)
    factors = 1 - torch.rand(rows, length, device=device) / length
    if has_zeros:
        factors[::50, length // 2] = 0
    optimiser = torch.optim.SGD([factors.requires_grad_()], 0 if has_zeros else 1e-6)
    totals = torch.rand(rows, device=device)

    def step():
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(cumprod(factors, 1).mean(1), totals).backward()
        optimiser.step()
        return factors.grad

    return step


def main():
    parser = options_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    options, rows = parser.parse_args(), []
    for name, model in MODELS.items():
        steps = [
            trainer(each, *model, options.device) for each in (Offload().cumprod, torch.cumprod)
        ]
        ours, native = (step() for step in steps)
        torch.testing.assert_close(ours, native, rtol=1e-3, atol=1e-4 * native.abs().max().item())
        ours, native = (milliseconds(step, waiter(options.device)) for step in steps)
        rows.append([name, f"{ours:.2f}", f"{native:.2f}", f"{native / ours:.1f}"])
    write_page(
        options.out / "training.md",
        "# A PyTorch training step",
        f"Written by `python -m benchmarks.training --device {options.device}` on "
        f"{machine(options.device)}. A step is a float32 cumprod, a mean, a squared error, the "
        "backward pass and an SGD update.",
        table(["model", "`Offload().cumprod`, ms", "`torch.cumprod`, ms", "speed-up"], rows),
    )


if __name__ == "__main__":
    main()
