"""A cached recording as a `FeatureSource`."""

import numpy as np

from seld_data.cache import Cache
from seld_trainer.inference.windows import ArraySource
from seld_trainer.models.inputs import InputLayout


class _CachedRows:
    def __init__(self, cache: Cache, recording: str, name: str) -> None:
        self.cache, self.recording, self.name = cache, recording, name

    def __len__(self) -> int:
        return self.cache.rows(self.recording, self.name)

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Unlike `Cache.read`, this keeps float16, which torch converts faster than NumPy does."""
        start, stop, _ = rows.indices(len(self))
        with self.cache.wrap_read_errors(self.recording, self.name):
            return self.cache.get_array_layout(self.recording, self.name).read(start, max(start, stop))


def open_cache_source(cache: Cache, recording: str, layout: InputLayout) -> ArraySource:
    names = layout.features if layout.visual and cache.source(recording, "video") else layout.audio
    return ArraySource(layout, {name: _CachedRows(cache, recording, name) for name in names})
