"""Commands that score, show and use trained runs and prediction files."""

import glob
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import seldkit
from seld_cli import options, printing
from seld_cli.binding import ApiCommand, LazyChoice
from seld_data.errors import format_count

_INFERENCE_SETTINGS = (
    "Inference settings: threshold=0.4, hop=SECONDS (overlapping windows), rotations=8, smoothing=SECONDS."
)
_runs = click.option(
    "--run",
    "runs",
    multiple=True,
    type=options.PATH,
    callback=lambda context, parameter, values: [Path(path) for value in values for path in _expand_globs(str(value))],
    help="A run. Several make an ensemble: repeat the option, or give A,B or a pattern in quotes.",
)
_split = options.api_option(
    "--split", type=LazyChoice("seld_data.metadata_settings:SPLITS"), help="The split to score."
)
_ref = click.option("--ref", type=options.PATH, help="The labels for --pred: a corpus, a manifest or a directory.")
_pred = click.option("--pred", type=options.PATH, help="A directory of DCASE prediction files, instead of a run.")


@click.command(cls=ApiCommand)
@_runs
@click.option("--model", help="Without --run: score the run of this model that you trained last.")
@click.option("--format", type=options.FORMAT, help="Without --run: likewise for this format.")
@options.combine_options(_split, options.moved_cache, options.make_settings_option(_INFERENCE_SETTINGS))
@click.option("--report", is_flag=True, help="Also write report.html beside the run's scores.")
@options.combine_options(_ref, _pred, options.table_options, options.metrics, options.average)
@options.combine_options(options.device, options.trust_code, options.force, options.as_json)
def score(runs: list[Any], model: str | None, format: str | None, as_json: bool, **arguments: Any) -> None:
    """Score a run, an ensemble or a directory of predictions with the official metrics.

    A run's predictions are written as DCASE CSVs in its directory. Without --run or --pred, the run of your last
    `seld train` in this directory is scored.
    """
    from seld_trainer.runs.lookup import find_default_run, require_model_and_format
    from seld_trainer.scoring.tables import format_summary

    if runs:
        require_model_and_format(runs, model, format)
    elif model or format:
        runs = [find_default_run(model, format)]
    summary = seldkit.score(runs, **arguments)
    if as_json:
        click.echo(json.dumps(summary, indent=1))
    else:
        printing.print_message(format_summary(summary, arguments["average"]))


def _expand_globs(text: str) -> list[str]:
    """Expand a path, or comma-separated glob patterns."""
    if Path(text).exists():
        return [text]
    return [path for part in text.split(",") for path in sorted(glob.glob(part)) or [part]]


@click.command(cls=ApiCommand)
@click.argument("a")
@click.argument("b")
@options.combine_options(options.moved_cache, _ref, options.table_options, options.metrics, options.average)
@options.combine_options(options.trust_code, options.as_json)
def compare(a: str, b: str, as_json: bool, **arguments: Any) -> None:
    """Say whether system B differs from A. Each is a run or, with --ref, a directory of predictions.

    For several seeds a side, separate them by commas or give a pattern in quotes: 'runs/sweep/*/swift-foa-seed*'.
    """
    result = seldkit.compare(_expand_globs(a), _expand_globs(b), **arguments)
    click.echo(json.dumps(result, indent=1) if as_json else repr(result))


@click.command(cls=ApiCommand)
@click.argument("predictions", type=options.PATH)
@click.option("-o", "--out", type=options.PATH, required=True, help="The directory to write.")
@click.option(
    "--form",
    required=True,
    type=LazyChoice("seld_data.events.table:FORMS"),
    help="A year's submission format, the columns of a baseline's output, or those of label files.",
)
@click.option(
    "--distance-unit",
    type=click.Choice(("m", "cm", ""), case_sensitive=False),
    default="",
    help="Of distances, or of positions.",
)
@options.combine_options(
    options.classes, options.pred_columns, options.pred_frame_ms, options.trust_code, options.force
)
def export(predictions: Path, out: Path, form: str, **arguments: Any) -> None:
    """Rewrite PREDICTIONS, a directory of prediction files or a run, in another year's format."""
    click.echo(f"{format_count(seldkit.export(predictions, out, form, **arguments), 'file')} in {out}")


def _make_time_range_option(flag: str, help: str) -> Any:
    return click.option(flag, type=(float, float), metavar="START END", help=help)


_prediction_options = options.combine_options(
    click.argument("audio", nargs=-1, required=True, type=options.PATH),
    click.option("-o", "--out", type=options.PATH, required=True, help="The directory to write."),
    click.option("--video", type=options.PATH, help="The 360-degree video of one recording, or a directory of videos."),
    click.option("--picture", is_flag=True, help="Also draw each recording's spectrogram and events, as NAME.png."),
    _make_time_range_option("--picture-range", "Draw only these seconds. It implies --picture."),
    click.option("--overlay", is_flag=True, help="Also draw the events over each video, as NAME.overlay.mp4."),
)


def _print_written_files(write_files: Callable[[], list[Path]]) -> None:
    from seldkit.batch_prediction import PredictionFailed

    try:
        click.echo("\n".join(map(str, write_files())))
    except PredictionFailed as failure:
        click.echo("\n".join(map(str, failure.written)))
        printing.print_message("\n".join(f"Error: {message}" for message in failure.messages), err=True)
        raise SystemExit(1) from None


@click.command(cls=ApiCommand)
@_runs
@_prediction_options
@options.combine_options(
    options.device,
    options.detector_weights,
    options.resnet_weights,
    options.tagger_weights,
    options.trust_code,
    options.force,
)
@options.make_settings_option(f"{_INFERENCE_SETTINGS} For the input: audio.order=fuma, audio.channels=1,2,3,4.")
def predict(audio: list[Path], runs: list[Path], out: Path, **arguments: Any) -> None:
    """Find the events in AUDIO, which are files or directories of them.

    Writes NAME.csv in the DCASE format, NAME.events.csv with one row for each event, and NAME.tracks.json with each
    event's trajectory.
    Videos pair with audio by name. Without --run, the run of your last `seld train` in this directory is used.
    """
    _print_written_files(lambda: seldkit.predict(runs, audio, out, **arguments))


@click.command(cls=ApiCommand)
@_prediction_options
@click.option(
    "--classes",
    help="audioset, starss, AudioSet names separated by commas, or a file: a list, or a .toml that maps your classes "
    "to AudioSet's.  [default: audioset, or only those of --examples]",
)
@click.option(
    "--examples", type=options.PATH, help="A directory with a subdirectory of clips for each of your classes."
)
@click.option("--format", type=options.FORMAT, help="[default: as stated, or stereo for two channels and foa for four]")
@click.option("--save", type=options.PATH, help="Also write the model to this directory, for --run and `seld save`.")
@options.combine_options(options.tagger_weights, options.device, options.force)
@options.make_settings_option("threshold=0.6. For the input: audio.order=fuma, audio.channels=1,2, audio.array=FILE.")
def detect(audio: list[Path], out: Path, **arguments: Any) -> None:
    """Name and locate the sounds in AUDIO with a pretrained tagger. It needs no corpus and no training.

    AUDIO are files or directories of them. The output files are those of `seld predict`.
    """
    _print_written_files(lambda: seldkit.detect(audio, out, **arguments))


@click.command(cls=ApiCommand)
@click.argument("run", type=options.PATH)
@click.option("-o", "--out", type=options.PATH, required=True, help="The directory to write.")
@click.option("--onnx", is_flag=True, help="Also write model.onnx, one graph from samples to activations.")
@options.combine_options(options.trust_code, options.force)
def save(run: Path, out: Path, **arguments: Any) -> None:
    """Write the model of RUN as config.json, model.safetensors and a model card.

    --run and --init take that directory, or hf://owner/name[@revision] once it is on the Hugging Face Hub.
    """
    click.echo(seldkit.save(run, out, **arguments))


@click.command(cls=ApiCommand)
@click.argument("systems", nargs=-1, required=True, type=options.PATH)
@click.option("-o", "--out", type=options.PATH, default="report.html", help="The HTML file to write.")
@options.combine_options(_split, options.moved_cache, _ref, options.table_options, options.metrics, options.average)
@options.combine_options(options.trust_code, options.force)
def report(systems: list[Path], out: Path, **arguments: Any) -> None:
    """Write one self-contained HTML page on SYSTEMS: runs, directories of predictions, or a sweep's .toml file."""
    click.echo(seldkit.report(systems, out, **arguments))


@click.command(cls=ApiCommand)
@click.argument("recording")
@click.option("--run", "runs", multiple=True, type=options.PATH, help="A run, several as an ensemble, or a sweep file.")
@click.option("-o", "--out", type=options.PATH, help="The PNG file to write.  [default: RECORDING.png]")
@_make_time_range_option("--time-range", "Draw only these seconds.")
@options.combine_options(options.moved_cache, _ref, _pred, options.table_options, options.trust_code, options.force)
def plot(recording: str, runs: list[Path], out: Path | None, **arguments: Any) -> None:
    """Draw a RECORDING: spectrogram, class, azimuth and elevation, reference against prediction."""
    out = out or Path(f"{recording}.png")
    seldkit.plot(recording, runs, out=out, **arguments)
    click.echo(out)


COMMANDS = [score, compare, export, predict, detect, save, report, plot]
