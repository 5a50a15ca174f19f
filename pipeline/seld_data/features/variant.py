"""A variant is a feature with all its settings fixed. Caches and runs record variants.

A variant describes its rows, so a cache or run with a custom feature can be listed and read without that feature's
code. Only `Variant.feature` and `make_variant` import it.
"""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from seld_data.errors import SeldError
from seld_data.features.base import Feature
from seld_data.features.registry import (
    DIGESTS,
    FEATURES,
    VIDEO_DEFAULTS,
    get_feature_class,
    get_feature_settings,
    get_settings_prefix,
    validate_feature_class,
)
from seld_data.plugins import find_code_files, hash_class_code, hash_code_files
from seld_data.provenance import hash_json
from seld_data.settings import Settings
from seld_data.units import SAMPLE_RATE

_IMPORT_LOCK = threading.RLock()  # a Dask worker runs tasks in several threads, which share sys.path


@dataclass(frozen=True)
class Variant:
    """Get one from `make_variant` or `Variant.from_record`."""

    name: str  # a built-in name, or module:Class
    settings: Settings  # with the digests of any weights and of a user's code
    version: int
    store: str = "zarr"
    source: str = ""  # "audio", "video" or "labels"
    shape: tuple[int, ...] = ()  # of one row
    hop: int = 0  # audio samples per row; 0 for the other sources
    dtype: str = ""
    import_path: str = field(default="", compare=False)  # the import path of custom code; not recorded

    def __post_init__(self) -> None:
        vars(self).update(shape=tuple(self.shape), settings=self._get_added_setting_defaults() | self.settings)

    def _get_added_setting_defaults(self) -> Settings:
        """The defaults of settings that were added after the feature's release.

        At its default such a setting changes no value, so it is omitted from the key, and stored caches remain valid.
        """
        feature = FEATURES.get(self.name)
        return {key: feature.defaults[key] for key in feature.later_settings} if feature else {}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Variant":
        return cls(**record)

    def to_record(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "import_path"} | {"shape": list(self.shape)}

    @cached_property
    def key(self) -> str:
        """A hash of the feature's name, settings and version. `Cache.get_array_key` adds the source file to it."""
        later = self._get_added_setting_defaults().items()
        return hash_json(self.name, dict(item for item in self.settings.items() if item not in later), self.version)

    @property
    def rate(self) -> float:
        """Rows per second."""
        return SAMPLE_RATE / self.hop if self.hop else self.settings["fps"]

    @cached_property
    def directory(self) -> str:
        """A name for the feature's files that is safe on any file system, even one that ignores case."""
        if re.fullmatch(r"[a-z0-9_]{1,60}", self.name):
            return self.name
        return f"{re.sub(r'[^A-Za-z0-9_]', '-', self.name)[-60:]}-{hash_json(self.name)[:8]}"

    @property
    def feature(self) -> Feature:
        """The feature with these settings. For a custom feature, this imports its module."""
        with self._prepend_import_path():
            return get_feature_class(self.name)(self.name, self.settings)

    @property
    def is_current(self) -> bool:
        """False if this release computes a built-in feature differently. For a custom one, see `code_has_changed`."""
        return self.name not in FEATURES or self.version == FEATURES[self.name].version

    @property
    def code_has_changed(self) -> bool:
        """Whether a custom class is on the import path, with a different code hash. Imports nothing."""
        if "code" in self.settings:
            with suppress(SeldError), self._prepend_import_path():
                return self.settings["code"] not in (hash_class_code(self.name), hash_code_files(self.name))
        return False

    def to_overrides(self) -> Settings:
        """The overrides that reproduce this variant from the same weights and code."""
        return {
            f"{self.source if key in (*VIDEO_DEFAULTS, 'array') else get_settings_prefix(self.name)}.{key}": value
            for key, value in self.settings.items()
            if key not in DIGESTS
        }

    @contextmanager
    def _prepend_import_path(self) -> Iterator[None]:
        """Put `import_path` first on sys.path, so that another module of the same name is not imported."""
        if not self.import_path or self.name in FEATURES:
            yield
            return
        with _IMPORT_LOCK:
            sys.path.insert(0, self.import_path)
            try:
                yield
            finally:
                sys.path.remove(self.import_path)


def get_row_format(feature: Feature) -> dict[str, Any]:
    hop = feature.hop if feature.source == "audio" else 0
    return {"source": feature.source, "shape": tuple(feature.shape), "hop": hop, "dtype": feature.dtype}


def configure_feature(name: str, overrides: Settings, weights_path: str = "") -> Feature:
    """The named feature, with those of the checked `overrides` that apply to it."""
    cls = get_feature_class(name)
    shared = VIDEO_DEFAULTS if cls.source == "video" else {}
    feature = cls(name, shared | get_feature_settings(name, overrides, cls.source), weights_path)
    feature.check()
    return feature


def make_variant(
    name: str, overrides: Settings, store: str = "zarr", weights_path: str = "", **digests: object
) -> Variant:
    """The variant of a feature under `overrides`, which are settings that have passed `check_settings`.

    `weights_path` is needed where the shape depends on the weights. `digests` joins the settings, as `weights=DIGEST`.
    """
    feature, import_path = configure_feature(name, overrides, weights_path), os.getcwd()
    if name not in FEATURES:
        validate_feature_class(feature)
        if digest := hash_class_code(name):
            module, file = next(iter(find_code_files(name).items()))
            digests["code"] = digest
            import_path = os.path.abspath(file.parents[module.count(".") + (file.name == "__init__.py")])
    return Variant(
        name, feature.settings | digests, feature.version, store, import_path=import_path, **get_row_format(feature)
    )
