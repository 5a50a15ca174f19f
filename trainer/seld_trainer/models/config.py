"""The configuration of a model: everything except its weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from seld_data.features import Variant, add_companions, make_variant
from seld_data.settings import Settings
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.recipes.sections import InferenceSettings
from seld_trainer.registry import BUILT_IN_CLASSES, to_registry_name


@dataclass(frozen=True)
class ModelConfig:
    """The arguments of a `SeldModel`, and the settings for computing its features. `to_dict` gives it as JSON values.

    Attributes:
        network, output: Registry names such as "swift" and "multi-accdoa", or `module:Class` references.
        options, output_options: The keyword arguments of those two classes.
        format: "foa", "mic" or "stereo". The positions of a custom array are in the settings of `variants`.
        classes: The class names, in index order.
        distance: Whether the network predicts distance.
        features: The names of the audio features, then of the visual features.
        variants: The settings and shape of each feature and of its companions, by name.
        clip: The length of an input window, in frames of the first audio feature.
        visual_frames: "first" for one video frame per window, or "all" for one per label frame.
        standardize: Whether inputs are scaled by the stored mean and standard deviation.
        relative_level: Whether the level of each window is normalized first.
        activity_weight: The weight of the output's activity loss.
        inference: The threshold, window hop, rotation count and smoothing.
        readings: Each distinct way in which the training audio was read, such as {"order": "fuma"}.
        classes_without_distance: The classes whose distance output was not trained, and is dropped when decoding.
    """

    network: str
    options: Settings
    output: str
    output_options: Settings
    format: str
    classes: list[str]
    distance: bool
    features: list[str]
    variants: dict[str, Variant]
    clip: int
    visual_frames: str
    standardize: bool
    relative_level: bool
    activity_weight: float
    inference: InferenceSettings
    readings: list[Settings] = field(default_factory=list)
    classes_without_distance: list[str] = field(default_factory=list)

    @classmethod
    def from_recipe(
        cls,
        recipe: Recipe,
        format: str,
        classes: Sequence[str],
        distance: bool = False,
        get_variant: Callable[[str], Variant] | None = None,
    ) -> Self:
        """`get_variant` is usually `cache.get_variant`. By default the variants follow the recipe's settings."""
        features = recipe.get_features(format)
        variants = {
            name: get_variant(name) if get_variant else make_variant(name, recipe.get_required_feature_settings(format))
            for name in add_companions(features)
        }
        return cls(
            network=to_registry_name(recipe.network),
            options=recipe.options,
            output=to_registry_name(recipe.output),
            output_options=recipe.output_options,
            format=format,
            classes=list(classes),
            distance=distance,
            features=features,
            variants=variants,
            clip=recipe.inputs.clip,
            visual_frames=recipe.inputs.visual_frames,
            standardize=recipe.inputs.standardise,
            relative_level=recipe.inputs.relative_level,
            activity_weight=recipe.training.activity_weight,
            inference=recipe.inference,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the configuration as JSON values."""
        return asdict(self) | {"variants": {name: variant.to_record() for name, variant in self.variants.items()}}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. No class that `values` names is imported."""
        variants = {name: Variant.from_record(record) for name, record in values["variants"].items()}
        return cls(**{**values, "variants": variants, "inference": InferenceSettings(**values["inference"])})

    @property
    def microphone(self) -> str:
        """The positions of a custom array, or else the format."""
        return str(self.variants[self.features[0]].settings.get("array", self.format))

    @property
    def has_only_built_in_classes(self) -> bool:
        """Whether the network, the output and every feature are seldkit's own classes."""
        return (
            self.network in BUILT_IN_CLASSES["network"]
            and self.output in BUILT_IN_CLASSES["output"]
            and not any(":" in name for name in self.features)
        )

    def list_features(self, source: str) -> list[str]:
        """Return the names of the features that are computed from `source`, which is "audio" or "video"."""
        return [name for name in self.features if self.variants[name].source == source]

    def get_feature_settings(self) -> Settings:
        """Return the settings that reproduce the variants, such as {"mel.bands": 64}."""
        return {key: value for variant in self.variants.values() for key, value in variant.to_overrides().items()}
