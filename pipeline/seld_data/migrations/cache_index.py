"""The cache index of formats 1 and 2. Format 1 recorded neither each recording's source nor the sources' metadata."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from seld_data.corpus.metadata import SourceMetadata
from seld_data.errors import SeldError
from seld_data.metadata_settings import SETTING_NAMES
from seld_data.settings import Settings


def migrate_index_record(record: dict[str, Any], format: str, variant_metadata: Iterable[Settings]) -> dict[str, Any]:
    """Return the record in the current format. `variant_metadata` is what `migrate_variant_record` removed."""
    record = {"misread": None} | record
    if record["version"] > 1:
        return record
    from seld_data.corpus.classes import STARSS_CLASSES

    recordings = [
        entry | {"source": _find_source_of_path(entry[format] or entry["labels"], record["sources"]), "facts": {}}
        for entry in record["recordings"]
    ]
    values = defaultdict(set)
    for metadata in variant_metadata:
        for name, value in metadata.items():
            values[name].add(value)
    # `columns` is set, or `overrun` raised, only after reading has failed with the default.
    values["columns"].discard("")
    values["overrun"] = set(sorted(values["overrun"])[-1:])
    defaults = SourceMetadata().get_key_settings("audio", format) | SourceMetadata().get_key_settings("labels", format)
    explicit = {name: min(found) for name, found in values.items() if len(found) == 1 and found != {defaults[name]}}
    return record | {
        "recordings": recordings,
        "classes_assumed": tuple(record["classes"]) == STARSS_CLASSES,
        "given": {entry["source"]: explicit for entry in recordings if explicit},
        "inferred": {},
        "evidence": "",
        "unsettled": {name: sorted(found) for name, found in values.items() if len(found) > 1},
    }


def _find_source_of_path(path: str, sources: list[str]) -> str:
    """The source directory that contains `path`, or else the first manifest, or else the first source."""
    parents = [source for source in sources if path.startswith(source + "/")]
    return next(iter(parents + [source for source in sources if Path(source).suffix] + sources), "")


def require_unique_metadata(
    root: Path, ambiguous_metadata: Mapping[str, list], required_names: Collection[str]
) -> None:
    """Raise SeldError if a format-1 cache holds arrays for several values of a required metadata field."""
    for key, name in SETTING_NAMES.items():
        if name in ambiguous_metadata and name in required_names:
            choices = " or ".join(f"`settings={ ({key: value})!r}`" for value in ambiguous_metadata[name])
            raise SeldError(
                f"{root} holds its corpus read in {len(ambiguous_metadata[name])} ways, and only one can be right. "
                f"Select it by repeating `seldkit.cache_features` with {choices}; nothing is recomputed."
            )
