"""Translates the Python advice in library messages into command-line syntax, using click's parameter definitions.

    `force=True`                              --force
    `init="best.pt", steps=0`                 --init best.pt --steps 0
    `settings={"audio.order": "fuma"}`        --set audio.order=fuma
    `model=...`                               --model
    `seldkit.locate`                          `seld locate`
    `seldkit.cache_features("a", cache="c")`  `seld features a --cache c`

A command that ends its line has no backticks, so that it can be pasted. Any other text is unchanged.
"""

import ast
import logging
import re
import shlex
from collections.abc import Iterator
from typing import Any

import click

from seld_cli.binding import ApiCommand

_STRING_LITERAL = r""" '(?:[^'\\\n]|\\.)*' | "(?:[^"\\\n]|\\.)*" """
_FRAGMENT = re.compile(rf"""` ( (?:\w+=|seldkit\.) (?:{_STRING_LITERAL}|[^`'"\n])* ) `""", re.VERBOSE)


def translate_advice(text: str) -> str:
    """Translate every Python fragment in `text`. Requires an active click context."""
    return _FRAGMENT.sub(_translate_python_fragment, text)


def translate_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that translates the record's message."""
    if click.get_current_context(silent=True):  # the context is thread-local
        record.msg, record.args = translate_advice(record.getMessage()), ()
    return True


def _translate_python_fragment(match: re.Match[str]) -> str:
    try:
        if not match[1].startswith("seldkit."):
            return _translate_keywords_to_flags(match[1])
        statements: list[Any] = ast.parse(match[1]).body
        commands = "; ".join(_translate_call_to_command(statement.value) for statement in statements)
    except (SyntaxError, ValueError, KeyError):  # not a literal, or no command-line equivalent
        return match[0]
    ends_line = match.string[match.end() : match.end() + 1] in ("", "\n")
    return commands if ends_line else f"`{commands}`"


def _translate_keywords_to_flags(source: str) -> str:
    commands = _list_commands().values()
    options = {p.name: p for command in commands for p in command.params if isinstance(p, click.Option)}
    call: Any = ast.parse(f"call({source})", mode="eval").body
    words = []
    for keyword in call.keywords:
        words += _format_command_line_words(options[keyword.arg], ast.literal_eval(keyword.value))
    return shlex.join(words)


def _translate_call_to_command(node: Any) -> str:
    function_name = ast.unparse(node.func if isinstance(node, ast.Call) else node).removeprefix("seldkit.")
    commands = {c.function_name: (name, c) for name, c in _list_commands().items() if isinstance(c, ApiCommand)}
    command_name, command = commands[function_name]
    words = ["seld", *command_name.split()]
    if isinstance(node, ast.Call):
        nodes = dict(zip(command.get_api_signature().parameters, node.args, strict=False))
        nodes |= {str(keyword.arg): keyword.value for keyword in node.keywords}
        arguments = {name: ast.literal_eval(value) for name, value in nodes.items()}
        for fold, split in arguments.pop("folds", {}).items():  # the command has one option for each split
            arguments.setdefault(f"{split}_folds", []).append(fold)
        parameters = {parameter.name: parameter for parameter in command.params}
        for name, value in arguments.items():
            words += _format_command_line_words(parameters[name], value)
    return shlex.join(words)


def _list_commands() -> dict[str, click.Command]:
    """Every command, by its space-separated path below `seld`."""

    def iterate_commands(group: click.Command, prefix: str) -> Iterator[tuple[str, click.Command]]:
        for name, command in getattr(group, "commands", {}).items():
            yield prefix + name, command
            yield from iterate_commands(command, f"{prefix}{name} ")

    return dict(iterate_commands(click.get_current_context().find_root().command, ""))


def _format_command_line_words(parameter: click.Parameter, value: Any) -> list[str]:
    """The command-line words that set `parameter` to `value`."""
    flag = max(parameter.opts, key=len)
    if value is ... or value is True:
        return [flag]
    if value is None or value is False:
        return []
    if isinstance(value, dict):
        value = [f"{key}={_format_setting_value(setting)}" for key, setting in value.items()]
    items = [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]
    if isinstance(parameter, click.Argument):
        return [f"./{item}" if item.startswith("-") else item for item in items]
    if parameter.multiple:
        return [word for item in items for word in (flag, item)]
    return [flag, *items] if parameter.nargs > 1 else [flag, ",".join(items)]


def _format_setting_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
