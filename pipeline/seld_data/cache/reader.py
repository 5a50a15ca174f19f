"""Reading arrays from the feature cache. `Cache.get_array_key` identifies a recording's array."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seld_data.cache.arrays import SUFFIXES, ArrayLayout, CorruptArrayError, is_array_complete, open_array
from seld_data.cache.digests import DigestStore
from seld_data.cache.index import CacheIndex, read_variants
from seld_data.corpus.metadata import SourceMetadata
from seld_data.corpus.recordings import get_common_microphone
from seld_data.errors import SeldError, format_api_call, format_count, format_truncated_list
from seld_data.events import Events
from seld_data.features import DEFAULTS, FEATURES, Variant, add_companions, find_feature, get_feature_settings
from seld_data.features.registry import get_settings_prefix
from seld_data.machine import get_cpu_count
from seld_data.metadata_settings import SETTING_NAMES
from seld_data.migrations.cache_index import require_unique_metadata
from seld_data.provenance import hash_json
from seld_data.settings import Settings
from seld_data.storage.fingerprint_files import read_audio_fingerprints


class NotCachedError(SeldError):
    """The cache has no matching variant of a feature."""

    def __init__(self, name: str, cause: str = "", command: str = "") -> None:
        super().__init__(f"{name} {cause}. Run: {command}" if cause else name)
        self.cause = cause


class Cache:
    """One format's view of a cache. Get one from `open_cache`.

    Attributes:
        recordings: The names of all recordings, sorted.
        entries: For each name, its `Recording`, with its split, room and files.
        classes: The class names, in the order of their indices.
    """

    def __init__(self, root: Path, format: str, index: CacheIndex, digests: DigestStore | None = None) -> None:
        self.root, self.format, self.index = Path(os.path.abspath(root)), format, index
        self.sources, self.classes = index.sources, index.listed.classes
        self.entries = {recording.id: recording for recording in index.corpus.recordings}
        self.recordings = list(self.entries)
        self.digests = digests or DigestStore(self.root / "digests")
        self.settings: Settings = {}  # select among the variants of a feature
        self.pinned_metadata: Settings = {}  # overrides the metadata of every recording
        self.selected_variants: dict[str, Variant] = {}
        self._layouts: dict[tuple[str, str], ArrayLayout] = {}
        self._variant_keys: dict[tuple[str, SourceMetadata], str] = {}
        self._verified: set[str] = set()

    def __fspath__(self) -> str:
        return str(self.root)

    def __repr__(self) -> str:
        return f"<Cache {self.root}: {format_count(len(self.recordings), f'{self.format} recording')}>"

    def split(self, name: str) -> list[str]:
        """The names of the recordings in the "train", "val", "test" or "eval" split."""
        return [recording.id for recording in self.entries.values() if recording.split == name]

    def read(self, recording: str, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read a feature as float32 (row, *shape), not standardized.

        Args:
            recording: A name in `recordings`.
            name: The feature, such as "mel" or "module:Class".
            start: The first row, as in a slice.
            stop: The row after the last, as in a slice.
        """
        layout = self.get_array_layout(recording, name)
        start, stop, _ = slice(start, stop).indices(layout.shape[0])
        with self.wrap_read_errors(recording, name):
            return layout.read(start, max(start, stop)).astype(np.float32)

    def labels(self, recording: str) -> Events:
        """The recording's reference events."""
        layout = self.get_array_layout(recording, "labels")
        with self.wrap_read_errors(recording, "labels"):
            return Events(layout.read(0, layout.shape[0]))

    def rows(self, recording: str, name: str) -> int:
        """The row count of the recording's feature `name`."""
        return self.get_array_layout(recording, name).shape[0]

    def source(self, recording: str, kind: str) -> str:
        """The recording's "audio", "labels" or "video" file, or "" if it has none."""
        if recording not in self.entries:
            names = format_truncated_list(self.recordings)
            raise SeldError(f"{self.root} has no recording {recording!r}. It has {names}.")
        return self.entries[recording].get_path(kind, self.format)

    def get_source_digest(self, recording: str, kind: str) -> str | None:
        """The digest of that file's content, or None if it has never been read."""
        return self.digests.get_latest_digest(self.source(recording, kind))

    @property
    def microphone(self) -> str:
        """The format, or the positions of a custom array."""
        return get_common_microphone(self.entries.values(), self.format)

    @cached_property
    def audio_fingerprints(self) -> dict[str, np.ndarray]:
        """The fingerprint of each audio file, by digest."""
        return read_audio_fingerprints(self.root / "sounds" / self.format)

    def list_variants(self) -> list[Variant]:
        """The distinct variants, most recently requested first."""
        distinct: dict[str, Variant] = {}
        for record in read_variants(self.root, self.format):
            distinct.setdefault(record.variant.key, record.variant)
        return list(distinct.values())

    def get_variant(self, name: str) -> Variant:
        """The variant passed to `select_variant`, or else the only one that matches `settings`."""
        if name not in self.selected_variants:
            self.select_variant(self._find_unique_variant(name))
        return self.selected_variants[name]

    def _find_unique_variant(self, name: str) -> Variant:
        candidates = [variant for variant in self.list_variants() if variant.name == name and variant.is_current]
        microphone = self.microphone
        candidates = [
            v for v in candidates if v.source != "audio" or v.settings.get("array", self.format) == microphone
        ]
        if name in FEATURES or ":" not in name:
            find_feature(name, self.format)
        requested = get_feature_settings(name, self.settings, candidates[0].source) if candidates else {}
        matches = [v for v in candidates if requested.items() <= v.settings.items() and not v.code_has_changed]
        if len(matches) > 1:  # ignore variants that have no arrays
            matches = [variant for variant in matches if self._has_cached_arrays(variant)] or matches[:1]
        if not matches:
            cause = f"is not cached in {self.root}"
            if any(variant.code_has_changed for variant in candidates):
                cause += " as its code is now"
            elif differing := [
                key for key in requested if any(v.settings.get(key) != requested[key] for v in candidates)
            ]:
                cause = f"is cached in {self.root} only with another value of {' or '.join(differing)}"
            raise NotCachedError(name, cause, self.format_caching_command(name))
        if len(matches) > 1:
            first, second = (variant.to_overrides() for variant in matches[:2])
            if keys := [key for key in first if first[key] != second.get(key)]:
                choices = {f"{keys[0]}={variant.to_overrides().get(keys[0])}" for variant in matches}
                advice = f"Choose with the setting {' or '.join(sorted(choices))}"
            elif name in FEATURES and FEATURES[name].weights_option:
                advice = f"Select the weights with `{FEATURES[name].weights_option}=...`"
            else:
                command = format_api_call("prune_cache", str(self.root), old_variants=True, delete=True)
                advice = f"Delete the older ones with `{command}`"
            raise SeldError(f"{self.root} holds {len(matches)} variants of {get_settings_prefix(name)}. {advice}.")
        return matches[0]

    def _has_cached_arrays(self, variant: Variant) -> bool:
        return any(os.path.exists(self.path(recording, variant)) for recording in self.recordings)

    def select_variant(self, variant: Variant) -> None:
        """Read exactly this variant from now on, from whichever store holds it."""
        self.selected_variants[variant.name] = variant
        self._layouts = {key: layout for key, layout in self._layouts.items() if key[1] != variant.name}

    def override_source_metadata(self, metadata: Mapping[str, object]) -> None:
        """Read the arrays that were computed with `metadata`, such as {"order": "fuma"}, whatever the index has."""
        self.pinned_metadata |= metadata
        for name, entry in self.entries.items():
            self.entries[name] = replace(entry, metadata=replace(entry.metadata, **self.pinned_metadata))
        self._layouts.clear()

    def get_array_key(self, recording: str, variant: Variant) -> str:
        """A hash of the variant, the source's metadata and its content. A stale array has another key."""
        digest, metadata = self.get_source_digest(recording, variant.source), self.entries[recording].metadata
        if (variant.key, metadata) not in self._variant_keys:
            key_settings = metadata.get_key_settings(variant.source, self.format)
            require_unique_metadata(
                self.root, self.index.ambiguous_metadata, key_settings.keys() - self.pinned_metadata.keys()
            )
            self._variant_keys[variant.key, metadata] = replace(variant, settings=variant.settings | key_settings).key
        # Labels are checked against the audio's length and the class list, so those are hashed too.
        context = [self.get_source_digest(recording, "audio"), self.classes] if variant.source == "labels" else []
        if (misread := self.index.misread_digests) and (digest in misread or f"{digest} {variant.name}" in misread):
            context.append("reread")
        return hash_json(self._variant_keys[variant.key, metadata], digest, *context)

    def path(self, recording: str, name: str | Variant) -> str:
        """The array's path, for `zarr.open` or `h5py.File`."""
        variant = self.get_variant(name) if isinstance(name, str) else name
        directory = f"{self.root}/{'video' if variant.source == 'video' else self.format}/{variant.directory}"
        return f"{directory}/{recording}.{self.get_array_key(recording, variant)}{SUFFIXES[variant.store]}"

    def get_array_layout(self, recording: str, name: str) -> ArrayLayout:
        """The array's layout on disk. Its size is checked, but not its content."""
        if (recording, name) not in self._layouts:
            path, kind = self.path(recording, name), self.get_variant(name).source
            if not self.source(recording, kind):
                raise SeldError(f"{recording} has no {self.format if kind == 'audio' else kind} file, so no {name}.")
            with self.wrap_read_errors(recording, name):
                self._layouts[recording, name] = open_array(path)
        return self._layouts[recording, name]

    def require_arrays(self, recordings: Iterable[str], names: Sequence[str]) -> list[tuple[str, str]]:
        """Raise SeldError if an array is missing. Returns the (recording, name) pairs that were checked.

        A recording without a video or label file needs no array of that kind.
        """
        kinds = {name: self.get_variant(name).source for name in names}
        pairs = [
            (r, name) for r in recordings for name in names if kinds[name] == "audio" or self.source(r, kinds[name])
        ]
        for pair in pairs:
            self.get_array_layout(*pair)
        return pairs

    def verify(self, recordings: Iterable[str], names: Sequence[str]) -> None:
        """As `require_arrays`, and also compare each array with its checksum, once per view."""

        def verify_array_checksums(pairs: list[tuple[str, str]]) -> None:
            for recording, name in pairs:
                if (path := self.path(recording, name)) not in self._verified:
                    with self.wrap_read_errors(recording, name):
                        self.get_array_layout(recording, name).verify_checksum()
                    self._verified.add(path)

        pairs, thread_count = self.require_arrays(recordings, names), min(8, get_cpu_count())
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(verify_array_checksums, (pairs[first::thread_count] for first in range(thread_count))))

    @contextmanager
    def wrap_read_errors(self, recording: str, name: str) -> Iterator[None]:
        """Convert a missing or corrupt array into a SeldError that advises the repair."""
        try:
            yield
        except FileNotFoundError:
            file = self.source(recording, self.get_variant(name).source)
            raise SeldError(
                f"{name} of {recording} is not cached for {file} as it is now: the file has changed, or caching it "
                f"failed or did not finish. Run: {self.format_caching_command(name)}"
            ) from None
        except CorruptArrayError as error:
            repair = self.format_caching_command(name, repair=is_array_complete(self.path(recording, name)))
            raise SeldError(f"{name} of {recording} is damaged: {error}. Repair it with: {repair}") from None

    def hash_array_keys(self, recordings: Iterable[str], names: Iterable[str]) -> str:
        """Changes if, and only if, the content of one of these arrays would."""
        variants = [self.get_variant(name) for name in names]
        return hash_json([[name, *(self.get_array_key(name, v) for v in variants)] for name in recordings])

    def format_caching_command(self, *names: str, repair: bool = False) -> str:
        """The call, in backticks, that caches the variants of these features which this view selects."""
        arguments: dict[str, Any] = {"cache": str(self.root), "format": self.format, "features": list(names)}
        records = read_variants(self.root, self.format)
        settings: Settings = {}
        for name in add_companions(list(names)):
            candidates = [record for record in records if record.variant.name == name]
            if selected := self.selected_variants.get(name):
                candidates = [record for record in candidates if record.variant == selected] or candidates
                settings |= selected.to_overrides()
            if candidates and candidates[0].weights_path and name in FEATURES and FEATURES[name].weights_option:
                arguments[FEATURES[name].weights_option] = candidates[0].weights_path
        pinned = self.pinned_metadata
        settings |= {key: pinned[name] for key, name in SETTING_NAMES.items() if name in pinned}
        unrelated = FEATURES.keys() - {"labels", *map(get_settings_prefix, add_companions(list(names)))}
        settings |= {key: value for key, value in self.settings.items() if key.partition(".")[0] not in unrelated}
        defaults = DEFAULTS | dict.fromkeys(SETTING_NAMES, "stereo")
        if overrides := {key: value for key, value in settings.items() if value != defaults.get(key)}:
            arguments["settings"] = overrides
        if records and records[0].variant.store == "hdf5":
            arguments["store"] = "hdf5"
        call = format_api_call("cache_features", self.sources, **arguments)
        return f"`{format_api_call('verify_cache', str(self.root), repair=True)}; {call}`" if repair else f"`{call}`"
