"""Binds commands to API functions, so that each default and list of choices has one definition.

Both are looked up on first use, so `seld --help` imports no part of the API.
"""

import inspect
import pkgutil
from functools import cached_property
from typing import Any

import click

import seldkit


class ApiCommand(click.Command):
    """A command that calls `seldkit.FUNCTION_NAME`. By default the function has the command's name."""

    def __init__(self, name: str, function_name: str | None = None, **attributes: Any) -> None:
        super().__init__(name, **attributes)
        self.function_name = function_name or name

    def get_api_signature(self) -> inspect.Signature:
        return inspect.signature(getattr(seldkit, self.function_name))


class ApiOption(click.Option):
    """An option whose default is that of the API function's parameter with the same name."""

    def get_default(self, ctx: click.Context, call: bool = True) -> Any:
        assert isinstance(ctx.command, ApiCommand) and self.name
        return ctx.command.get_api_signature().parameters[self.name].default


class LazyChoice(click.Choice):
    """Case-insensitive choices, from a constant given as "module:NAME"."""

    case_sensitive = False

    def __init__(self, reference: str) -> None:
        self.reference = reference

    @cached_property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(pkgutil.resolve_name(self.reference))
