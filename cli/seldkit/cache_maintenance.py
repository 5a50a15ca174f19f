"""Verifying and pruning a feature cache. This module does not import the feature stage, which is slow to load."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seld_data.errors import SeldError
from seld_data.run_references import RunReference, build_run_reference, read_run_references
from seld_data.storage.paths import find_project_directory
from seld_pipeline.caching import maintenance
from seld_pipeline.caching.staging import remove_array
from seldkit.arguments import DEFAULT_CACHE, StrPath, to_name_list

log = logging.getLogger("seldkit")


@dataclass(frozen=True)
class VerificationReport:
    array_count: int
    damaged: dict[str, str]  # the reason, by array path
    missing: list[str]  # descriptions of the arrays that the index lists but the cache lacks


def verify_cache(cache: StrPath = DEFAULT_CACHE, *, repair: bool = False) -> VerificationReport:
    """Read every array of a cache and compare it with its checksum.

    Args:
        cache: The cache directory.
        repair: Delete the damaged arrays, so that `cache_features` recomputes them.

    Returns:
        The `array_count`, and the `damaged` and `missing` arrays.
    """
    array_count, damaged = maintenance.verify_arrays(Path(cache))
    if repair:
        for path in damaged:
            remove_array(Path(cache), path)
    return VerificationReport(array_count, damaged, maintenance.describe_missing_arrays(Path(cache)))


def prune_cache(
    cache: StrPath = DEFAULT_CACHE, *, old_variants: bool = False, drop: Sequence[str] = (), delete: bool = False
) -> dict[str, int]:
    """Find the arrays that neither the listed corpus nor a known run needs, and the temporary files of killed jobs.

    Args:
        cache: The cache directory.
        old_variants: Include every variant of a feature except the most recently requested one.
        drop: Include these features, unless a known run reads them. "video" stands for all built-in video features.
        delete: Delete what is found.

    Returns:
        The size in bytes of each, by its path.
    """
    from seld_pipeline.caching.request import expand_feature_names

    references = read_run_references(Path(cache), build_project_run_references(Path(cache)))
    dropped = expand_feature_names(to_name_list(drop))
    sizes = {
        path: maintenance.get_disk_size(path)
        for path in maintenance.find_unused_paths(Path(cache), references, old_variants, dropped)
    }
    if dropped:
        needed = {key for reference in references for key in reference.variants}
        variants = [
            variant for opened in maintenance.open_all_formats(Path(cache)) for variant in opened.list_variants()
        ]
        if kept := sorted({variant.name for variant in variants if variant.name in dropped and variant.key in needed}):
            log.warning(f"Runs read {', '.join(kept)}, so what they need is kept. Delete those runs to drop it.")
    for path in sizes if delete else ():
        remove_array(Path(cache), path)
    return sizes


def build_project_run_references(cache: Path, only_training_corpus: bool = False) -> list[RunReference]:
    """The references to the listed corpus of the project's runs that use `cache`, or whose own cache is missing."""
    from seld_trainer.runs.lookup import RUNS, list_runs
    from seld_trainer.runs.record import open_run

    references = []
    for path in {path for root in {RUNS.absolute(), find_project_directory(cache)} for path in list_runs(root)}:
        with suppress(SeldError):
            run = open_run(path)
            if Path(run.cache).resolve() == cache.resolve() or not Path(run.cache).exists():
                opened = run.open_cache(cache, check_sources=False)
                if not only_training_corpus or run.is_training_corpus(opened):
                    references.append(build_run_reference(opened, path, run.data, opened.selected_variants.values()))
    return references
