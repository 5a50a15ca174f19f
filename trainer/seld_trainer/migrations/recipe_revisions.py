"""Runs stored before a built-in recipe's defaults changed keep the defaults of their own revision.

A repeated command then still resumes its run, and a seed added to a sweep is comparable with the existing seeds.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from seld_data.errors import SeldError
from seld_data.features import FEATURES
from seld_data.settings import Settings, flatten_settings
from seld_trainer.recipes.recipe import Recipe, read_recipe


def load_recipe_at_revision(model: str, stored_recipes: Iterable[Recipe], *overrides: Settings) -> Recipe:
    """Load a recipe and apply each of `overrides` in turn.

    If a stored recipe is another revision of it, that one supplies every setting that the user does not override.
    """

    def load_recipe_over_base(base: Recipe | None) -> Recipe:
        recipe = read_recipe(model, base)
        for settings in overrides:
            recipe = recipe.apply_overrides(settings)
        return recipe

    current = load_recipe_over_base(None)
    for stored in stored_recipes:
        if stored.name == current.name and stored.revision != current.revision:
            with suppress(SeldError):  # an override names an option that the stored revision lacks
                return load_recipe_over_base(stored)
    return current


def adapt_recipe_to_checkpoint(recipe: Recipe, stored: Recipe) -> Recipe:
    """If the checkpoint's recipe `stored` is an earlier revision, restore its network options and input settings."""
    if stored.network != recipe.network or stored.revision >= recipe.revision:
        return recipe
    defaults = {
        name: {key: feature.defaults[key] for key in feature.later_settings}
        for name, feature in FEATURES.items()
        if feature.source == "audio"
    }
    overrides = {
        key: stored.inputs.feature_settings.get(key, value) for key, value in flatten_settings(defaults).items()
    }
    overrides |= {"relative_level": stored.inputs.relative_level, "revision": stored.revision}
    return replace(recipe, options=stored.options).apply_overrides(overrides)
