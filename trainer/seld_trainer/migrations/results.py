"""Results of seldkit 0.1, which had no ledger. They may have been edited, so they are renamed and never replaced."""

import itertools
from pathlib import Path

from seld_data.storage.protected_writer import read_ledger


def rename_legacy_result_file(path: Path, signature: str) -> None:
    """Rename `path` to NAME.earlierN.SUFFIX if it has no ledger entry and its first kilobyte contains `signature`."""
    if path.is_file() and not read_ledger(path.parent).get(path.name):
        with path.open("rb") as file:
            header = file.read(1_000)
        if signature.encode() in header:
            candidates = (path.with_stem(f"{path.stem}.earlier{number}") for number in itertools.count(1))
            path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def move_format_1_results(directory: Path) -> None:
    """Move the predictions, scores and report of an evaluation that has no ledger to format-1-results/."""
    predictions = directory / "predictions"
    paths = [*directory.glob("scores_*.json"), *directory.glob("report.html")]
    paths = [path for path in paths if path.name not in read_ledger(directory)]
    if any(predictions.glob("*.csv")) and not read_ledger(predictions):
        paths.append(predictions)
    if paths:
        names = (f"format-1-results-{number}" if number > 1 else "format-1-results" for number in itertools.count(1))
        backup_directory = next(directory / name for name in names if not (directory / name).exists())
        backup_directory.mkdir()
        for path in paths:
            path.rename(backup_directory / path.name)
