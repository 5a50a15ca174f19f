"""Results as text."""

from collections.abc import Iterable

import click

from seld_cli.advice import translate_advice


def print_message(message: str, err: bool = False) -> None:
    """Print text from the library, with its advice translated to command-line syntax."""
    click.echo(translate_advice(message), err=err)


def print_table(rows: Iterable[Iterable[object]]) -> None:
    from seld_data.display import Table

    click.echo(f"{Table(rows)!r}\n")
