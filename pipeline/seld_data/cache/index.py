"""The records of a cache: its corpus, the metadata of each source, and its variants.

seldkit-cache.json                   marks the directory
FORMAT/index.json                    the corpus and the metadata of its sources
FORMAT/variants/NAME.KEY.json        the settings of each requested variant
FORMAT/NAME/RECORDING.KEY.zarr       one array (or .h5); video arrays are under video/
digests/, sounds/                    the digest of each source file, and the audio fingerprint of each recording
runs/, staging/                      the arrays that runs reference, and arrays that are being written
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from seld_data.corpus.metadata import SourceMetadata
from seld_data.corpus.recordings import Corpus, Recording, apply_metadata
from seld_data.errors import SeldError, format_api_call
from seld_data.features import Variant
from seld_data.migrations.cache_index import migrate_index_record
from seld_data.migrations.variants import migrate_variant_record
from seld_data.settings import Settings
from seld_data.storage.files import read_json
from seld_data.storage.paths import PathCodec
from seld_data.units import FORMATS

VERSION = 3  # paths are encoded by `PathCodec`, which also reads the absolute paths of format 2
MARKER = "seldkit-cache.json"
_PATH_KEYS = (*FORMATS, "labels", "video", "source")  # of a recording
# The JSON key of each field of CacheIndex but `listed`.
_INDEX_KEYS = {
    "sources": "sources",
    "explicit_metadata": "given",
    "inferred_metadata": "inferred",
    "inference_hash": "evidence",
    "ambiguous_metadata": "unsettled",
    "misread_digests": "misread",
}


@dataclass(frozen=True)
class VariantRecord:
    variant: Variant
    request_time_ns: int
    weights_path: str  # "" for a feature without weights
    path: Path
    migrated_metadata: Settings  # the source metadata that format 1 stored in the variant


@dataclass(frozen=True)
class CacheIndex:
    sources: list[str]
    listed: Corpus  # with only the metadata that the sources state
    explicit_metadata: dict[str, Settings] = field(default_factory=dict)  # by source: from `settings`, in any call
    inferred_metadata: dict[str, Settings] = field(default_factory=dict)  # by source: from the files' content
    inference_hash: str = ""  # of the inputs of `inferred_metadata`; "" if inference has never run
    ambiguous_metadata: dict[str, list] = field(default_factory=dict)  # see `require_unique_metadata`
    # Of files whose arrays from formats 1 and 2 are wrong, and so get other keys. None until the files are examined.
    misread_digests: list[str] | None = field(default_factory=list)

    @property
    def corpus(self) -> Corpus:
        """The listed corpus with the explicit and inferred metadata applied."""
        corpus, inferred = apply_metadata(self.listed, self.explicit_metadata), self.inferred_metadata
        fill_metadata = cache(lambda source, metadata: metadata.fill_missing(inferred[source]))
        recordings = (
            replace(r, metadata=fill_metadata(r.source, r.metadata)) if inferred.get(r.source) else r
            for r in corpus.recordings
        )
        return replace(corpus, recordings=tuple(recordings))

    def to_record(self, root: Path) -> dict[str, Any]:
        """The content of index.json in the cache `root`."""
        recordings = [dict(vars(recording)) for recording in self.listed.recordings]
        for recording in recordings:
            recording["facts"] = recording.pop("metadata").known_fields
        record = {key: getattr(self, name) for name, key in _INDEX_KEYS.items()} | {
            "version": VERSION,
            "classes": self.listed.classes,
            "classes_assumed": self.listed.classes_assumed,
            "recordings": recordings,
        }
        return _convert_record_paths(record, PathCodec(root).encode)


def _convert_record_paths(record: dict[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    convert = cache(convert)  # most values are "" or a source
    recordings = [r | {key: convert(r.get(key, "")) for key in _PATH_KEYS} for r in record["recordings"]]
    metadata = {
        key: {convert(source): values for source, values in record[key].items()} for key in ("given", "inferred")
    }
    return record | metadata | {"sources": [*map(convert, record["sources"])], "recordings": recordings}


def require_cache_directory(root: Path) -> None:
    if not (root / MARKER).is_file():
        command = format_api_call("cache_features", "SOURCE", cache=str(root))
        raise SeldError(f"There is no feature cache in {root}. Create one with `{command}`.")
    read_json(root / MARKER, VERSION)


def list_cached_formats(root: Path) -> list[str]:
    require_cache_directory(root)
    return [format for format in FORMATS if (root / format / "index.json").is_file()]


def read_variants(root: Path, format: str) -> list[VariantRecord]:
    """The variant records, most recently requested first."""
    records = []
    for path in (root / format / "variants").glob("[!.]*.json"):
        content = read_json(path)
        try:
            record, metadata = migrate_variant_record(content["variant"])
        except SeldError:
            continue  # an unknown feature must not make the others unreadable
        weights_path = PathCodec(root).decode(content.get("weights") or "")
        records.append(VariantRecord(Variant.from_record(record), content["asked"], weights_path, path, metadata))
    return sorted(records, key=lambda record: -record.request_time_ns)


def read_cache_index(root: Path, format: str) -> CacheIndex:
    variant_metadata = (record.migrated_metadata for record in read_variants(root, format))
    record = migrate_index_record(read_json(root / format / "index.json", VERSION), format, variant_metadata)
    record = _convert_record_paths(record, PathCodec(root).decode)
    recordings = tuple(
        Recording(metadata=SourceMetadata.from_mapping(entry.pop("facts")), **entry) for entry in record["recordings"]
    )
    listed = Corpus(recordings, tuple(record["classes"]), record["classes_assumed"])
    return CacheIndex(listed=listed, **{name: record[key] for name, key in _INDEX_KEYS.items()})
