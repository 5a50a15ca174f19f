"""The validator for all settings and API arguments: unknown keys, types, choices and ranges."""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seld_data.errors import SeldError

Settings = dict[str, Any]
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


@dataclass(frozen=True)
class Interval:
    """A range of numbers. It includes both bounds unless `exclude_minimum` is set, and never includes NaN."""

    minimum: float
    maximum: float = math.inf
    exclude_minimum: bool = False

    def __contains__(self, value: float) -> bool:
        return self.minimum <= value <= self.maximum and not (self.exclude_minimum and value == self.minimum)

    def __str__(self) -> str:
        if self.maximum == math.inf:
            return f"above {self.minimum:,}" if self.exclude_minimum else f"at least {self.minimum:,}"
        if self.exclude_minimum:
            return f"above {self.minimum:,} and at most {self.maximum:,}"
        return f"from {self.minimum:,} to {self.maximum:,}"


Constraint = Interval | Collection[Any]


def validate_values(values: Mapping[str, Any], constraints: Mapping[str, Constraint]) -> None:
    """Raise SeldError if a value, or an item of a list or tuple, violates its key's constraint. None is valid."""
    for key, value in values.items():
        if key in constraints and value is not None:
            for item in value if isinstance(value, list | tuple) else [value]:
                if item not in constraints[key]:
                    raise SeldError(f"{key} must be {_describe_constraint(constraints[key])}, not {item!r}.")


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` as lower-case text, which must be in `choices`. The number 2024 is accepted as "2024"."""
    validate_values({name: str(value).lower()}, {name: choices})
    return str(value).lower()


def coerce_settings(
    overrides: Mapping[str, Any], defaults: Mapping[str, Any], constraints: Mapping[str, Constraint] | None = None
) -> Settings:
    """Convert each override to the type of its default, and validate it. A key without a default raises SeldError."""
    for key in overrides:
        if key not in defaults:
            import difflib

            matches = difflib.get_close_matches(key, defaults, 1)
            hint = f"Did you mean {matches[0]}?" if matches else f"The settings are {', '.join(defaults)}."
            raise SeldError(f"There is no setting named {key!r}. {hint}")
    settings = {key: _coerce_setting_value(key, value, type(defaults[key])) for key, value in overrides.items()}
    validate_values(settings, constraints or {})
    return settings


def _coerce_setting_value(key: str, original: Any, value_type: type) -> Any:
    value = original
    if isinstance(value, str) and value_type is list:
        value = [item.strip() for item in value.split(",") if item.strip()]
    elif isinstance(value, str) and value_type is bool:
        value = {"true": True, "false": False}.get(value.lower())
    elif (isinstance(value, str) and value_type is not str) or (value_type is float and type(value) is int):
        with contextlib.suppress(ValueError):
            value = value_type(value)
    if type(value) is not value_type or (isinstance(value, float) and not math.isfinite(value)):
        raise SeldError(f"{key} must be {_TYPE_NAMES.get(value_type, value_type.__name__)}, not {original!r}.")
    return value


def _describe_constraint(constraint: Constraint) -> str:
    if isinstance(constraint, Interval):
        return str(constraint)
    if isinstance(constraint, range):
        bounds = f"{constraint[0]} to {constraint[-1]}"
        return bounds if constraint.step == 1 else f"{bounds} in steps of {constraint.step}"
    return f"one of {', '.join(str(choice) for choice in constraint if choice != '')}"


def read_toml(path: Path) -> Settings:
    import tomllib

    from seld_data.storage.files import read_text

    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SeldError(f"{path} is not valid TOML: {error}.") from None


def flatten_settings(table: Mapping[str, Any], prefix: str = "") -> Settings:
    """Convert nested tables to dotted keys."""
    flat: Settings = {}
    for key, value in table.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
