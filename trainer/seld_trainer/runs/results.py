"""The provenance of the results in a run directory, and the removal of stale results."""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from seld_data.errors import SeldError
from seld_data.provenance import Provenance, hash_file_sha256, hash_json
from seld_data.settings import Settings
from seld_data.storage.protected_writer import ProtectedWriter, read_ledger
from seld_trainer.runs.record import RECORD, Run, open_run, read_saved_config
from seld_trainer.runs.trusted_code import hash_current_code

if TYPE_CHECKING:
    from seld_trainer.models.seld_model import SeldModel


def hash_best_checkpoints(runs: Sequence[Run]) -> str:
    return hash_json([hash_file_sha256(run.best) if run.best.is_file() else None for run in runs])


def _get_installed_version() -> str:
    """Return "" if seldkit runs from a checkout that is not installed."""
    return next((distribution.version for distribution in metadata.distributions(name="seldkit")), "")


def build_provenance(runs: Sequence[Run], settings: Settings, data: object) -> Provenance:
    """The provenance of the ensemble's predictions for the input `data`, with the inference `settings`."""
    return Provenance(
        weights=hash_best_checkpoints(runs),
        settings=hash_json(
            [read_saved_config(r.path) if r.is_saved else r.recipe.to_flat_dict() for r in runs], settings
        ),
        data=hash_json(data),
        code=hash_json([hash_current_code(run) for run in runs], _get_installed_version()),
        chosen_on_test=any(run.lineage.chosen_on_test for run in runs),
        run=hash_json([[run.recipe.to_flat_dict(), run.seed, run.data, run.init] for run in runs]),
    )


def build_model_provenance(model: "SeldModel", settings: Settings) -> Provenance:
    """The provenance of the predictions of a built-in model that has no run directory."""
    digest = xxhash.xxh3_128()
    for values in model.state_dict().values():
        digest.update(values.cpu().numpy().tobytes())
    settings_hash = hash_json(model.config.to_dict(), settings)
    return Provenance(weights=digest.hexdigest(), settings=settings_hash, code=hash_json(_get_installed_version()))


def remove_evaluation_results(directory: Path) -> None:
    """Delete the predictions, scores and report of one evaluation, except edited files."""
    for path in (directory, directory / "predictions"):
        writers: dict[str, ProtectedWriter] = {}
        for name, entries in read_ledger(path).items():
            writers.setdefault(entries[-1].kind, ProtectedWriter(entries[-1].kind)).remove_if_unmodified(path / name)


def remove_all_results(run: Run) -> None:
    """Delete the results of every evaluation of the run."""
    for directory in (run.path, *run.path.glob("*/")):
        if (directory / "predictions").is_dir():
            remove_evaluation_results(directory)


def reject_stale_predictions(predictions: Path) -> None:
    """Raise SeldError if `predictions` belongs to a run whose weights or code have changed since it was written."""
    directory = predictions.resolve().parent
    entries = [history[-1] for name, history in read_ledger(predictions).items() if (predictions / name).is_file()]
    if entries and predictions.resolve().name == "predictions" and (directory / RECORD).is_file():
        current = build_provenance([open_run(directory)], {}, None)
        stored = [entry.origin for entry in entries]
        if changed := [n for n in ("code", "weights") if any(getattr(o, n) != getattr(current, n) for o in stored)]:
            raise SeldError(
                f"The {' and '.join(changed)} of {directory} changed after {predictions} was written. "
                f"Run: `seldkit.score({str(directory)!r})`"
            )
