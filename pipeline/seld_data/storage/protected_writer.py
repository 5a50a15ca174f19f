"""Overwrite protection: a command replaces only files that seldkit wrote and that are unmodified.

Each output contains a ledger, with one line of JSON per write: the file's directory, name, kind, digest and
`Provenance`. Lines are only appended, so workers need no lock. A file whose line is lost or corrupt is protected.

The official DCASE scripts read every entry of a directory of audio, labels or predictions. An export or a generated
corpus therefore has those directories one or two levels below its ledger.
"""

import errno
import itertools
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from seld_data.errors import SeldError
from seld_data.migrations.ledgers import read_legacy_ledger_rows, read_legacy_prediction_names
from seld_data.provenance import Provenance, hash_file_sha256
from seld_data.storage.files import get_file_stamp, read_json_lines, write_atomically
from seld_data.storage.paths import PathCodec

log = logging.getLogger("seldkit")

LEDGER = "seldkit-ledger.jsonl"
PREDICTIONS = "predictions"  # the kind of file that must never be read as labels
ESTIMATED_DIRECTORY = "estimated-labels"  # of `seld locate`, whose labels are invalid once their inputs change
_VERSION = 2


@dataclass(frozen=True)
class LedgerEntry:
    kind: str  # such as "predictions", "scores" or "report"
    digest: str
    origin: Provenance
    details: dict[str, Any] = field(default_factory=dict)  # JSON values for the writing command
    version: int = _VERSION


def build_input_file_record(path: str, codec: PathCodec) -> dict[str, Any]:
    """A record of an input file, for `LedgerEntry.details` and `has_file_changed`."""
    try:
        return {"path": codec.encode(path), "stamp": get_file_stamp(path), "digest": hash_file_sha256(path)}
    except OSError as error:
        raise SeldError(f"Cannot read {path}: {error.strerror}.") from None


def has_file_changed(record: dict[str, Any], codec: PathCodec) -> bool:
    """Whether the file in a record of `build_input_file_record` exists and has different content."""
    with suppress(OSError):
        path = codec.decode(record["path"])
        return bool(get_file_stamp(path) != record["stamp"] and hash_file_sha256(path) != record["digest"])
    return False


def read_ledger(directory: Path) -> dict[str, list[LedgerEntry]]:
    """The entries of each file name in `directory`, oldest first."""
    entries, directory = defaultdict(list), directory.resolve()
    rows = [*read_legacy_ledger_rows(directory)]
    for root in (*directory.parents[1::-1], directory):
        rows += read_json_lines(root / LEDGER, f'"directory": {json.dumps(str(directory.relative_to(root)))},')
    for row in rows:
        with suppress(KeyError, TypeError):
            origin, details = Provenance(**row["origin"]), row.get("details", {})
            entries[row["name"]].append(LedgerEntry(row["kind"], row["digest"], origin, details, row["version"]))
    return entries


def back_up_file(path: Path, directory: Path | None = None) -> None:
    """Move `path` to NAME.bak or NAME.N.bak in `directory`, by default its own. No command reads that suffix."""
    names = (f"{path.name}.{number}.bak" if number > 1 else f"{path.name}.bak" for number in itertools.count(1))
    candidates = ((directory or path.parent) / name for name in names)
    backup_path = path.rename(next(itertools.filterfalse(os.path.lexists, candidates)))
    log.warning(f"The previous {path} is kept as {backup_path}.")


def find_prediction_files(directories: Iterable[str]) -> set[str]:
    """The paths in `directories` at which seldkit has written predictions, including edited ones."""
    paths = set()
    for directory in directories:
        names = [name for name, entries in read_ledger(Path(directory)).items() if entries[-1].kind == PREDICTIONS]
        paths |= {os.path.join(directory, name) for name in names + read_legacy_prediction_names(Path(directory))}
    return paths


class ProtectedWriter:
    """Writes files of one `kind`. With `force`, it also replaces foreign and modified files, and keeps a backup.

    If `root` is given, it has the ledger and the backups of the directories up to two levels below it.
    """

    def __init__(self, kind: str, force: bool = False, root: Path | None = None) -> None:
        self.kind, self.force, self.root = kind, force, root
        self._ledgers: dict[Path, dict[str, list[LedgerEntry]]] = {}

    def _get_ledger_entries(self, path: Path) -> list[LedgerEntry]:
        if path.parent not in self._ledgers:
            self._ledgers[path.parent] = read_ledger(path.parent)
        return self._ledgers[path.parent][path.name]

    def get_provenance(self, path: Path) -> Provenance | None:
        """The file's provenance, or None unless it is of this kind and unmodified."""
        entries = [entry for entry in self._get_ledger_entries(path) if entry.kind == self.kind]
        digest = hash_file_sha256(path) if entries and path.is_file() else None
        return next((entry.origin for entry in reversed(entries) if entry.digest == digest), None)

    def require_overwritable(self, paths: Iterable[Path], provenance: Provenance | None = None) -> None:
        """Raise SeldError if one of `paths` is foreign or modified, or has another run or recording than `provenance`.

        Call it before long work, to fail early.
        """
        for path in paths:
            if path.is_dir():
                raise SeldError(f"{path} is a directory, and a file was to be written there. Choose another path.")
            if self.force or not path.exists():
                continue
            if (previous := self.get_provenance(path)) is None:
                has_entry = any(entry.kind == self.kind for entry in self._get_ledger_entries(path))
                cause = "has been changed since seldkit wrote it" if has_entry else f"is not seldkit's {self.kind}"
                raise SeldError(
                    f"{path} {cause}, so it is kept. Move it, write elsewhere, or use `force=True`, which renames it "
                    f"to {path.name}.bak."
                )
            if provenance and (other_input := provenance.get_differing_input_name(previous)):
                raise SeldError(
                    f"{path} is a result of another {other_input}, so it is kept. Choose another `out=...`, or "
                    "replace it with `force=True`."
                )

    @contextmanager
    def write_file(self, path: Path, provenance: Provenance | None = None, **details: Any) -> Iterator[Path]:
        """Yield a temporary path, which replaces `path` if the block succeeds and `require_overwritable` passes."""
        try:
            with write_atomically(path) as temporary_path:
                yield temporary_path
                entry = LedgerEntry(self.kind, hash_file_sha256(temporary_path), provenance or Provenance(), details)
                if path.exists() and not (path.is_file() and hash_file_sha256(path) == entry.digest):
                    self.require_overwritable([path])
                    if self.force and self.get_provenance(path) is None:
                        back_up_file(path, self.root)
                # The entry is appended before the rename, so that after a kill both versions have an entry.
                self._append_ledger_entry(path, entry)
        except OSError as error:
            is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = " Free some space and repeat the command." if is_disk_full else ""
            raise SeldError(f"Cannot write {path}: {error.strerror or error}.{advice}") from None

    def _append_ledger_entry(self, path: Path, entry: LedgerEntry) -> None:
        entries, directory = self._get_ledger_entries(path), path.parent.resolve()
        root = self.root.resolve() if self.root and self.root.resolve() in directory.parents[:2] else directory
        if [*map(asdict, entries[-1:])] != [asdict(entry)]:
            row = {"directory": str(directory.relative_to(root)), "name": path.name}
            with (root / LEDGER).open("a", encoding="ascii") as ledger:
                ledger.write("\n" + json.dumps(row | asdict(entry)))
            entries.append(entry)

    def write_text(self, path: Path, text: str, provenance: Provenance | None = None, **details: Any) -> None:
        """A file that is up to date is not written, so that the command also works in a read-only project."""
        if path.is_file() and path.read_bytes() == text.encode():
            entry = LedgerEntry(self.kind, hash_file_sha256(path), provenance or Provenance(), details)
            if self._get_ledger_entries(path)[-1:] == [entry]:
                return
        with self.write_file(path, provenance, **details) as temporary_path:
            temporary_path.write_text(text, "utf-8")

    def update_ledger_entry(self, path: Path, provenance: Provenance, **details: Any) -> None:
        """Replace the inputs in the file's latest entry. A file that has been edited still counts as edited."""
        digest = self._get_ledger_entries(path)[-1].digest
        self._append_ledger_entry(path, LedgerEntry(self.kind, digest, provenance, details))

    def remove_if_unmodified(self, path: Path) -> None:
        if self.get_provenance(path) is not None:
            path.unlink()
