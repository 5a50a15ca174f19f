"""Paths in stored records. They are relative within a project, so that it can be copied or moved."""

import os
import re
from pathlib import Path

_PARENT_PREFIX = re.compile(r"(?:\.\./)+([^/]*)")


def find_project_directory(directory: str | Path) -> Path:
    """The working directory if it contains `directory`, or else the parent of `directory` or of its runs/."""
    path, working_directory = Path(os.path.abspath(directory)), Path.cwd()
    if path.is_relative_to(working_directory) and working_directory.name:
        return working_directory
    parent = path.parents[1] if path.parent.name == "runs" else path.parent
    return parent if len(parent.parts) > 2 else path  # a top-level directory, such as /tmp, is not a project


class PathCodec:
    """Converts between absolute paths and their stored form in a record that is in `directory`. "" is unchanged."""

    def __init__(self, directory: str | Path) -> None:
        self._directory = os.path.join(os.path.abspath(directory), "")
        self._project = os.path.join(find_project_directory(directory), "")
        self._parent_prefix = "../" * self._directory.removeprefix(self._project).count("/")
        self._decoded_prefixes: dict[str, str] = {}

    def encode(self, path: str) -> str:
        """A path outside the project stays absolute, since it does not move with the project."""
        for root, prefix in ((self._directory, ""), (self._project, self._parent_prefix)):
            if path and f"{path}/".startswith(root):
                return (prefix + path[len(root) :]).removesuffix("/") or "."
        return path

    def decode(self, stored: str) -> str:
        """If only the record has moved, so that ../NAME is absent, NAME is looked up in the working directory."""
        if not (match := _PARENT_PREFIX.match(stored)):
            return stored and os.path.normpath(os.path.join(self._directory, stored))
        if match[0] not in self._decoded_prefixes:
            candidates = os.path.normpath(self._directory + match[0]), os.path.abspath(match[1])
            self._decoded_prefixes[match[0]] = next(filter(os.path.exists, candidates), candidates[0])
        return os.path.normpath(self._decoded_prefixes[match[0]] + stored[match.end() :])
