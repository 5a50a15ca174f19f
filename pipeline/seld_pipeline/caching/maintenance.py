"""Cache maintenance: usage, verification and pruning."""

import itertools
import os
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from seld_data.cache import Cache, list_cached_formats
from seld_data.cache.arrays import CorruptArrayError, open_array
from seld_data.cache.index import read_cache_index, read_variants, require_cache_directory
from seld_data.errors import format_truncated_list
from seld_data.features import FEATURES, Variant
from seld_data.machine import get_cpu_count
from seld_data.run_references import RunReference
from seld_data.units import FORMATS
from seld_pipeline.caching.staging import find_stale_staging_paths

_ARRAY_NAME = re.compile(r".+\.[0-9a-f]{20}\.(zarr|h5)", re.DOTALL)


@dataclass(frozen=True)
class VariantUsage:
    variant: Variant
    cached: int
    expected: int
    size: int


def get_disk_size(path: str) -> int:
    if not os.path.isdir(path):
        return os.path.getsize(path)
    with os.scandir(path) as entries:
        return sum(entry.stat().st_size for entry in entries)


def open_all_formats(root: Path) -> list[Cache]:
    """One view per format, or per combination of values if its metadata is ambiguous."""
    caches = []
    for format in list_cached_formats(root):
        index = read_cache_index(root, format)
        ambiguous = index.ambiguous_metadata
        for values in itertools.product(*ambiguous.values()):
            caches.append(Cache(root, format, index))
            caches[-1].override_source_metadata(dict(zip(ambiguous, values, strict=True)))
    return caches


def _get_array_paths(cache: Cache, variant: Variant) -> dict[str, str]:
    return {name: cache.path(name, variant) for name in cache.recordings if cache.source(name, variant.source)}


def list_variant_usage(cache: Cache) -> list[VariantUsage]:
    usages = []
    for variant in sorted(cache.list_variants(), key=lambda variant: variant.name):
        paths = _get_array_paths(cache, variant).values()
        sizes = [get_disk_size(path) for path in paths if os.path.exists(path)]
        usages.append(VariantUsage(variant, len(sizes), len(paths), sum(sizes)))
    return usages


def list_arrays(root: Path) -> list[str]:
    """Every array that seldkit wrote, recognized by its directory and name. Unknown features are skipped."""
    names = {*FEATURES, *(record.variant.directory for format in FORMATS for record in read_variants(root, format))}
    directories = [os.path.abspath(root / group / name) for group in (*FORMATS, "video") for name in names]
    return sorted(
        f"{f}/{name}" for f in directories if os.path.isdir(f) for name in os.listdir(f) if _ARRAY_NAME.fullmatch(name)
    )


def verify_arrays(root: Path) -> tuple[int, dict[str, str]]:
    """Compare every array with its checksum. Returns the array count, and the error of each corrupt array."""
    require_cache_directory(root)

    def verify_array(path: str) -> str:
        try:
            open_array(path).verify_checksum()
        except CorruptArrayError as error:
            return str(error)
        return ""

    paths = list_arrays(root)
    with ThreadPoolExecutor(min(8, get_cpu_count())) as pool:
        errors = zip(paths, pool.map(verify_array, paths), strict=True)
        return len(paths), {path: error for path, error in errors if error}


def describe_missing_arrays(root: Path) -> list[str]:
    """One line for each feature whose most recently requested variant lacks recordings."""
    lines = []
    for cache in open_all_formats(root):
        for name, variant in {variant.name: variant for variant in reversed(cache.list_variants())}.items():
            if missing := [r for r, path in _get_array_paths(cache, variant).items() if not os.path.exists(path)]:
                lines.append(f"{cache.format} {name} is missing for {format_truncated_list(missing)}")
    return lines


def find_unused_paths(
    root: Path, references: Sequence[RunReference], old_variants: bool, drop: Collection[str]
) -> list[str]:
    """The arrays of changed or removed sources and of older extractors, and abandoned staging files.

    `old_variants` adds every variant but a feature's most recently requested, and `drop` all variants of the named
    features. Arrays in `references` are never included.
    """
    referenced_keys = {key for reference in references for key in reference.variants}
    used_paths = {os.path.abspath(root / array) for reference in references for array in reference.arrays}
    records = []
    for cache in open_all_formats(root):
        newest = {variant.name: variant.key for variant in reversed(cache.list_variants())}
        for record in read_variants(root, cache.format):
            variant = record.variant
            outdated = not variant.is_current or (old_variants and variant.key != newest[variant.name])
            if (outdated or variant.name in drop) and variant.key not in referenced_keys:
                records.append(str(record.path))
            else:
                for name, path in _get_array_paths(cache, variant).items():
                    has_key = cache.get_source_digest(name, "audio") and cache.get_source_digest(name, variant.source)
                    used_paths.add(path.rsplit(".", 1 if has_key else 2)[0])  # without its key, keep all its arrays
    unused = [p for p in list_arrays(root) if used_paths.isdisjoint([p.rsplit(".", 1)[0], p.rsplit(".", 2)[0]])]
    return sorted({*records}) + unused + find_stale_staging_paths(root)
