"""Atomic writes: an array is written in the staging directory, synced, and then renamed."""

import errno
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seld_data.cache.arrays import is_array_complete
from seld_data.cache.index import MARKER, VERSION, require_cache_directory
from seld_data.storage.files import find_stale_temporary_files, fsync_file, make_temporary_name, write_json


@dataclass(frozen=True)
class StagedArray:
    temporary_path: str
    files: list[str]  # to be synced
    final_path: str


def create_cache_directory(root: Path) -> None:
    """Mark `root` as a cache, unless it already is one."""
    if not (root / MARKER).exists():
        write_json(root / MARKER, {"version": VERSION})
    require_cache_directory(root)
    (root / "staging").mkdir(exist_ok=True)


def make_staging_path(root: Path, suffix: str = "") -> str:
    return f"{root}/staging/{make_temporary_name()}{suffix}"


def publish_staged_array(root: Path, array: StagedArray) -> None:
    """Sync the files and rename the array. If a concurrent job has published it, that equal array is kept."""
    try:
        for file in array.files:
            fsync_file(file)
        if not os.path.isdir(directory := os.path.dirname(array.final_path)):
            os.makedirs(directory, exist_ok=True)
        while not _try_rename_to_final_path(array) and not is_array_complete(array.final_path):
            remove_array(root, array.final_path)
    finally:
        if os.path.lexists(array.temporary_path):
            delete_path(array.temporary_path)


def _try_rename_to_final_path(array: StagedArray) -> bool:
    try:
        os.rename(array.temporary_path, array.final_path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def delete_path(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def remove_array(root: Path, path: str) -> None:
    """Rename the array before deleting it, so that a kill cannot leave a partial array at `path`."""
    (root / "staging").mkdir(exist_ok=True)
    temporary_path = make_staging_path(root)
    with suppress(FileNotFoundError):
        os.rename(path, temporary_path)
    delete_path(temporary_path)


def find_stale_staging_paths(root: Path) -> list[str]:
    """The staging files of killed jobs."""
    return find_stale_temporary_files(root / "staging", "*@*@*")
