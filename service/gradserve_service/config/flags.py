"""Turns the fields of a settings class into flags that the environment can set too."""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any, TypeVar

import click

SettingsClass = TypeVar("SettingsClass")


class _Bytes(click.types.IntParamType):
    name = "size"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        if isinstance(value, int):
            return value
        from pydantic import ByteSize, TypeAdapter

        with suppress(ValueError, OverflowError):
            if 0 < (size := int(TypeAdapter(ByteSize).validate_python(value))) < 2**62:
                return size
        raise click.BadParameter(f"{value!r} is not a size above 0, such as 1000, 500MB or 2GiB")


class _Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if (seconds := super().convert(value, param, ctx)) != seconds:
            self.fail("NaN is not a number of seconds")
        return seconds


class _Flag(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # Kubernetes sets GRADSERVE_PORT=tcp://... in every pod if a Service is named gradserve.
        value = super().resolve_envvar_value(ctx)
        return None if self.name == "port" and (value or "").startswith("tcp://") else value


def _click_type(field: Field[Any]) -> Any:
    if field.name.endswith("_bytes"):
        return _Bytes()
    if field.name.endswith("_seconds"):
        return _Seconds(0, 1e9, min_open=True)
    if field.name.startswith(("max_", "min_")):
        return click.IntRange(min=1)
    if field.name.startswith("tls_"):
        return click.Path(exists=True, dir_okay=False)
    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    return {
        "port": click.IntRange(0, 65535),
        "log_level": levels,
        "ingress": click.Choice(["direct", "proxy"]),
    }.get(field.name)


def flags_for(*classes: Any, without: Container[str] = ()) -> Callable[[Any], Any]:
    """Returns a decorator that gives a command a flag for each setting of these classes."""

    def decorate(command: Any) -> Any:
        for field in reversed(
            [
                each
                for kind in classes
                for each in fields(kind)
                if each.metadata and each.name not in without
            ]
        ):
            click.option(
                "--" + field.name.replace("_", "-"),
                cls=_Flag,
                help=field.metadata["help"],
                default=field.default or None,
                is_flag=field.type is bool,
                type=_click_type(field),
                envvar=f"GRADSERVE_{field.name.upper()}",
                show_default=True,
                show_envvar=True,
            )(command)
        return command

    return decorate


def from_flags(kind: Callable[..., SettingsClass], given: dict[str, Any]) -> SettingsClass:
    """Builds a settings class from the flags that were given. The rest keep their defaults."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: given[name] for name in names if given.get(name) is not None})
