"""Small files, read with clear errors and replaced atomically."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from seld_data.channel_files import list_channel_files
from seld_data.errors import SeldError

_TEMPORARY_FILE_TIMEOUT = 24 * 3600  # seconds; whether a process on another machine is running cannot be checked


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise SeldError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').") from None
    except OSError as error:
        raise SeldError(f"Cannot read {path}: {error.strerror}.") from None


def get_user_directory() -> Path:
    """The directory of downloads and of the allowlist of custom code."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seldkit"


def get_file_stamp(path: str) -> list[int]:
    """Changes whenever the content may have changed. The ctime reveals edits that restore the mtime."""
    statuses = map(os.stat, list_channel_files(path))
    return [value for status in statuses for value in (status.st_size, status.st_mtime_ns, status.st_ctime_ns)]


def fsync_file(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_temporary_name() -> str:
    """A unique name that identifies this process to `find_stale_temporary_files`."""
    return f"{os.uname().nodename}@{os.getpid()}@{os.urandom(16).hex()}"


def find_stale_temporary_files(directory: Path, pattern: str) -> list[str]:
    """The temporary files of killed processes, among those that match the glob `pattern`."""
    abandoned = []
    for path in directory.glob(pattern):
        host, pid, _ = path.name.removeprefix(".").rsplit("@", 2)
        with suppress(FileNotFoundError):
            is_expired = time.time() - path.stat().st_mtime > _TEMPORARY_FILE_TIMEOUT
            if pid.isdecimal() and (is_expired or (host == os.uname().nodename and not _is_process_running(int(pid)))):
                abandoned.append(str(path))
    return abandoned


def _is_process_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


@cache  # listing a large directory before each write would take quadratic time
def _remove_partial_files(directory: Path) -> None:
    for path in find_stale_temporary_files(directory, ".*@*@*.part"):
        with suppress(OSError):
            os.unlink(path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which is renamed to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_partial_files(path.parent)
    temporary_path = path.with_name(f".{make_temporary_name()}{path.suffix}.part")
    try:
        yield temporary_path
        fsync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def read_json(path: Path, newest_version: int | None = None) -> Any:
    """With `newest_version`, the file must have a "version" from 1 to that value."""
    try:
        content = json.loads(read_text(path))
    except ValueError:
        raise SeldError(
            f"{path} is damaged: it is not valid JSON. Delete it and repeat the step that wrote it."
        ) from None
    if newest_version is not None:
        check_format_version(path, content.get("version") if isinstance(content, dict) else None, newest_version)
    return content


def read_json_lines(path: Path, substring: str = "") -> Iterator[dict[str, Any]]:
    """Yield the object on each line that contains `substring`. Truncated lines and a missing file are skipped."""
    for line in path.read_text("utf-8-sig", "replace").splitlines() if os.path.isfile(path) else ():
        with suppress(ValueError):
            if substring in line and isinstance(row := json.loads(line), dict):
                yield row


def check_format_version(path: Path, version: object, newest_version: int) -> None:
    if version not in range(1, newest_version + 1):
        raise SeldError(
            f"{path} has format version {version}, and this seldkit reads up to {newest_version}. Upgrade seldkit."
        )
