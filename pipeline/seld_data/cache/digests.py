"""Content digests of source files, memoized by file stamp so that an unchanged file is not read again.

Each writer saves all its entries to a new file and deletes the files that it merged, so writers need no lock.
"""

import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from seld_data.errors import SeldError
from seld_data.machine import get_cpu_count
from seld_data.provenance import hash_file_xxh3
from seld_data.storage.files import get_file_stamp, write_json
from seld_data.storage.paths import PathCodec

_MAX_BATCHES = 256  # dispatching a small file to a thread costs as much as hashing it


class DigestStore:
    """The digests stored in `directory`. New digests stay in memory until the feature stage calls `save_digests`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._codec = directory, PathCodec(directory.parent)
        self._entries: dict[str, list] = {}  # path: [time of hashing in nanoseconds, stamp, digest]
        self._merged_files: set[str] = set()
        while directory.is_dir() and (names := {n for n in os.listdir(directory) if n[0] != "."} - self._merged_files):
            for name in names:
                # A deleted file has been merged into a newer one. A corrupt file only costs some rehashing.
                with suppress(FileNotFoundError, ValueError):
                    for stored_path, entry in json.loads((directory / name).read_bytes()).items():
                        path = self._codec.decode(stored_path)
                        self._entries[path] = max(entry, self._entries.get(path, entry))
            self._merged_files |= names
        self._saved_entries = dict(self._entries)

    def get_saved_digest(self, path: str) -> str | None:
        """The digest when the feature stage last ran, whatever `refresh_digests` has found since."""
        return self._saved_entries[path][2] if path in self._saved_entries else None

    def get_latest_digest(self, path: str) -> str | None:
        """The digest when the file was last hashed. The file is not accessed."""
        return self._entries[path][2] if path in self._entries else None

    def get_hashed_file_stamp(self, path: str) -> list[int]:
        """The file stamp when the file was last hashed."""
        return self._entries[path][1]

    def refresh_digests(self, paths: Iterable[str]) -> dict[str, SeldError]:
        """Hash the files that are new or whose stamp has changed. Returns the errors of unreadable files."""
        errors: dict[str, OSError] = {}
        stale_files: list[tuple[str, list[int]]] = []

        def hash_files(batch: list[tuple[str, list[int]]]) -> None:
            for path, stamp in batch:
                try:
                    self._entries[path] = [time.time_ns(), stamp, hash_file_xxh3(path)]
                except OSError as error:
                    errors[path] = error

        for path in paths:
            try:
                stamp = get_file_stamp(path)
                if path not in self._entries or self.get_hashed_file_stamp(path) != stamp:
                    stale_files.append((path, stamp))
            except OSError as error:
                errors[path] = error
        batch_count = min(len(stale_files), _MAX_BATCHES)
        with ThreadPoolExecutor(min(8, get_cpu_count())) as pool:
            list(pool.map(hash_files, (stale_files[start::batch_count] for start in range(batch_count))))
        return {path: SeldError(f"Cannot read {path}: {error.strerror}.") for path, error in errors.items()}

    def save_digests(self, force: bool = False) -> None:
        """Write the digests if they have changed or, with `force`, so that their paths are encoded anew."""
        if force or self._entries != self._saved_entries:
            name = f"{os.urandom(16).hex()}.json"
            content = {self._codec.encode(path): entry for path, entry in self._entries.items()}
            write_json(self.directory / name, content, indent=None)
            for merged_file in self._merged_files:
                (self.directory / merged_file).unlink(missing_ok=True)
            self._merged_files, self._saved_entries = {name}, dict(self._entries)
