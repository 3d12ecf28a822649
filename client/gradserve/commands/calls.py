"""Defines the `info`, `grad` and `compare` commands."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from gradserve.clients import Client
from gradserve.commands import bounds, comparison, files
from gradserve.commands.arguments import OPS, TENSORS, GivenArguments, flag, flags_of, tensor_flag
from gradserve.commands.connecting import CONNECTION, connected
from gradserve_core.errors import InvalidArgumentError


def _gradients(client: Client, op: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    found = getattr(client, f"{op}_grad")(**arguments)
    named = zip(("x_grad", "value_grad"), found if op == "set_value" else [found], strict=False)
    return {name: array for name, array in named if array is not None}


def _info(url: str, tls_ca: str | None) -> None:
    with connected(url, tls_ca) as client:
        click.echo(json.dumps(client.info(), indent=2))


def _grad(
    op: str, bundles: list[str], output: Path | None, url: str, tls_ca: str | None, **flags: Any
) -> None:
    with connected(url, tls_ca) as client:
        given = GivenArguments(op, bundles, flags)
        arguments = given.arguments()
        if output is not None:
            is_pair = "value_shape" in arguments and len(set(arguments.get("wrt", "xy"))) > 1
            files.check_target(output, 1 + is_pair, arguments["out_grad"].dtype)
            if output.exists() and any(output.samefile(path) for path in given.paths):
                raise InvalidArgumentError(f"{output} is one of the inputs; write elsewhere")
        gradients = _gradients(client, op, arguments)
        if not gradients:
            raise InvalidArgumentError("there is no value_grad without --value-shape")
        if output is not None:
            files.write(output, gradients)
        for name, array in gradients.items():
            shown = f"in {output}" if output else f"=\n{array}"
            click.echo(f"{name} {array.dtype.name}{list(array.shape)} {shown}")


def _compare(op: str, bundles: list[str], url: str, tls_ca: str | None, **flags: Any) -> None:
    with connected(url, tls_ca) as client:
        if np.isnan([flags["max_ulps"] or 0, flags["atol"]]).any():
            raise InvalidArgumentError("--max-ulps and --atol cannot be NaN")
        given = GivenArguments(op, bundles, flags)
        names = ["x_grad", "value_grad"] if op == "set_value" else ["x_grad"]
        theirs = {name: a for name in names if (a := given.tensor(name, False)) is not None}
        theirs = theirs or {"x_grad": given.tensor("x_grad")}
        arguments = given.arguments()
        if "value_grad" in theirs:
            arguments.setdefault("value_shape", theirs["value_grad"].shape)
        if "x" in arguments and arguments["x"].dtype.name != arguments["out_grad"].dtype.name:
            raise InvalidArgumentError("x and out_grad must have one dtype")
        wide = {name: comparison.widened(arguments[name]) for name in TENSORS if name in arguments}
        arguments, dtype = arguments | wide, arguments["out_grad"].dtype
        exact, passes = _gradients(client, op, arguments), True
        for name, array in theirs.items():
            _check_comparable(name, array, exact.get(name), dtype)
        most, allowed = 0 if dtype.kind == "i" else flags["max_ulps"], {}
        if most is None:
            most = comparison.USUAL_ULPS
            allowed = bounds.error_bounds(
                op, arguments, exact, dtype, partial(_gradients, client, op)
            )
        for name, array in theirs.items():
            found = comparison.Comparison(
                array, exact[name], flags["atol"], most, allowed.get(name)
            )
            click.echo("\n".join(found.report(name, flags["worst"])))
            passes &= not found.is_past.any()
    raise SystemExit(0 if passes else 1)


def _check_comparable(name: str, theirs: Any, exact: Any, dtype: np.dtype[Any]) -> None:
    if exact is None:
        raise InvalidArgumentError(f"{flag(name)} is given, but --wrt leaves it out")
    if (theirs.shape, theirs.dtype.name) != (exact.shape, dtype.name):
        found, wanted = (
            f"{theirs.dtype.name}{list(theirs.shape)}",
            f"{dtype.name}{list(exact.shape)}",
        )
        raise InvalidArgumentError(f"your {name} is {found}, but it must be {wanted}")


def _group(
    name: str, about: str, run: Callable[..., None], more: Callable[[str], Any]
) -> click.Group:
    commands = [
        click.Command(
            op,
            callback=partial(run, op),
            params=[*flags_of(op), *more(op), *CONNECTION],
            help=inspect.getdoc(getattr(Client, f"{op}_grad")),
        )
        for op in OPS
    ]
    return click.Group(name, commands, help=about, subcommand_metavar="OP [ARGS]...")


def _grad_flags(op: str) -> list[click.Option]:
    about = "A .npy, .npz or .safetensors file to write. Without it the gradient is printed."
    return [
        click.Option(
            ["-o", "--output"], type=click.Path(dir_okay=False, path_type=Path), help=about
        )
    ]


def _compare_flags(op: str) -> list[click.Option]:
    def number(name: str, default: float | None, kind: Any, about: str) -> click.Option:
        return click.Option(
            [name], default=default, type=kind(min=0), help=about, show_default=True
        )

    return [
        tensor_flag("x_grad", "Your gradient, unless a FILE has it."),
        *[tensor_flag("value_grad", "Your value's gradient.")] * (op == "set_value"),
        number("--max-ulps", None, click.FloatRange, "The tolerance. [default: the error bound]"),
        number(
            "--atol", 0, click.FloatRange, "Errors up to this count as 0, for sums that cancel."
        ),
        number("--worst", 5, click.IntRange, "How many of the worst elements to show."),
    ]


COMMANDS = [
    click.Command(
        "info",
        callback=_info,
        params=[*CONNECTION],
        help="Show a server's device, ops and limits.",
    ),
    _group("grad", "Compute an op's gradient from files.", _grad, _grad_flags),
    _group(
        "compare", "Hold your own gradient of an op to the exact one.", _compare, _compare_flags
    ),
]
