"""Scoring, comparing and exporting runs and directories of predictions."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from seld_data.devices import validate_device_name
from seld_data.errors import SeldError
from seld_data.metadata_settings import SPLITS
from seld_data.settings import Settings, validate_choice
from seld_data.units import LABEL_RATE
from seld_trainer.event_files.directories import score_directories
from seld_trainer.event_files.export import export_predictions
from seld_trainer.runs.evaluation import Evaluation
from seld_trainer.runs.lookup import find_default_run
from seld_trainer.runs.record import RECORD, open_run
from seld_trainer.runs.results import reject_stale_predictions
from seld_trainer.scoring.comparison import Comparison, compare_systems
from seld_trainer.scoring.scores import Scores
from seld_trainer.scoring.tables import Summary
from seldkit.arguments import (
    AVERAGES,
    METRICS_YEARS,
    Classes,
    StrPath,
    StrPaths,
    TableOptions,
    parse_class_list,
    to_optional_path,
    to_paths,
)
from seldkit.training import ensure_audio_fingerprints

log = logging.getLogger("seldkit")


def parse_metrics_year(metrics: str | int | None) -> str:
    """The year of the metrics as text, or "" for the default."""
    return validate_choice("metrics", metrics, METRICS_YEARS) if metrics else ""


def create_evaluation(
    runs: StrPaths | None,
    split: str = "test",
    settings: Settings | None = None,
    cache: StrPath | None = None,
    trust_code: bool = False,
    force: bool = False,
    out: Path | None = None,
    device: str = "auto",
) -> Evaluation:
    """One run, or several as an ensemble, ready to be scored. Without `runs`, the last trained run."""
    opened = [open_run(path) for path in to_paths(runs or ())] or [find_default_run()]
    split = validate_choice("split", split, SPLITS)
    evaluation = Evaluation(
        opened, split, settings, to_optional_path(cache), out, trust_code, force, validate_device_name(device)
    )
    for run_cache in evaluation.caches:
        ensure_audio_fingerprints(run_cache)
    return evaluation


def score_predictions(
    ref: StrPath, pred: StrPath, metrics: str | int | None, classes: Classes = None, **options: Any
) -> Scores:
    """The scores of a directory of predictions. `options` are passed to `score_directories`."""

    def count_label_frames(path: str) -> int:
        from seld_pipeline.audio.containers import open_reader

        with open_reader(path) as reader:
            return reader.count_samples() * LABEL_RATE // reader.rate

    reject_stale_predictions(Path(pred))
    return score_directories(
        Path(ref),
        Path(pred),
        parse_metrics_year(metrics),
        parse_class_list(classes),
        count_label_frames=count_label_frames,
        **options,
    )


def score(
    runs: StrPaths | None = None,
    *,
    split: str = "test",
    metrics: str | int | None = None,
    settings: Settings | None = None,
    cache: StrPath | None = None,
    report: bool = False,
    average: str = "macro",
    trust_code: bool = False,
    force: bool = False,
    ref: StrPath | None = None,
    pred: StrPath | None = None,
    classes: Classes = None,
    ref_columns: str = "",
    pred_columns: str = "",
    ref_frame_ms: float | None = None,
    pred_frame_ms: float | None = None,
    device: str = "auto",
) -> Summary:
    """Score a run, an ensemble of runs, or a directory of predictions, with the official metrics.

    Args:
        runs: A run, or a list of runs to average. Predictions and scores are stored in the first one's directory.
        split: "test", "val", "train", or "eval" if that has labels. With `pred`, it selects among several splits.
        metrics: The year of the metrics: 2023 (which are also 2022's), 2024 or 2025. The default is 2025 for a
            stereo run, or labels without elevation, if there are distances to score, and otherwise 2023.
        settings: Inference settings, such as {"threshold": 0.4, "hop": 1.0, "rotations": 8}.
        cache: A cache other than the run's training cache.
        report: Also write report.html beside the scores.
        average: The report's averaging over classes: "macro" or "micro".
        trust_code: Allow importing the custom code that the run references.
        force: Replace edited results, which are kept as NAME.bak.
        ref: A label directory, corpus or manifest, to score `pred` against.
        pred: A directory of predictions, to score instead of a run.
        classes: The class list of `ref`, and of `pred` if it has none: a count, names, or a file of names.
        ref_columns: The columns of label files without a header, such as "frame,class,azimuth,elevation".
        pred_columns: The columns of prediction files without a header.
        ref_frame_ms: The frame length of the label files, in milliseconds, if not 100.
        pred_frame_ms: The frame length of the prediction files, in milliseconds, if not 100.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto", which is a CUDA GPU if there is one.

    Returns:
        A dict that displays as tables. `result["official"]["macro"]["F"]` is the headline figure;
        docs/reference/metrics.md lists the other keys.
    """
    table_options: TableOptions = {
        "classes": classes,
        "ref_columns": ref_columns,
        "pred_columns": pred_columns,
        "ref_frame_ms": ref_frame_ms,
        "pred_frame_ms": pred_frame_ms,
    }
    if ref or pred:
        if not (ref and pred) or runs or settings or cache or report:
            raise SeldError("`ref=...` and `pred=...` go together, and without the options for runs.")
        split = validate_choice("split", split, SPLITS)
        return score_predictions(ref, pred, metrics, split=split, **table_options).to_summary()
    reject_table_options(table_options)
    average = validate_choice("average", average, AVERAGES)
    evaluation = create_evaluation(runs, split, settings, cache, trust_code, force, device=device)
    scores = evaluation.compute_scores(parse_metrics_year(metrics))
    if evaluation.is_kept:
        log.info(f"Predictions: {evaluation.directory / 'predictions'}")
    if report and not evaluation.is_kept:
        raise SeldError(f"{evaluation.runs[0].path} is read-only. Write its report with `seldkit.report`.")
    if report:
        from seld_trainer.report.page import write_report
        from seld_trainer.report.runs import build_run_report_section

        path = evaluation.directory / "report.html"
        write_report(path, [build_run_report_section(evaluation, scores)], average, force)
        log.info(f"Report: {path}")
    return scores.to_summary()


def reject_table_options(options: Mapping[str, object]) -> None:
    """Raise SeldError if any option is set, since a run defines its classes and columns."""
    for name, value in options.items():
        if name not in (*TableOptions.__annotations__, "ref"):
            raise TypeError(f"Unexpected keyword argument {name!r}.")
        if value:
            raise SeldError(f"`{name}=...` applies to directories of predictions, which need `ref=...`, not to a run.")


def compare(
    a: StrPaths,
    b: StrPaths,
    *,
    ref: StrPath | None = None,
    metrics: str | int | None = None,
    average: str = "macro",
    cache: StrPath | None = None,
    trust_code: bool = False,
    **table_options: Unpack[TableOptions],
) -> Comparison:
    """Say whether system B differs from system A on the test split.

    Args:
        a: A run, or a list with one run for each seed. With `ref`, directories of predictions instead.
        b: The other system, in the same form.
        ref: A label directory, corpus or manifest.
        metrics: The year of the metrics, as in `score`.
        average: The averaging over classes: "macro" or "micro".
        cache: A cache other than the runs' training cache. Saved models need one.
        trust_code: Allow importing the custom code that the runs reference.
        **table_options: `classes`, `ref_columns`, `pred_columns`, `ref_frame_ms` and `pred_frame_ms`, as in `score`.

    Returns:
        A dict that displays as a table: for each metric, "a", "b", their "difference", its interval and "p".
    """
    average = validate_choice("average", average, AVERAGES)
    if not ref:
        reject_table_options(table_options)

    def score_each_seed(side: StrPaths) -> Sequence[Scores]:
        if ref:
            return [score_predictions(ref, path, metrics, **table_options) for path in to_paths(side)]
        return [
            create_evaluation(run, cache=cache, trust_code=trust_code).compute_scores(parse_metrics_year(metrics))
            for run in to_paths(side)
        ]

    return compare_systems(score_each_seed(a), score_each_seed(b), average)


def export(
    predictions: StrPath,
    out: StrPath,
    form: str | int,
    *,
    classes: Classes = None,
    pred_columns: str = "",
    pred_frame_ms: float | None = None,
    distance_unit: str = "",
    trust_code: bool = False,
    force: bool = False,
) -> int:
    """Write predictions in another year's form, and return the number of files.

    Args:
        predictions: A directory of predictions, or a run, whose test predictions are first brought up to date.
        out: The directory to write. Predictions go in its predictions/, which the official scripts accept.
        form: A year's submission form, such as 2023, or another form in docs/reference/formats.md.
        classes: The class list: a count, names, or a file of names.
        pred_columns: The columns of prediction files without a header.
        pred_frame_ms: The frame length of the prediction files, in milliseconds, if not 100.
        distance_unit: "m" or "cm", for distances, or for positions whose length is the distance.
        trust_code: Allow importing the custom code that the run references.
        force: Replace an export of another run or recording, and edited files, which are kept as NAME.bak.
    """
    source = Path(predictions)
    if (source / RECORD).is_file():
        evaluation = create_evaluation(source, trust_code=trust_code)
        source = evaluation.ensure_predictions()
    reject_stale_predictions(source)
    options: dict[str, Any] = {"frame_ms": pred_frame_ms, "distance_unit": distance_unit, "force": force}
    return export_predictions(source, Path(out), str(form), parse_class_list(classes), pred_columns, **options)
