"""Hashes, and the record of the inputs of a result.

`ProtectedWriter` stores a `Provenance` with each derived file. A result is reused only while its provenance is equal.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from seld_data.channel_files import list_channel_files

_as_json = json.JSONEncoder(sort_keys=True).encode


def hash_json(*parts: object) -> str:
    """Twenty hexadecimal digits that change whenever one of the parts does. The parts must be valid JSON."""
    return hashlib.sha256(_as_json(parts).encode()).hexdigest()[:20]


def _hash_file_content(path: str | Path, algorithm: Callable[[], Any]) -> str:
    digest = algorithm()
    for member in list_channel_files(path):
        with open(member, "rb", buffering=0) as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def hash_file_sha256(path: str | Path) -> str:
    """The digest of a file that the user owns or that seldkit wrote."""
    return _hash_file_content(path, hashlib.sha256)[:32]


def hash_file_xxh3(path: str | Path) -> str:
    """The digest of a source file or of a feature's weights. It is part of every cache key."""
    return _hash_file_content(path, xxhash.xxh3_128)


@dataclass(frozen=True)
class Provenance:
    """Hashes of the four inputs of a result. One that does not apply is ""."""

    weights: str = ""
    settings: str = ""
    data: str = ""
    code: str = ""  # of custom classes
    chosen_on_test: bool = False  # whether a checkpoint or threshold behind the result was chosen on a test fold
    run: str = field(default="", compare=False)  # identifies the experiment, whichever checkpoint it has reached
    recording: str = field(default="", compare=False)  # the digest of the audio, for a result of one recording
    split: str = field(default="", compare=False)  # of that recording, if its path or metadata states one

    def get_differing_input_name(self, previous: "Provenance") -> str:
        """Return "run" or "recording" if `previous` has a different one, and otherwise ""."""
        if previous.weights not in ("", self.weights) and not (self.run and self.run == previous.run):
            return "run"
        if self.recording and previous.recording and self.recording != previous.recording:
            return "recording"
        return ""
