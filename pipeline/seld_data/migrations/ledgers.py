"""The hidden records of written files: the prediction list of seldkit 0.1, and ledgers of format 1."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seld_data.provenance import hash_file_sha256, hash_json
from seld_data.storage.files import read_json_lines


def read_legacy_prediction_names(directory: Path) -> list[str]:
    """The names of the prediction files that seldkit 0.1 wrote in `directory`."""
    path = directory / ".seldkit-predictions"
    recordings = path.read_text("utf-8").splitlines() if path.is_file() else []
    return [recording + suffix for recording in recordings for suffix in (".csv", ".events.csv")]


def read_legacy_ledger_rows(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows for `directory`, whose ledger was in it, or up to two levels above it and named after it."""
    for root in (*directory.parents[1::-1], directory):
        for row in read_json_lines(root / ".".join([".seldkit-ledger", *directory.relative_to(root).parts])):
            # An export's ledger outlived its directory, so it describes only the files that still match it.
            if row.get("kind") == "predictions" and root != directory:
                path = directory / row["name"]
                if not os.path.isfile(path) or hash_file_sha256(path) != row["digest"]:
                    continue
            if row.get("details") and row["origin"]["settings"] == hash_json("foa", "fuma"):
                row["details"]["stated"] = {"order": "fuma"}  # `locate` stored only this hash of its settings
            yield row
