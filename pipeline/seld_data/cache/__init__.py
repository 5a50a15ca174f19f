"""Read-only access to the feature cache. `seld_pipeline.caching` writes it, and `index` describes its layout."""

from seld_data.cache.index import list_cached_formats
from seld_data.cache.opening import open_cache
from seld_data.cache.reader import Cache

__all__ = ["Cache", "list_cached_formats", "open_cache"]
