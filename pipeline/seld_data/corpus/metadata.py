"""Metadata of a source that its files may not contain, such as the channel order or the unit of distance.

A value is declared in a `seldkit.toml` in the directory that it applies to, in a manifest column, or in the `settings`
of `seldkit.cache_features`, which the cache stores. Declarations must agree; none overrides another.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from seld_data.errors import SeldError
from seld_data.metadata_settings import validate_metadata
from seld_data.settings import Settings, flatten_settings, read_toml

METADATA_FILE = "seldkit.toml"


@dataclass(frozen=True)
class SourceMetadata:
    """How one recording's files are to be read. None means neither declared nor inferred."""

    order: str | None = None  # of FOA channels: "acn", "fuma" or "a-format"
    channels: str | None = None  # those to take from a larger file, counted from 1, such as "6,10,26,22"
    array: str | None = None  # the positions of MIC's microphones, as `seld_data.microphones` names them
    columns: str | None = None  # of the label file, separated by commas
    distance_unit: str | None = None  # "m" or "cm", for a distance column that does not name its unit
    frame_ms: float | None = None  # the length of a frame in the label file
    overrun: float | None = None  # seconds by which labels may exceed the end of the audio
    class_indices: str | None = None  # the corpus's index of each class of the source's own list, such as "2 0"

    @staticmethod
    def from_mapping(declared: Mapping[str, Any]) -> "SourceMetadata":
        """Create from validated metadata, ignoring the keys that only affect listing, such as the split."""
        return _shared_metadata(**{name: value for name, value in declared.items() if name in METADATA_KEYS})

    @cached_property
    def known_fields(self) -> Settings:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def fill_missing(self, defaults: Mapping[str, Any]) -> "SourceMetadata":
        """Return a copy whose None fields are taken from `defaults`."""
        return replace(self, **{**defaults, **self.known_fields})

    def list_class_indices(self, class_count: int) -> list[int]:
        """The corpus's index of each class index in the label file. The corpus has `class_count` classes."""
        indices = list(map(int, self.class_indices.split()) if self.class_indices else range(class_count))
        if max(indices) >= class_count or len({*indices}) < len(indices):
            raise SeldError(f"class_indices {self.class_indices} must be distinct and from 0 to {class_count - 1}.")
        return indices

    def get_key_settings(self, file_kind: str, format: str) -> Settings:
        """The values that enter the cache key of arrays made from the recording's "audio", "labels" or "video" file."""
        if file_kind == "audio":
            order = self.order if self.order and format == "foa" else "acn"
            return {"order": order, **({"channels": self.channels} if self.channels else {})}
        if file_kind == "labels":
            return {
                "columns": self.columns or "",
                "overrun": 1.0 if self.overrun is None else self.overrun,
                **({"distance_unit": "m"} if self.distance_unit == "m" else {}),
                **({"frame_ms": self.frame_ms} if self.frame_ms not in (None, 100) else {}),
                **({"class_indices": self.class_indices} if self.class_indices else {}),
            }
        return {}


METADATA_KEYS = tuple(field.name for field in fields(SourceMetadata))
_shared_metadata = cache(SourceMetadata)  # thousands of recordings share one instance


def merge_metadata(declarations: Mapping[str, Mapping[str, Any]]) -> Settings:
    """Merge declarations, which are keyed by their origin. Raise SeldError if two disagree."""
    metadata: Settings = {}
    origins: dict[str, str] = {}
    for origin, declared in declarations.items():
        for name, value in declared.items():
            if metadata.setdefault(name, value) != value:
                raise SeldError(
                    f"{origins[name]} gives {name} as {metadata[name]}, but {origin} gives it as {value}. "
                    f"Correct one of them. A value that applies to one directory belongs only in its {METADATA_FILE}."
                )
            origins.setdefault(name, origin)
    return metadata


class MetadataFileReader:
    """Reads and caches the `seldkit.toml` files that apply to a directory."""

    def __init__(self) -> None:
        self._declarations: dict[str, dict[str, Settings]] = {}
        self.referenced_files: set[str] = set()  # the tables of array positions or classes that they name

    def read_declarations(self, directory: str) -> dict[str, Settings]:
        """Return the metadata declared in the absolute `directory` and its ancestors, keyed by file."""
        if directory not in self._declarations:
            parent, file = os.path.dirname(directory), os.path.join(directory, METADATA_FILE)
            found = dict(self.read_declarations(parent)) if parent != directory else {}
            if os.path.isfile(file):
                declared = flatten_settings(read_toml(Path(file)))
                found[file] = validate_metadata(declared, file, Path(directory))
                paths = (os.path.join(directory, os.path.expanduser(str(value))) for value in declared.values())
                self.referenced_files.update(map(os.path.normpath, paths))
            self._declarations[directory] = found
        return self._declarations[directory]


def read_directory_metadata(directory: Path | str) -> Settings:
    """The merged metadata of the files in `directory`, such as {"distance_unit": "m"}."""
    return merge_metadata(MetadataFileReader().read_declarations(os.path.abspath(directory)))
