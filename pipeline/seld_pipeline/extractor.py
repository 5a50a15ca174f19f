"""Extractors compute the rows of a feature. One instance serves one recording.

A built-in feature names its extractor. A custom one is computed by calling its `compute` method.
"""

import os
import pkgutil
import platform
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from seld_data.errors import SeldError
from seld_data.features import Feature, Variant, make_variant
from seld_data.features.registry import get_settings_prefix
from seld_data.provenance import hash_file_xxh3
from seld_data.settings import Settings

_resolve_name = cache(pkgutil.resolve_name)
_CUSTOM_EXTRACTORS = {
    "audio": "seld_pipeline.audio.chunked:ChunkedExtractor",
    "video": "seld_pipeline.visual.extractors:CustomVideoExtractor",
}


class Extractor:
    def __init__(self, variant: Variant, feature: Feature) -> None:
        self.variant, self.feature = variant, feature
        self.name, self.settings, self.weights = variant.name, variant.settings, feature.weights

    def __call__(self, block: Any) -> Any:
        """For audio, a (channel, row, bin) array on the `Block`'s device. For a `FrameBatch`, (row, *shape)."""
        raise NotImplementedError

    def compute_rows(self, block: Any, dtype: str) -> np.ndarray:
        """The (row, *shape) rows that are complete once this `Block` of audio has been processed."""
        return block.arrays.to_numpy(self(block).swapaxes(0, 1), dtype)

    def postprocess_rows(self, rows: np.ndarray) -> np.ndarray:
        """Postprocess any slice of the rows, after the whole recording has been processed."""
        return rows

    def get_delay_samples(self) -> int:
        """The rows before sample N have been returned once the blocks reach N plus this many samples."""
        return 0


def make_extractor(variant: Variant, weights: str = "") -> Extractor:
    """The extractor for one recording. `weights` is the path that `resolve_variant` returned with the variant."""
    if variant.code_has_changed:
        raise SeldError(
            f"The code of {variant.name} on {platform.node()} differs from the code that the command started "
            "with. Give every machine the same copy, leave it unedited while features are cached, and repeat."
        )
    feature = variant.feature
    feature.weights = weights
    has_compute = type(feature).compute is not Feature.compute
    return _resolve_name(_CUSTOM_EXTRACTORS[variant.source] if has_compute else feature.extractor)(variant, feature)


def resolve_variant(
    feature: Feature, settings: Settings, store: str = "zarr", given: Path | None = None
) -> tuple[Variant, str]:
    """The variant of a configured feature, keyed by any weights that it needs, and the path of those weights."""
    files = [Path(file) for file in feature.find_weights(given)]
    for file in files:
        if not file.is_file():
            raise SeldError(f"There is no file {file}, which {get_settings_prefix(feature.name)} needs.")
    if not files:
        return make_variant(feature.name, settings, store), ""
    path = os.path.abspath(files[0])
    return make_variant(feature.name, settings, store, path, weights="".join(map(hash_file_xxh3, files))), path
