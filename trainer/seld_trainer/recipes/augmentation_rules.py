"""Checks that every feature of a recipe supports its augmentations."""

from collections.abc import Iterable, Sequence

from seld_data.errors import SeldError
from seld_data.features import Feature
from seld_trainer.recipes.sections import AugmentationSettings

_LEVEL_KINDS = {"db", "magnitude"}
_SPATIAL_KINDS = {"vector", "phase", "lags"}


def needs_levels_for_mixing(feature: Feature) -> bool:
    """Whether mixing the feature requires another feature's levels to select the louder clip in each bin."""
    kinds = {*feature.kinds}
    return bool(kinds & _SPATIAL_KINDS) and not kinds & _LEVEL_KINDS and type(feature).mix is Feature.mix


def find_level_feature(spatial: Feature, features: Iterable[Feature]) -> Feature | None:
    """The first of `features` that holds levels for the spatial feature's rows and frequency bins."""
    for other in features:
        if _LEVEL_KINDS & {*other.kinds} and other.hop == spatial.hop and type(other).mix is Feature.mix:
            scales = {other.frequency_scale, spatial.frequency_scale} - {""}
            if {*spatial.kinds} == {"lags"} or (other.shape[-1] == spatial.shape[-1] and len(scales) < 2):
                return other
    return None


def require_augmentation_support(
    settings: AugmentationSettings, rotations: int, relative_level: bool, features: Sequence[Feature]
) -> None:
    """Raise SeldError, naming the settings to disable, if a feature does not support an enabled augmentation."""
    for feature in features:
        undeclared = feature.source == "audio" and not feature.kinds and "it declares no `kinds` of channel"
        no_bins = undeclared or ("samples" in feature.kinds and "it has no frequency bins")
        no_swap = not feature.can_swap and "it has no `swapped` method"
        no_mix = not feature.can_mix and "it has neither `kinds` nor a `mix` method"
        no_levels = needs_levels_for_mixing(feature) and not find_level_feature(feature, features)
        conflicts = [  # the setting, its disabling value, and the reason if it conflicts
            ("swap", False, settings.swap and no_swap),
            ("rotations", 1, rotations > 1 and no_swap),
            ("mix", 0, settings.mix and (no_mix or (no_levels and "no other feature has the levels of its bins"))),
            ("mixup", 0, settings.mixup and not feature.can_blend and no_mix),
            ("gain", 0, settings.gain and undeclared),
            ("relative_level", False, relative_level and undeclared),
            ("equalise", 0, settings.equalise and no_bins),
            ("frequency_shift", 0, settings.frequency_shift and no_bins),
        ]
        if overrides := {key: value for key, value, reason in conflicts if reason}:
            reasons = dict.fromkeys(str(reason) for _, _, reason in conflicts if reason)
            raise SeldError(
                f"The feature {feature.name} does not support {', '.join(overrides)}: {', and '.join(reasons)}. "
                f"Use `settings={overrides!r}`."
            )
