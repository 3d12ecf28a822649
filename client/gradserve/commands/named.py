"""Defines the `put`, `get`, `ls` and `rm` commands, for named tensors."""

import json
from pathlib import Path
from typing import Any

import click

from gradserve.commands import files
from gradserve.commands.connecting import CONNECTION, connected


@click.command(params=[*CONNECTION])
@click.argument("file")
@click.option("--name", required=True, help="The name to keep it under, such as books/hazard.")
@click.option("--shared", is_flag=True, help="Let all other keys read it.")
def put(file: str, name: str, shared: bool, url: str, tls_ca: str | None) -> None:
    """Keep a tensor on the server's disk.

    FILE is a .npy, .npz or .safetensors file, or FILE:TENSOR if it has several.
    """
    with connected(url, tls_ca) as client:
        handle = client.put(files.read(file), name, shared=shared)
        click.echo(f"{name} {_type(handle.dtype.name, handle.shape)} is on the server")


@click.command(params=[*CONNECTION])
@click.argument("name")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .npy, .npz or .safetensors file to write. Without it the tensor is printed.",
)
def get(name: str, output: Path | None, url: str, tls_ca: str | None) -> None:
    """Download a named tensor."""
    with connected(url, tls_ca) as client:
        handle = client.get(name)
        if output is None:
            shown = f"=\n{handle.numpy()}"
        else:
            files.check_target(output, 1, handle.dtype)
            if output.suffix == ".npy":
                files.write_mapped(output, handle.shape, handle.dtype, handle.numpy)
            else:
                files.write(output, {"x": handle.numpy()})
            shown = f"in {output}"
        click.echo(f"{name} {_type(handle.dtype.name, handle.shape)} {shown}")


@click.command(params=[*CONNECTION])
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def ls(as_json: bool, url: str, tls_ca: str | None) -> None:
    """List the named tensors that this key can read, and its unnamed ones."""
    with connected(url, tls_ca) as client:
        tensors = client.tensors()
    if as_json:
        click.echo(json.dumps(tensors, indent=2))
        return
    rows = [["BYTES", "TYPE", "OWNER", "ACCESS", "NAME"], *map(_row, tensors)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for size, *rest in rows:
        cells = [size.rjust(widths[0]), *map(str.ljust, rest, widths[1:])]
        click.echo("  ".join(cells).rstrip())


@click.command(params=[*CONNECTION])
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--unnamed", is_flag=True, help="Free all of this key's unnamed tensors.")
def rm(names: tuple[str, ...], unnamed: bool, url: str, tls_ca: str | None) -> None:
    """Delete named tensors from the server's disk."""
    if not (names or unnamed):
        raise click.UsageError("give a NAME, or --unnamed")
    with connected(url, tls_ca) as client:
        for name in names:
            client.delete(name)
            click.echo(f"{name} is deleted")
        if unnamed:
            client.clear()


def _row(tensor: dict[str, Any]) -> list[str]:
    start = [f"{tensor['bytes']:,}", _type(tensor["dtype"], tensor["shape"])]
    if tensor["name"] is None:
        return [*start, "", "unnamed", tensor["ref"]]
    return [*start, tensor["owner"], "shared" if tensor["shared"] else "private", tensor["name"]]


def _type(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}{list(shape)}"


COMMANDS = [put, get, ls, rm]
