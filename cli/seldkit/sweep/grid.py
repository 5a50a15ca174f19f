"""Expands a sweep's settings that have a list of values into one system for each combination."""

import itertools
import math
import re
from typing import Any

from seld_data.errors import SeldError
from seld_data.settings import Settings
from seld_trainer.recipes.recipe import Recipe

_MAX_COMBINATIONS = 1_000


def expand_sweep_grid(name: str, settings: Settings, recipe: Recipe) -> dict[str, Settings]:
    """Return each combination of the listed values, by a name such as "swift+rate=0.001". `recipe` gives the types."""
    axes = {key: values for key, values in settings.items() if _is_grid_axis(key, values, recipe)}
    if not 0 < (count := math.prod(map(len, axes.values()))) <= _MAX_COMBINATIONS:
        raise SeldError(f"the lists of {', '.join(axes)} give {count:,} combinations; use 1 to {_MAX_COMBINATIONS:,}.")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    named = {"+".join([name, *itertools.starmap(_format_grid_point_name, point.items())]): point for point in points}
    if len(named) < len(points):
        raise SeldError(f"the lists of {', '.join(axes)} repeat a value, or have values that differ only in symbols.")
    return named


def _is_grid_axis(key: str, value: Any, recipe: Recipe) -> bool:
    """A setting that is itself a list, such as `foa`, needs a list of lists."""
    if not isinstance(value, list):
        return False
    try:
        recipe.apply_overrides({key: value})
    except SeldError:
        return True
    return bool(value) and all(isinstance(item, list) for item in value) and not _is_list_of_lists_option(key, recipe)


def _is_list_of_lists_option(key: str, recipe: Recipe) -> bool:
    """Whether the setting is an argument of a custom network whose default is a list of lists."""
    default = recipe.options.get(key.removeprefix("options."))
    return isinstance(default, list) and any(isinstance(item, list) for item in default)


def _format_grid_point_name(key: str, value: Any) -> str:
    text = "-".join(map(str, value)) if isinstance(value, list) else str(value)
    return re.sub(r"[^\w.=-]", "_", f"{key}={text.lower() if isinstance(value, bool) else text}")
