"""Feature definitions: shape, rate, settings and augmentation rules. `seld_pipeline` computes the values."""

from seld_data.features.base import Feature
from seld_data.features.moves import Moves
from seld_data.features.registry import (
    DEFAULTS,
    FEATURES,
    add_companions,
    check_settings,
    find_feature,
    get_feature_settings,
    is_feature_setting,
)
from seld_data.features.variant import Variant, configure_feature, make_variant

__all__ = [
    "DEFAULTS",
    "FEATURES",
    "Feature",
    "Moves",
    "Variant",
    "add_companions",
    "check_settings",
    "configure_feature",
    "find_feature",
    "get_feature_settings",
    "is_feature_setting",
    "make_variant",
]
