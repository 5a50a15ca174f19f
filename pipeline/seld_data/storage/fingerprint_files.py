"""Files of audio fingerprints, by audio digest. A cache stores those of its corpus, a run those it trained on."""

import itertools
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from seld_data.storage.files import write_atomically


def read_fingerprint_file(path: Path | BinaryIO) -> dict[str, np.ndarray]:
    with np.load(path) as archive:
        values, spans = archive["values"], itertools.pairwise([0, *archive["ends"].tolist()])
        return {
            digest: values[start:end] for digest, (start, end) in zip(archive["digests"].tolist(), spans, strict=True)
        }


def write_fingerprint_file(path: Path, fingerprints: Mapping[str, np.ndarray]) -> None:
    values = np.concatenate([np.zeros(0, np.int32), *fingerprints.values()])
    ends = np.cumsum([len(fingerprint) for fingerprint in fingerprints.values()], dtype=np.int64)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, digests=np.array(list(fingerprints), str), values=values, ends=ends)


def add_audio_fingerprints(directory: Path, fingerprints: Mapping[str, np.ndarray]) -> None:
    """Write a new file, so that concurrent jobs need no lock."""
    write_fingerprint_file(directory / f"{os.urandom(16).hex()}.npz", fingerprints)


def read_audio_fingerprints(directory: Path) -> dict[str, np.ndarray]:
    """Merge all files in `directory`. A corrupt file is skipped, so its fingerprints are computed again."""
    from zipfile import BadZipFile

    fingerprints: dict[str, np.ndarray] = {}
    for path in sorted(directory.glob("[!.]*.npz")):
        with suppress(BadZipFile, ValueError, EOFError):
            fingerprints |= read_fingerprint_file(path)
    return fingerprints
