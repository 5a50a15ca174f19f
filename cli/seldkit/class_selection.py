"""Parses the `classes` argument of `load_pretrained_model`."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from seld_data.corpus.classes import STARSS_CLASSES, read_classes_file, validate_class_names
from seld_data.errors import SeldError
from seld_data.settings import read_toml
from seld_data.tagger.classes import (
    TaggerClass,
    find_audioset_class,
    get_class_prior_gain,
    list_default_classes,
    list_starss_classes,
    load_audioset_classes,
)

ClassMapping = Sequence[str] | Mapping[str, str | Sequence[str]]
ClassSelection = str | os.PathLike[str] | ClassMapping


def resolve_tagger_classes(selection: ClassSelection) -> dict[str, TaggerClass]:
    """Return the selected classes by name, in index order."""
    if isinstance(selection, str) and selection.lower() == "audioset":
        return dict(zip((entry.names[0] for entry in load_audioset_classes()), list_default_classes(), strict=True))
    if isinstance(selection, str) and selection.lower() == "starss":
        return dict(zip(STARSS_CLASSES, list_starss_classes(), strict=True))
    if isinstance(selection, str) and not os.path.isfile(selection) and not Path(selection).suffix:
        if presets := difflib.get_close_matches(selection, ["audioset", "starss"], 1, 0.8):
            raise SeldError(f"`classes=...`: there is no class or preset {selection!r}. Did you mean {presets[0]!r}?")
        selection = [name.strip() for name in selection.split(",") if name.strip()]
    if isinstance(selection, str | os.PathLike):
        path = Path(selection)
        mapping = read_toml(path) if path.suffix.lower() == ".toml" else read_classes_file(path)
        return _map_to_audioset_classes(mapping, path)
    return _map_to_audioset_classes(selection, "`classes=...`")


def _map_to_audioset_classes(mapping: ClassMapping, origin: object) -> dict[str, TaggerClass]:
    """A sequence of AudioSet names maps each name to itself."""
    classes = {}
    for name in validate_class_names(list(mapping), origin):
        value = mapping[name] if isinstance(mapping, Mapping) else name
        members = [value] if isinstance(value, str) else value
        if not isinstance(members, list | tuple) or {*map(type, members)} != {str}:
            raise SeldError(f'{origin}: {name!r} must map to AudioSet names, as in `pet = ["Dog", "Cat"]`.')
        indices = tuple(dict.fromkeys(find_audioset_class(member, origin) for member in members))
        classes[name] = TaggerClass(indices, min(map(get_class_prior_gain, indices)))
    return classes
