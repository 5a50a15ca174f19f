"""The exception for errors that users can correct, and formatters for its messages."""

from collections.abc import Iterable


class SeldError(Exception):
    """A mistake that the user can correct. The message names the file, the cause and the next step."""


class StoppedError(SeldError):
    """The job received a stop signal and saved its state."""


def format_api_call(function_name: str, *arguments: object, **keywords: object) -> str:
    """Python source for a call of `seldkit.FUNCTION_NAME`. Between backticks, the CLI shows it as a command."""
    parts = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
    return f"seldkit.{function_name}({', '.join(parts)})"


def format_count(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}es" if noun.endswith("s") else f"{count} {noun}s"


def format_truncated_list(names: Iterable[object], max_count: int = 5) -> str:
    """The first `max_count` names, and the number of the others."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
