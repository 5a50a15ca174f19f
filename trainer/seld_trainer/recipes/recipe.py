"""Recipes: a model's features, network and training settings, all in one TOML file. Does not import torch."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seld_data.errors import SeldError
from seld_data.features import check_settings, configure_feature, find_feature, is_feature_setting
from seld_data.settings import (
    Constraint,
    Interval,
    Settings,
    coerce_settings,
    flatten_settings,
    read_toml,
    validate_choice,
    validate_values,
)
from seld_data.units import FORMATS, LABEL_HOP
from seld_trainer.recipes.augmentation_rules import require_augmentation_support
from seld_trainer.recipes.sections import (
    SECTIONS,
    AugmentationSettings,
    FineTuningSettings,
    InferenceSettings,
    InputSettings,
    TrainingSettings,
    ValidationSettings,
    map_flat_keys_to_fields,
)
from seld_trainer.registry import BUILT_IN_CLASSES, to_registry_name

_DIRECTORY = Path(__file__).parent
_CONSTRAINTS: dict[str, Constraint] = {  # every other number must be at least 0
    "schedule": ("constant", "halve", "cosine"),
    "validation": ("rooms", "test", "none"),
    "distance": ("off", "on", "auto"),
    "visual_frames": ("first", "all"),
    **dict.fromkeys(("threshold", "mix", "time_mask", "frequency_mask", "average"), Interval(0, 1)),
    **dict.fromkeys(("batch", "rate", "validations", "rotations"), Interval(0, exclude_minimum=True)),
}
_BUDGET_KEYS = ("epochs", "steps", "minutes")
_OPTION_TABLES = {"options": "network", "output_options": "output"}  # each table holds one class's arguments


@dataclass(frozen=True)
class Recipe:
    """A network, its output format, and a group of settings for each concern. See docs/reference/settings.md."""

    name: str = ""
    revision: int = 1  # incremented when a built-in recipe's defaults change
    network: str = ""
    options: Settings = field(default_factory=dict)
    output: str = "multi-accdoa"
    output_options: Settings = field(default_factory=dict)
    distance: str = "off"

    inputs: InputSettings = field(default_factory=InputSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    fine_tuning: FineTuningSettings = field(default_factory=FineTuningSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    augmentation: AugmentationSettings = field(default_factory=AugmentationSettings)
    inference: InferenceSettings = field(default_factory=InferenceSettings)

    def to_flat_dict(self) -> Settings:
        """Every setting under its TOML key, as run.json stores it. The options and feature settings are tables."""
        flat = {key: value for key, value in vars(self).items() if key not in SECTIONS}
        for name, section in SECTIONS.items():
            values = vars(getattr(self, name))
            flat |= {key: values[field_name] for key, field_name in map_flat_keys_to_fields(section).items()}
        return copy.deepcopy(flat)

    @classmethod
    def from_flat_dict(cls, flat: Mapping[str, Any]) -> "Recipe":
        """The inverse of `to_flat_dict`. Missing keys take their defaults. No referenced class is imported."""
        if unknown := flat.keys() - cls().to_flat_dict().keys():
            raise SeldError(f"This seldkit does not know the settings {', '.join(sorted(unknown))}. Upgrade seldkit.")
        remaining, sections = dict(flat), {}
        for name, section in SECTIONS.items():
            fields = map_flat_keys_to_fields(section)
            sections[name] = section(**{fields[key]: remaining.pop(key) for key in fields if key in flat})
        return cls(**remaining, **sections)

    def list_class_references(self, format: str) -> list[str]:
        """Every `module:Class` that the recipe names for this format: the network, the output and any features."""
        return [self.network, self.output, *(name for name in self.get_features(format) if ":" in name)]

    def get_audio_features(self, format: str) -> list[str]:
        return getattr(self.inputs, format)

    def get_features(self, format: str) -> list[str]:
        """The names of the audio features, then the visual ones."""
        return self.get_audio_features(format) + self.inputs.visual

    def get_rows_per_label(self, format: str) -> int:
        """Rows per label frame of the first audio feature that is not a separate input. `clip` counts these rows."""
        features = [configure_feature(name, self.inputs.feature_settings) for name in self.get_audio_features(format)]
        return LABEL_HOP // min(features, key=lambda feature: feature.separate).hop

    def get_required_feature_settings(self, format: str) -> Settings:
        """The settings that the cached variants must have. Other settings, such as source metadata, are free."""
        required = flatten_settings({name: find_feature(name).defaults for name in self.get_audio_features(format)})
        for name, feature in zip(self.inputs.visual, map(find_feature, self.inputs.visual), strict=True):
            # Require the defaults, so that boxes cached at another recipe's resolution are not selected.
            required |= {
                f"{feature.settings_from or name}.{key}": feature.defaults[key] for key in feature.later_settings
            }
        required |= self.inputs.feature_settings | ({"audio.array": "stereo"} if format == "stereo" else {})
        if self.augmentation.swap or self.inference.rotations > 1:
            features = map(find_feature, self.get_features(format))
            required |= flatten_settings(
                {feature.settings_from or feature.name: feature.settings_for_swaps() for feature in features}
            )
        return required

    def apply_overrides(self, overrides: Settings) -> "Recipe":
        """A copy with settings such as {"batch": 32, "options.layers": 4, "vqt.hop": 512}, which are type-checked."""
        current, overrides = self.to_flat_dict(), flatten_settings(overrides)
        for key in [key for key in overrides if key.startswith("rate_scale.")]:
            scale = coerce_settings({key: overrides.pop(key)}, {key: 0.0}, {key: Interval(0)})[key]
            current["rate_scale"][key.removeprefix("rate_scale.")] = scale
        tables, feature_settings = {name: current.pop(name) for name in _OPTION_TABLES}, current.pop("feature_settings")
        options = flatten_settings(tables)
        feature_keys = {key for key in overrides.keys() - options.keys() if "." in key and is_feature_setting(key)}
        feature_settings |= check_settings({key: value for key, value in overrides.items() if key in feature_keys})
        recipe_overrides = {key: value for key, value in overrides.items() if key not in feature_keys}
        if (distance := str(recipe_overrides.get("distance")).lower()) in ("true", "false"):
            recipe_overrides["distance"] = "on" if distance == "true" else "off"
        recipe_overrides = coerce_settings(recipe_overrides, current | options)
        for key in recipe_overrides.keys() & _OPTION_TABLES.values():
            recipe_overrides[key] = to_registry_name(recipe_overrides[key])
        if len(budgets := [key for key in _BUDGET_KEYS if recipe_overrides.get(key)]) > 1:
            raise SeldError("Give only one of epochs, steps and minutes.")
        if budgets or "steps" in recipe_overrides:  # steps=0 clears the budget
            current |= {"epochs": 0, "steps": 0, "minutes": 0.0}
        for key in recipe_overrides.keys() & options.keys():
            table, _, option = key.partition(".")
            tables[table][option] = recipe_overrides.pop(key)
        return Recipe.from_flat_dict(current | recipe_overrides | tables | {"feature_settings": feature_settings})

    def validate_settings(self, format: str) -> None:
        """Raise SeldError if a setting is out of range, or if the recipe cannot be used with this format."""
        settings = self.to_flat_dict()
        if self.network in BUILT_IN_CLASSES["network"]:
            settings |= flatten_settings({"options": self.options})
        non_negative = {key: Interval(0) for key, value in settings.items() if isinstance(value, int | float)}
        validate_values(settings | {"format": format}, non_negative | _CONSTRAINTS | {"format": FORMATS})
        supported_formats = [name for name in FORMATS if self.get_audio_features(name)]
        if supported_formats and format not in supported_formats:
            raise SeldError(
                f"The recipe {self.name} lists no {format} features. Use `format={supported_formats[0]!r}`, or list "
                f"features in the setting {format}."
            )
        for key in ("network", "output", format):
            if not settings[key]:
                raise SeldError(f"The recipe {self.name} needs a value for {key}.")
        for names, source in ((self.get_audio_features(format), "audio"), (self.inputs.visual, "video")):
            for name in names:
                if find_feature(name, format).source != source:
                    raise SeldError(f"{name} is not one of the {source} features.")
                if names.count(name) > 1:
                    raise SeldError(f"The recipe {self.name} lists {name} twice. Remove one.")
        features = [configure_feature(name, self.inputs.feature_settings) for name in self.get_features(format)]
        require_augmentation_support(self.augmentation, self.inference.rotations, self.inputs.relative_level, features)
        if self.inputs.clip < self.get_rows_per_label(format):
            raise SeldError("clip must be at least one label frame long.")


def list_recipe_names() -> list[str]:
    return sorted(path.stem for path in _DIRECTORY.glob("*.toml"))


def load_recipe(model: str | os.PathLike[str], overrides: Settings | None = None) -> Recipe:
    """Load a recipe, which `train` accepts as its model.

    Args:
        model: A built-in recipe's name, or a .toml file, whose `base` key may name a built-in recipe.
        overrides: Settings to change, such as {"batch": 8, "options.width": 24}.
    """
    return read_recipe(os.fspath(model)).apply_overrides(overrides or {})


def read_recipe(model: str, built_in: Recipe | None = None) -> Recipe:
    """Read a recipe by name or path. `built_in` replaces the built-in recipe that `model` or its `base` names."""
    if built_in and model in list_recipe_names():
        return built_in
    if not model.lower().endswith(".toml") and model not in list_recipe_names():
        raise SeldError(
            f"There is no model named {model!r}. Choose from {', '.join(list_recipe_names())}, or a .toml file."
        )
    path = Path(model) if model.lower().endswith(".toml") else _DIRECTORY / f"{model}.toml"
    table = read_toml(path)
    base = table.pop("base", None)
    recipe = Recipe()
    if base is not None:
        recipe = read_recipe(validate_choice(f"{path}: base", base, list_recipe_names()), built_in)
    tables = {  # a file that names another class does not inherit the options of the base's class
        name: ({} if class_key in table else getattr(recipe, name)) | table.pop(name, {})
        for name, class_key in _OPTION_TABLES.items()
    }
    try:
        return replace(recipe, name=path.stem, **tables).apply_overrides(flatten_settings(table))
    except SeldError as error:
        raise SeldError(f"{path}: {error}") from None
