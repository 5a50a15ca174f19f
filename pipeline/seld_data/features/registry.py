"""Lookup of features by name, and validation of their settings.

A name is a short one from `FEATURES`, or `module:Class`. A setting is written `NAME.KEY`, as in `vqt.hop`.
"""

from collections.abc import Mapping
from typing import Any

from seld_data.errors import SeldError
from seld_data.features import audio, encoder, tagger, video
from seld_data.features.base import KINDS, Feature
from seld_data.metadata_settings import READING_NAMES, SETTING_NAMES, split_metadata_settings
from seld_data.plugins import load_class
from seld_data.settings import Interval, Settings, coerce_settings, flatten_settings
from seld_data.units import LABEL_HOP


class Labels(Feature):
    """The label table, which is cached like a feature: frame, class, source, azimuth, elevation and metres."""

    source, shape, dtype = "labels", (6,), "float64"
    extractor = "seld_pipeline.extractor:Extractor"


_CLASSES: dict[str, type[Feature]] = {
    "mel": audio.Mel,
    "iv": audio.Intensity,
    "piv": audio.PseudoIntensity,
    "stereo_cues": audio.StereoCues,
    "gcc": audio.Gcc,
    "vqt": audio.Vqt,
    "magnitude": audio.Magnitude,
    "ipd": audio.Ipd,
    "salsa_lite": audio.SalsaLite,
    "salsa": audio.Salsa,
    "salsa_mic": audio.SalsaMic,
    "waveform": audio.Waveform,
    "covariance": audio.Covariance,
    "tagger": tagger.BeamTags,
    "tagger_mic": tagger.MicBeamTags,
    "encoder": encoder.Encoder,
    "yolox": video.Yolox,
    "boxes": video.Boxes,
    "resnet18": video.ResNet,
    "labels": Labels,
}
FEATURES: dict[str, Any] = {name: cls(name) for name, cls in _CLASSES.items()}  # with default settings
PAPER_FEATURES = ("mel", "iv", "gcc", "stereo_cues", "vqt", "magnitude", "ipd", "yolox", "resnet18")  # the default

VIDEO_DEFAULTS: Settings = {"fps": 10.0}  # the settings that all video features share, as `video.fps`
DIGESTS = ("weights", "code")  # keys in a variant's settings that seldkit fills in
DEFAULTS = flatten_settings(
    {f.settings_from or name: f.defaults for name, f in FEATURES.items()} | {"video": VIDEO_DEFAULTS}
)


def get_feature_class(name: str) -> type[Feature]:
    """For `module:Class`, this imports the module and so runs its code."""
    if name in _CLASSES:
        return _CLASSES[name]
    if ":" not in name:
        raise SeldError(f"There is no feature named {name!r}. Choose from {', '.join(FEATURES)}, or use module:Class.")
    return load_class(name, Feature, "feature")


def find_feature(name: str, format: str | None = None) -> Feature:
    """The named feature with its default settings. Raises SeldError if it does not support `format`."""
    feature = FEATURES.get(name) or get_feature_class(name)(name)
    if format is not None and format not in feature.formats:
        advice = f" Use {name}_{format}." if f"{name}_{format}" in FEATURES else ""
        raise SeldError(f"{name} is a feature of {' and '.join(feature.formats)} audio, not of {format}.{advice}")
    return feature


def validate_feature_class(feature: Feature) -> None:
    """Raise SeldError if a custom feature's attributes are invalid."""
    shape, reserved = feature.shape, {*DIGESTS, *VIDEO_DEFAULTS, *SETTING_NAMES.values()}
    is_shape = isinstance(shape, tuple) and shape and all(type(size) is int and size > 0 for size in shape)
    rules = {
        'source must be "audio" or "video"': feature.source in ("audio", "video"),
        f"shape must be a tuple of positive whole numbers, such as (4, 64), not {shape!r}": is_shape,
        'dtype must be "float16" or "float32"': feature.dtype in ("float16", "float32"),
        f"hop must divide {LABEL_HOP}, the samples in a label frame": (
            type(feature.hop) is int and feature.hop > 0 and LABEL_HOP % feature.hop == 0
        ),
        "piece must be above 0 and at most 600 seconds, and context from 0 to 600": (
            0 < feature.piece <= 600 and 0 <= feature.context <= 600
        ),
        f"kinds must give one of {', '.join(KINDS)} for each channel of a (channel, bin) row": (
            not feature.kinds or (is_shape and shape[:-1] == (len(feature.kinds),) and {*feature.kinds} <= {*KINDS})
        ),
        "defaults must be numbers, text, lists, true or false": all(
            type(value) in (int, float, str, list, bool) for value in feature.defaults.values()
        ),
        f"defaults must have plain names, other than {', '.join(sorted(reserved))}": all(
            str(key).isidentifier() and key not in reserved for key in feature.defaults
        ),
        "method compute(self, data) is missing": feature.extractor or type(feature).compute is not Feature.compute,
    }
    for rule, is_satisfied in rules.items():
        if not is_satisfied:
            raise SeldError(f"Correct the feature {feature.name}: its {rule}.")


def is_feature_setting(key: str) -> bool:
    return key.partition(".")[0] in {*FEATURES, "audio", "video"} or ":" in key


def check_settings(overrides: Mapping[str, Any]) -> Settings:
    """Settings such as {"vqt.hop": "512"}, validated and converted. A key of `module:Class` imports that module."""
    metadata, others = split_metadata_settings(overrides)
    custom_classes = {name: get_feature_class(name) for key in others if ":" in (name := key.rpartition(".")[0])}
    known = DEFAULTS | flatten_settings({name: cls.defaults for name, cls in custom_classes.items()})
    constraints = flatten_settings({name: cls.choices for name, cls in (_CLASSES | custom_classes).items()})
    constraints["video.fps"] = Interval(0, 120, exclude_minimum=True)
    # The metadata keys are listed so that they are suggested for a misspelled key.
    settings = coerce_settings(others, known | dict.fromkeys(SETTING_NAMES, ""), constraints)
    return settings | {key: metadata.get(name, "") for key, name in SETTING_NAMES.items() if key in overrides}


def get_settings_prefix(name: str) -> str:
    """The prefix of a feature's settings. It is the feature's name, unless it follows another's settings."""
    return (FEATURES[name].settings_from if name in FEATURES else "") or name


def get_feature_settings(name: str, overrides: Settings, source: str = "") -> Settings:
    """The overrides for one feature, without their prefix. Given `source`, no class is imported.

    Source metadata, such as `audio.order`, is omitted: it belongs to each recording.
    """
    groups = get_settings_prefix(name), source or get_feature_class(name).source
    keys = [key for key in overrides if key.rpartition(".")[0] in groups and key not in READING_NAMES]
    return {key.rpartition(".")[2]: overrides[key] for key in keys}


def add_companions(names: list[str]) -> list[str]:
    """The names, then the built-in features that are always cached with them."""
    companions = [other for name in names if name in FEATURES for other in FEATURES[name].companions]
    return list(dict.fromkeys(names + companions))
