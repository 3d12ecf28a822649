"""Turns an op's arguments into flags, using the signature of the client's method."""

import ast
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gradserve.commands import files
from gradserve_core.errors import InvalidArgumentError
from gradserve_core.gradients import Gradients

OPS = sorted(
    name.removesuffix("_grad")
    for name in vars(Gradients)
    if name.endswith("_grad") and name[0] != "_"
)


def integers(text: str) -> list[int]:
    """Parses integers that are written as 0,2 or as [0, 2]."""
    return [int(part) for part in text.strip("[]() ").replace(",", " ").split()]


def one_or_more_axes(text: str) -> int | list[int]:
    axes = [] if text.lower() in ("all", "none") else integers(text)
    return axes[0] if len(axes) == 1 else axes


def index(text: str) -> Any:
    """Parses an index such as `::2, None, 3`. The text is never run as code."""

    def entry(node: ast.expr | None) -> Any:
        if isinstance(node, ast.Slice):
            return slice(entry(node.lower), entry(node.upper), entry(node.step))
        if isinstance(node, ast.Tuple):
            return tuple(map(entry, node.elts))
        return None if node is None else ast.literal_eval(node)

    try:
        inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        tree = ast.parse(f"_[{inner}]", mode="eval").body
        if isinstance(tree, ast.Subscript) and isinstance(tree.value, ast.Name):
            return entry(tree.slice)
    except (SyntaxError, ValueError):
        pass
    raise click.BadParameter(f"{text!r} is not an index such as '::2, None, 3'")


_OPTION_TYPES: dict[str, tuple[Any, str]] = {
    "axis": (one_or_more_axes, "An axis. A reduction takes several too, as in 0,2, or `all`."),
    "dim": (int, "A synonym of --axis."),
    "x_shape": (integers, "As in 2,3. --x will do instead."),
    "value_shape": (
        integers,
        "As in 2,3, or '' for a 0-d value. Without it there is no value_grad.",
    ),
    "index": (index, "As in '::2, None, 3'."),
    "wrt": (lambda text: text.split(","), "x, value or x,value."),
    "ties": (click.Choice(["split", "full"]), "What each of equal extremes gets."),
    "porder": (float, "The norm's order; inf and -inf work."),
    "epsilon": (float, "Added to the norm."),
}
# An option that is not listed above gets its flag's type from its annotation.
_PLAIN_TYPES = {int: click.INT, float: click.FLOAT, str: click.STRING, bool: click.BOOL}


def _parameters(op: str) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(getattr(Gradients, f"{op}_grad")).parameters
    return {name: each for name, each in parameters.items() if name not in ("self", "into", "keep")}


TENSORS = {
    name
    for op in OPS
    for name, each in _parameters(op).items()
    if each.kind is not each.KEYWORD_ONLY and name not in _OPTION_TYPES
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def tensor_flag(name: str, about: str) -> click.Option:
    return click.Option([flag(name)], metavar="FILE[:NAME]", help=about)


def flags_of(op: str) -> list[click.Parameter]:
    parameters = _parameters(op)
    flags: list[click.Parameter] = [click.Argument(["bundles"], nargs=-1, metavar="[FILE]...")]
    for name in ["x"] * ("x_shape" in parameters) + list(parameters):
        if name in TENSORS:
            flags.append(tensor_flag(name, f"Unless a FILE has a tensor named {name}."))
        elif name in _OPTION_TYPES:
            kind, about = _OPTION_TYPES[name]
            flags.append(
                click.Option(
                    [flag(name)],
                    type=kind,
                    help=about,
                    required=name == "index",
                    metavar=name.upper(),
                )
            )
        elif parameters[name].default is False:
            flags.append(click.Option([flag(name)], is_flag=True))
        else:
            plain = _PLAIN_TYPES[parameters[name].annotation]
            is_required = parameters[name].default is inspect.Parameter.empty
            flags.append(click.Option([flag(name)], type=plain, required=is_required))
    return flags


class GivenArguments:
    """The arguments that a command was given.

    A tensor without a flag of its own is looked up by name in `bundles`, the positional files.
    """

    def __init__(self, op: str, bundles: Sequence[str], flags: dict[str, Any]) -> None:
        self._op, self._flags = op, flags
        self._found: dict[str, str] = {}
        for bundle in bundles:
            for name in files.names_in(Path(bundle)):
                is_flagged = flags.get(name) is not None and flags[name] is not False
                if name in self._found and name in flags and not is_flagged:
                    detail = f"{self._found[name]} and {bundle} both have {name}"
                    raise InvalidArgumentError(f"{detail}; choose with {flag(name)}")
                if name in _parameters(op) and name not in TENSORS and not is_flagged:
                    detail = f"{bundle} has {name}, but files give only tensors; pass {flag(name)}"
                    raise InvalidArgumentError(f"{detail}, or name each tensor with its own flag")
                self._found[name] = bundle
        self.paths = [Path(each) for each in bundles]

    def tensor(self, name: str, required: bool = True) -> Any:
        if (source := self._flags.get(name)) is None and name in self._found:
            source = f"{self._found[name]}:{name}"
        if source is None and required:
            found = ", ".join(list(self._found)[:20]) or "none"
            raise InvalidArgumentError(
                f"{self._op} needs {flag(name)}; the files' tensors: {found}"
            )
        if source is None:
            return None
        self.paths.append(files.split(source)[0])
        return files.read(source, name)

    def arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments for the client's method."""
        arguments = {}
        for name in _parameters(self._op):
            value = self.tensor(name) if name in TENSORS else self._flags[name]
            if name == "x_shape":
                x = self.tensor("x", required=False)
                if (x is None) if value is None else (x is not None and [*x.shape] != value):
                    raise InvalidArgumentError(
                        f"{self._op} needs --x-shape or --x, and they must agree"
                    )
                value = x.shape if value is None else value
            if value is not None or name == "index":
                arguments[name] = value
        return arguments
