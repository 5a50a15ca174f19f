"""The keys of source metadata, and their validation. `seld_data.corpus.metadata` applies them to recordings."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from seld_data.array_tables import parse_array_specification
from seld_data.errors import SeldError
from seld_data.settings import Interval, Settings, coerce_settings
from seld_data.units import FORMATS

SETTINGS_ORIGIN = "`settings=...`"  # names the `settings` argument in error messages
SPLITS = ("train", "val", "test", "eval")  # "eval" recordings are cached, and scored only on request
_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test", "evaluation": "eval"}
ORDERS = ("acn", "n3d", "fuma", "a-format", "horizontal", "fuma-horizontal")  # the conventions of FOA channels
SPLIT_NAMES = {split: split for split in SPLITS} | _SPLIT_ALIASES

# Maps keys of `settings` to metadata keys.
READING_NAMES = {
    "audio.order": "order",
    "audio.channels": "channels",
    "labels.columns": "columns",
    "labels.distance_unit": "distance_unit",
    "labels.frame_ms": "frame_ms",
    "labels.overrun": "overrun",
}
SETTING_NAMES = READING_NAMES | {"audio.array": "array"}  # the array affects the features, so variants record it too
_CHOICES = {"split": SPLITS, "format": FORMATS, "order": ORDERS, "distance_unit": ("m", "cm")}
_RANGES = {"frame_ms": Interval(1, 10_000), "overrun": Interval(0)}
_KEYS = ("split", "format", "room", "classes", "class_indices", *SETTING_NAMES.values())
_TYPES = {key: 0.0 if key in _RANGES else "" for key in _KEYS}
_SYNONYMS = {**SPLIT_NAMES, "ambix": "acn", "metres": "m", "meters": "m", "centimetres": "cm", "centimeters": "cm"}


def validate_metadata(declared: Mapping[str, Any], origin: object, directory: Path = Path()) -> Settings:
    """Validate and normalize keys and values. `origin` prefixes errors; paths are relative to `directory`."""
    given = {}
    for key, value in declared.items():
        name = SETTING_NAMES.get(key.lower(), key.lower())
        if isinstance(value, list):
            value = ",".join(map(str, value))
            if name == "classes":
                value += ","  # so that a single name is not parsed as a path
        if name in _CHOICES:
            value = str(value).strip().lower()
            value = _SYNONYMS.get(value, value)
        if value != "":
            given[name] = str(value) if _TYPES.get(name) == "" else value
    try:
        metadata = coerce_settings(given, _TYPES, _CHOICES | _RANGES)
    except SeldError as error:
        raise SeldError(f"{origin}: {error}") from None
    if "channels" in metadata:
        metadata["channels"] = metadata["channels"].replace(" ", "")
        if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)+", metadata["channels"]):
            raise SeldError(f"{origin}: channels are counted from 1 and separated by commas, such as 1,2,3,4.")
    if not re.fullmatch(r"\d{1,9}( +\d{1,9})*", metadata.get("class_indices", "0")):
        raise SeldError(f"{origin}: class_indices must be whole numbers separated by spaces, such as 2 0 1.")
    if "array" in metadata:
        metadata["array"] = parse_array_specification(metadata["array"], directory, origin)
    return metadata


def split_metadata_settings(settings: Mapping[str, Any]) -> tuple[Settings, Settings]:
    """Split `settings` into validated source metadata and the remaining settings."""
    metadata = validate_metadata({key: settings[key] for key in settings if key in SETTING_NAMES}, SETTINGS_ORIGIN)
    return metadata, {key: value for key, value in settings.items() if key not in SETTING_NAMES}


def get_cleared_metadata(settings: Settings) -> Settings:
    """The metadata that `settings` sets to "", which clears a value that a cache or `seldkit.locate` remembers."""
    return {name: "" for key, name in SETTING_NAMES.items() if settings.get(key) == ""}


def require_restated_settings(remembered: Settings, stated_names: Collection[str], audio_path: str) -> None:
    """Raise SeldError if a `remembered` audio setting, stated for other audio, would be applied to `audio_path`."""
    for key, name in SETTING_NAMES.items():
        if key.startswith("audio.") and name not in stated_names and (value := remembered.get(name, "acn")) != "acn":
            raise SeldError(
                f"{audio_path} is new or has changed since {key}={value} was stated. If that still holds, repeat "
                f'`settings={ {key: value}!r}`, or put `{name} = "{value}"` in a seldkit.toml beside the audio. '
                f"Otherwise clear it with `settings={{{key!r}: ''}}`"
            )
