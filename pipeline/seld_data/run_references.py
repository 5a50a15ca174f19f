"""The arrays that runs reference, recorded in the cache's `runs/` so that pruning keeps them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from seld_data.cache.reader import Cache
from seld_data.features import Variant
from seld_data.provenance import hash_json
from seld_data.storage.files import read_json, write_json
from seld_data.storage.paths import PathCodec


class RunReference(NamedTuple):
    run: str  # the run's directory, as `PathCodec` encodes it
    variants: list[str]  # keys
    arrays: list[str]  # paths within the cache, without suffix
    data: str = ""  # the run's hash of its training data, which identifies it after it has moved


def build_run_reference(cache: Cache, run_directory: Path, data_hash: str, variants: Iterable[Variant]) -> RunReference:
    """The reference of a run that reads these variants of the listed corpus."""
    used = list(variants)
    paths = [cache.path(r, variant) for r in cache.recordings for variant in used if cache.source(r, variant.source)]
    arrays = [os.path.splitext(path)[0].removeprefix(f"{cache.root}/") for path in paths]
    stored_path = PathCodec(cache.root).encode(os.path.abspath(run_directory))
    return RunReference(stored_path, [variant.key for variant in used], arrays, data_hash)


def write_run_reference(cache_root: Path, reference: RunReference) -> None:
    """A read-only cache is skipped."""
    path = cache_root / "runs" / f"{hash_json(reference)}.json"
    with suppress(OSError):
        if not path.exists():
            write_json(path, reference._asdict(), indent=None)


def read_run_references(cache_root: Path, project_references: Sequence[RunReference]) -> list[RunReference]:
    """`project_references`, and the stored references of those runs and of other runs that still exist."""
    stored = (RunReference(**read_json(path)) for path in (cache_root / "runs").glob("[!.]*.json"))
    codec, data_hashes = PathCodec(cache_root), {reference.data for reference in project_references}
    live = [r for r in stored if r.data in data_hashes or Path(codec.decode(r.run), "run.json").is_file()]
    return [*project_references, *live]
