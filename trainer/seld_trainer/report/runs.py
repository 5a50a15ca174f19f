"""A section of the report for a trained run, or an ensemble of runs."""

import logging
from functools import partial
from typing import Any

from seld_data.errors import SeldError
from seld_data.settings import flatten_settings
from seld_data.storage.paths import PathCodec
from seld_trainer.report.page import Section
from seld_trainer.report.pictures import read_spectrogram
from seld_trainer.report.thresholds import compute_threshold_curve
from seld_trainer.runs.evaluation import Evaluation
from seld_trainer.runs.record import Run
from seld_trainer.scoring.scores import Scores

log = logging.getLogger("seldkit")
_CHOSEN_ON = {
    "rooms": "held-out training data",
    "test": "the test fold, so these scores are optimistic",
    "none": "the last step",
}


def _list_run_settings(run: Run) -> list[tuple[str, object]]:
    chosen_on = _CHOSEN_ON[run.recipe.validation.mode]
    if run.lineage.chosen_on_test and run.recipe.validation.mode != "test":
        chosen_on += ", but it started from a run that was chosen on the test fold"
    metadata = {
        "format": run.format,
        "seed": run.seed,
        "checkpoint chosen on": chosen_on,
        "training recordings": len(run.training),
        "validation recordings": len(run.validation),
        "data fingerprint": run.data,
    }
    variants = {name: variant.settings for name, variant in run.variants.items()}
    return list(flatten_settings(metadata | run.software | run.recipe.to_flat_dict() | {"cached": variants}).items())


def list_learning_curve_points(run: Run) -> list[dict[str, Any]]:
    """The rows of the run's log. The losses between validations replace those of the rows, if the run has any."""
    progress = run.progress
    losses = [{"step": step, "loss": loss} for step, loss in progress.get("losses", ())]
    return losses + [row | {"loss": None} if losses else row for row in progress["log"]]


def build_run_report_section(evaluation: Evaluation, scores: Scores) -> Section:
    """The scores, together with the learning curves and settings of the runs, and spectrograms from their cache."""
    first, cache = evaluation.runs[0], evaluation.cache
    try:
        threshold_curve = compute_threshold_curve(evaluation)
    except SeldError as error:  # the stored predictions suffice for the rest of the report
        log.warning(f"The report has no curve of F against the threshold. {error}")
        threshold_curve = None
    return Section(
        " + ".join(str(run.path) for run in evaluation.runs),
        scores,
        f"the {evaluation.split} split of {', '.join(map(PathCodec('.').encode, cache.sources))}",
        partial(read_spectrogram, cache, names=first.recipe.get_audio_features(first.format)),
        {str(run.path): list_learning_curve_points(run) for run in evaluation.runs},
        {str(run.path): _list_run_settings(run) for run in evaluation.runs},
        threshold_curve,
    )
