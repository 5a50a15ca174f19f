"""Writing a run's checkpoints and log. Each write is atomic, so a killed process leaves the previous file."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from seld_data.errors import SeldError
from seld_data.storage.files import write_atomically, write_json
from seld_data.storage.tables import write_table
from seld_trainer.runs.record import VERSION, Run


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SeldError(
            f"Cannot write {path}: {error.strerror}. Any earlier checkpoint is intact. "
            "Free some disk space, then repeat the command to resume."
        ) from None


def save_checkpoint(run: Run, path: Path, content: dict[str, Any]) -> None:
    """Write `content`, the run's record and the fingerprints of the training audio."""
    if run.fingerprints_path.is_file():
        content = content | {
            "sounds": torch.frombuffer(bytearray(run.fingerprints_path.read_bytes()), dtype=torch.uint8)
        }
    buffer = io.BytesIO()  # when it writes a file itself, torch reports a full disk as an internal error
    torch.save({"version": VERSION, "run": run.to_record(), **content}, buffer)
    with _wrap_write_errors(path), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def save_progress(
    run: Run, rows: list[dict[str, Any]], finished: bool, losses: Sequence[Any] = (), **fields: Any
) -> None:
    """Write progress.json, log.csv with one of `rows` per validation, and loss.csv with (step, loss) `losses`."""
    with _wrap_write_errors(run.path):
        if rows:
            write_table(run.path / "log.csv", [rows[0].keys(), *(row.values() for row in rows)])
        if losses:
            write_table(run.path / "loss.csv", [("step", "loss"), *losses])
        write_json(run.path / "progress.json", {"log": rows, "losses": losses, "finished": finished, **fields})
