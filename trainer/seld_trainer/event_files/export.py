"""Converts a directory of predictions to another DCASE form."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from seld_data.corpus.classes import CLASSES_FILE, format_classes_file, read_predicted_classes
from seld_data.corpus.prediction_inputs import infer_file_split
from seld_data.corpus.source_files import DiscoveredFile
from seld_data.errors import SeldError, format_truncated_list
from seld_data.events import FORMS, format_dcase_csv
from seld_data.events.reading import read_predictions
from seld_data.provenance import Provenance, hash_file_sha256
from seld_data.settings import validate_values
from seld_data.storage.files import write_text
from seld_data.storage.protected_writer import PREDICTIONS, ProtectedWriter, back_up_file, find_prediction_files
from seld_data.units import MAX_CLASSES
from seld_trainer.event_files.files import find_event_files, read_event_files, read_provenances, resolve_reader_metadata

log = logging.getLogger("seldkit")
# A baseline's scoring script reads only that baseline's output, and may give F 0 for another form without an error.
_SCRIPT_NOTES = {
    "baseline-2022": "The official 2022 script scores this form.",
    "baseline-2024": "The official 2023 and 2024 scripts score this form.",
    "2025": "The official 2025 script scores this form.",
}
_DEFAULT_SCRIPT_NOTE = "The official scripts need baseline-2022 (for 2022) or baseline-2024 (for 2023 and 2024)."


def export_predictions(
    source: Path,
    out: Path,
    form: str,
    classes: Sequence[str] | None = None,
    columns: str = "",
    *,
    frame_ms: float | None = None,
    distance_unit: str = "",
    force: bool = False,
) -> int:
    """Convert each file in `source`, and return the file count. `seldkit.export` documents the arguments.

    Nothing is written unless every file can be.
    """
    validate_values({"form": form}, {"form": FORMS})
    if any(path.resolve().is_relative_to(source.resolve()) for path in (out, out / PREDICTIONS)):
        raise SeldError(f"{out} overlaps {source}. Choose another `out=...`, so that the originals are kept.")
    files = list(find_event_files(source).values())
    paths = [file.path for file in files]
    provenances = read_provenances(paths)
    arguments = {"columns": columns, "frame_ms": frame_ms, "distance_unit": distance_unit}
    metadata = resolve_reader_metadata(paths, arguments)
    classes = classes or read_predicted_classes(source) or ()
    read = partial(
        read_predictions, classes=classes or [*map(str, range(MAX_CLASSES))], stereo="onscreen" in FORMS[form]
    )
    events = read_event_files(zip(paths, metadata, strict=True), read)
    distances = np.concatenate([file_events.distance for file_events in events])
    if "distance_cm" in FORMS[form] and len(distances) and not np.nan_to_num(distances).any():
        advice = (
            "Use a form without them, such as `form=2023`, or a run that was trained on distances for enough steps."
            if provenances
            else 'If their x, y and z are positions, name those columns in a header and put `distance_unit = "m"` in '
            "a seldkit.toml beside them."
        )
        raise SeldError(f"The {form} form needs distances, and all those in {source} are 0 or missing. {advice}")
    if not len(distances):
        log.warning(f"No event was detected in {source}, so every exported file is empty. Check the run's threshold.")
    texts = {f"{file.name}.csv": format_dcase_csv(rows, form) for file, rows in zip(files, events, strict=True)}
    # The user's tables may be converted to labels, but seldkit's predictions remain predictions.
    if form.startswith("labels") and find_prediction_files({*map(os.path.dirname, paths)}).isdisjoint(paths):
        _write_labels(out, texts, force)
    else:
        origins = [provenances.get(path) or Provenance(data=hash_file_sha256(path)) for path in paths]
        _reject_mixed_splits(source, files, origins)
        _write_predictions(out, texts, origins, classes, force)
        log.info(f"Predictions: {out / PREDICTIONS}. {_SCRIPT_NOTES.get(form, _DEFAULT_SCRIPT_NOTE)}")
    return len(files)


def _reject_mixed_splits(source: Path, files: Sequence[DiscoveredFile], origins: Sequence[Provenance]) -> None:
    """The official scripts would pool them in one score."""
    splits = [origin.split or infer_file_split(file) for file, origin in zip(files, origins, strict=True)]
    if len(examples := {split: file.name for file, split in zip(files, splits, strict=True) if split}) > 1:
        listing = " and ".join(f"{split} ({name})" for split, name in sorted(examples.items()))
        raise SeldError(
            f"{source} has predictions for the splits {listing}, which one submission must not mix. Export a run, "
            "or a directory with the predictions of one split."
        )


def _write_labels(out: Path, texts: Mapping[str, str], force: bool) -> None:
    """Labels are the user's own files, so they get no ledger. `texts` is keyed by file name."""
    existing = [out / name for name in texts if (out / name).exists()]
    changed = [path for path in existing if not path.is_file() or path.read_bytes() != texts[path.name].encode()]
    ProtectedWriter("labels", force).require_overwritable(changed)
    for path in changed:
        back_up_file(path)
    for name, text in texts.items():
        write_text(out / name, text)
    log.info(f"Labels: {out}")


def _write_predictions(
    out: Path, texts: Mapping[str, str], origins: Sequence[Provenance], classes: Sequence[str], force: bool
) -> None:
    """Write out/predictions/, which has only these files, as the official scripts require, and the ledger beside it."""
    writer, directory = ProtectedWriter(PREDICTIONS, force, out), out / PREDICTIONS
    outer_tables = [*out.glob("[!.]*.csv")]  # labels, or an export of seldkit 0.2, which had no subdirectory
    tables = [*outer_tables, *directory.glob("[!.]*.csv")]
    if foreign := [path for path in outer_tables if not writer.get_provenance(path)]:
        raise SeldError(
            f"{foreign[0]} is a label or edited file, which an export never replaces. Choose a new `out=...`."
        )
    if others := sorted(path.name for path in tables if path.name not in texts):
        raise SeldError(
            f"{out} contains predictions for other recordings ({format_truncated_list(others, 3)}), "
            "which would be mixed with these. Delete them, or choose another `out=...`."
        )
    for name, origin in zip(texts, origins, strict=True):
        writer.require_overwritable([out / name, directory / name], origin)
    if classes:
        writer.write_text(out / CLASSES_FILE, format_classes_file(classes), Provenance(run=origins[0].run))
    else:
        writer.remove_if_unmodified(out / CLASSES_FILE)
    for (name, text), origin in zip(texts.items(), origins, strict=True):
        writer.write_text(directory / name, text, origin)
        writer.remove_if_unmodified(out / name)
