"""Reports and pictures of runs, sweeps and directories of predictions."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from matplotlib.figure import Figure

from seld_data.errors import SeldError
from seld_data.provenance import Provenance
from seld_data.settings import validate_choice
from seld_data.spectrograms import Spectrogram, TimeRange, resolve_time_range
from seld_data.storage.protected_writer import ProtectedWriter
from seld_data.storage.saved_model import is_saved_model, resolve_model_path
from seld_trainer.event_files.references import find_audio_files
from seld_trainer.report import pictures
from seld_trainer.report.page import Section, write_report
from seld_trainer.report.runs import build_run_report_section
from seld_trainer.runs.lookup import find_default_run
from seld_trainer.runs.record import RECORD, open_run
from seld_trainer.runs.results import build_provenance
from seld_trainer.runs.trusted_code import require_trusted_code
from seldkit.arguments import AVERAGES, StrPath, StrPaths, TableOptions, to_optional_path, to_paths
from seldkit.scoring import create_evaluation, parse_metrics_year, reject_table_options, score_predictions


def report(
    systems: StrPaths,
    out: StrPath = "report.html",
    *,
    ref: StrPath | None = None,
    split: str = "test",
    cache: StrPath | None = None,
    metrics: str | int | None = None,
    average: str = "macro",
    trust_code: bool = False,
    force: bool = False,
    **table_options: Unpack[TableOptions],
) -> Path:
    """Write one HTML page, which works offline, on the scores and errors of some systems. Returns its path.

    Args:
        systems: Runs and directories of predictions, or one sweep's .toml file.
        out: The file to write.
        ref: The labels, corpus or manifest that directories of predictions are scored against.
        split: The split to score, as in `score`.
        cache: A cache other than the runs' training cache.
        metrics: The year of the metrics, as in `score`. A sweep uses the year in its file.
        average: The averaging over classes: "macro" or "micro".
        trust_code: Allow importing the custom code that the runs reference.
        force: Replace a file that is not an unchanged report.
        **table_options: `classes`, `ref_columns`, `pred_columns`, `ref_frame_ms` and `pred_frame_ms`, as in `score`.
    """
    listed, year = to_paths(systems), parse_metrics_year(metrics)
    average = validate_choice("average", average, AVERAGES)
    reject_table_options(dict.fromkeys(table_options))  # only unknown names, since `systems` may mix both kinds
    if any(path.suffix == ".toml" for path in listed):
        from seldkit.sweep import read_sweep, summary

        if len(listed) > 1:
            raise SeldError("A sweep gets a report of its own. Give its file alone.")
        summary.write_sweep_report(read_sweep(listed[0]), Path(out), average, force)
        return Path(out)
    sections = []
    for path in listed:
        if (path / RECORD).is_file() or is_saved_model(resolve_model_path(path)):
            evaluation = create_evaluation(path, split, None, cache, trust_code)
            sections.append(build_run_report_section(evaluation, evaluation.compute_scores(year)))
        else:
            labels = _require_reference_path(path, ref)
            scores = score_predictions(labels, path, year, split=split, **table_options)
            sections.append(Section(str(path), scores, str(labels), _create_spectrogram_loader(labels)))
    write_report(Path(out), sections, average, force)
    return Path(out)


def plot(
    recording: str,
    runs: StrPaths | None = None,
    *,
    out: StrPath | None = None,
    cache: StrPath | None = None,
    ref: StrPath | None = None,
    pred: StrPath | None = None,
    time_range: TimeRange | None = None,
    trust_code: bool = False,
    force: bool = False,
    **table_options: Unpack[TableOptions],
) -> Figure:
    """Draw one recording's spectrogram, and the class, azimuth and elevation of its reference and predicted events.

    Args:
        recording: The recording's name.
        runs: A run, several as an ensemble, or a sweep's .toml file, whose first trial is drawn.
        out: A PNG file to write, if any.
        cache: A cache other than the run's training cache.
        ref: A label directory, corpus or manifest, to draw with `pred`.
        pred: A directory of predictions, to draw instead of a run.
        time_range: The start and end in seconds of the part to draw. The default is the whole recording.
        trust_code: Allow importing the custom code that the run references.
        force: Replace a file that is not an unchanged picture.
        **table_options: `classes`, `ref_columns`, `pred_columns`, `ref_frame_ms` and `pred_frame_ms`, as in `score`.

    Returns:
        The matplotlib figure.
    """
    resolve_time_range(time_range)
    if out:
        ProtectedWriter("picture", force).require_overwritable([Path(out)])
    if pred:
        if runs:
            raise SeldError("Give either a run or a directory of predictions.")
        labels = _require_reference_path(Path(pred), ref)
        scores = score_predictions(labels, pred, None, only_recording=recording, **table_options)
        [(name, reference)] = scores.references.items()
        background = _create_spectrogram_loader(labels, time_range)(name)
        figure = pictures.plot_timeline(
            name, background, reference, scores.predictions[name], scores.classes, time_range
        )
        provenance = None
    else:
        reject_table_options({**table_options, "ref": ref})
        figure, provenance = _plot_run_predictions(recording, to_paths(runs or ()), cache, trust_code, time_range)
    if out:
        pictures.save_figure(figure, Path(out), force, provenance)
    return figure


def _plot_run_predictions(
    recording: str, paths: list[Path], cache: StrPath | None, trust_code: bool, time_range: TimeRange | None
) -> tuple[Figure, Provenance]:
    if paths and paths[0].suffix == ".toml":
        from seldkit.sweep import read_sweep

        sweep = read_sweep(paths[0])
        paths = [next(sweep.out / trial.name for trial in sweep.trials if trial.recipe)]
    runs = [open_run(path) for path in paths] or [find_default_run()]
    caches = [run.open_cache(to_optional_path(cache)) for run in runs]
    for run, run_cache in zip(runs, caches, strict=True):
        require_trusted_code(run, trust_code)
        run_cache.source(recording, "audio")
        run_cache.verify([recording], list(run.variants))
    from seld_trainer.runs.loading import predict_cached_recordings

    reference = caches[0].labels(recording) if caches[0].source(recording, "labels") else None
    [prediction] = predict_cached_recordings(runs, caches, [recording])
    background = pictures.read_spectrogram(
        caches[0], recording, runs[0].recipe.get_audio_features(runs[0].format), time_range
    )
    classes = runs[0].get_label_classes(caches[0])
    figure = pictures.plot_timeline(recording, background, reference, prediction, classes, time_range)
    return figure, build_provenance(runs, {}, caches[0].get_source_digest(recording, "audio"))


def _require_reference_path(predictions: Path, ref: StrPath | None) -> Path:
    if not predictions.is_dir():
        raise SeldError(f"There is no run or directory of predictions {predictions}.")
    if ref is None:
        raise SeldError(f"{predictions} is not a run. If it holds predictions, name their labels with `ref=...`.")
    return Path(ref)


def _create_spectrogram_loader(
    corpus: Path, time_range: TimeRange | None = None
) -> Callable[[str], Spectrogram | None]:
    """Return a function from a recording's name to its spectrogram, if the directory or manifest has its audio."""
    files = find_audio_files(corpus)

    def compute_spectrogram(name: str) -> Spectrogram | None:
        from seld_pipeline.audio.overview import compute_overview_spectrogram

        with suppress(SeldError, KeyError):
            return compute_overview_spectrogram(files[name.casefold()], time_range)
        return None

    return compute_spectrogram
