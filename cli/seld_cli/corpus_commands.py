"""Commands that list, check and make corpora."""

import json
from pathlib import Path
from typing import Any

import click

import seldkit
from seld_cli import options, printing
from seld_cli.advice import translate_advice
from seld_cli.binding import ApiCommand
from seld_data.errors import format_count


@click.command(cls=ApiCommand, function_name="write_manifest")
@options.sources
@click.option("-o", "--out", type=options.PATH, help="The CSV file to write.  [default: manifests/NAME.csv]")
@options.format
@options.classes
@click.option("--test-folds", default="", metavar="N,N", help="Folds to test on, for corpora not split like STARSS.")
@click.option("--val-folds", default="", metavar="N,N", help="Folds to validate on.")
@click.option("--train-folds", default="", metavar="N,N", help="Folds to train on, whatever their directories say.")
@options.metadata_settings
@options.force
def manifest(sources: list[Path], out: Path | None, **arguments: Any) -> None:
    """List the corpus in one or more directories as an editable table, and show each source's metadata.

    Audio, labels and video pair by file name. --format applies to audio whose directory or name does not say.
    """
    out, folds = out or Path("manifests", f"{sources[0].resolve().stem}.csv"), dict[str, str]()
    for split in ("train", "val", "test"):
        for fold in filter(None, map(str.strip, arguments.pop(f"{split}_folds").split(","))):
            if folds.setdefault(fold, split) != split:
                raise click.UsageError(f"Fold {fold} cannot be in both the {folds[fold]} and the {split} split.")
    printing.print_message(repr(seldkit.write_manifest(sources, out, folds=folds, **arguments)))
    click.echo(out)


@click.command(cls=ApiCommand)
@options.sources
@options.format
@options.metadata_settings
@options.as_json
def check(sources: list[Path], format: str, settings: dict[str, Any], as_json: bool) -> None:
    """Describe a corpus and look for faults, such as labels that disagree with the measured directions.

    SOURCES are directories or manifests. Every format is checked; --format applies to audio that does not say.
    The exit status is 1 if there is a fault.
    """
    result = seldkit.check(sources, format=format, settings=settings)
    if as_json:
        messages = {key: [translate_advice(text) for text in getattr(result, key)] for key in ("faults", "notes")}
        click.echo(json.dumps(vars(result) | messages, indent=1))
    else:
        columns = [key for key in next(iter(result.splits.values())) if key != "class seconds"]
        printing.print_table(
            [["split", *columns]] + [[s, *(row[c] for c in columns)] for s, row in result.splits.items()]
        )
        seconds = [row["class seconds"] for row in result.splits.values()]
        printing.print_table(
            [["seconds of", *result.splits]] + [[name, *(s[name] for s in seconds)] for name in seconds[0]]
        )
        for line in [*(f"Note: {note}" for note in result.notes), *(f"Fault: {fault}" for fault in result.faults)]:
            printing.print_message(line)
    if result.faults:
        raise click.ClickException(f"Faults found: {len(result.faults)}.")
    click.echo("No faults found.", err=as_json)


@click.command(cls=ApiCommand, function_name="synthesise")
@click.argument("sounds", type=options.PATH)
@click.option("-o", "--out", type=options.PATH, required=True, help="The corpus directory to write.")
@options.api_option("--scenes", type=int, help="The number of recordings.")
@options.api_option("--seconds", type=float, help="The duration of each recording.")
@options.api_option("--rooms", type=int, help="The number of simulated rooms.")
@options.api_option("--overlap", type=int, help="The maximum number of simultaneous sources.")
@options.api_option("--moving", type=float, help="The fraction of sources that move.")
@options.api_option("--snr", type=(float, float), help="The range of signal-to-noise ratios in dB.")
@click.option(
    "--vary",
    type=float,
    help="The maximum change in a sound's pitch and speed, in semitones. With 0, sounds play singly and unchanged. "
    "The default is 5, or the value of the fold's existing scenes.",
)
@click.option("--format", type=str.lower, metavar="FORMAT", help="Write only foa, or only mic.")
@options.api_option("--fold", type=int, help="The fold number in the file names.")
@options.api_option(
    "--split",
    type=str.lower,
    metavar="SPLIT",
    help="train, val or test. For val or test, give sounds of no other split.",
)
@click.option("--responses", type=options.PATH, help="A CSV table or SOFA file of measured room responses.")
@options.classes
@options.seed
@options.workers
@options.scheduler
@options.force
def synth(sounds: Path, out: Path, **arguments: Any) -> None:
    """Make labelled FOA and MIC scenes from SOUNDS, which has a directory of audio files for each class.

    Directories named as STARSS's classes, or starting with the class index, keep that index. The table for --responses
    has the columns room, azimuth, elevation, distance_m, foa and mic; the last two name four-channel WAV files.
    """
    click.echo(f"{format_count(seldkit.synthesise(sounds, out, **arguments), 'new scene')} in {out}")


@click.command(cls=ApiCommand)
@click.argument("out", type=options.PATH, default="data/demo")
@click.option("--video", is_flag=True, help="Add 360-degree video, with a person wherever a voice is.")
@options.force
def demo(out: Path, **arguments: Any) -> None:
    """Generate a small corpus in OUT (data/demo), offline, with four distinct sounds from known directions."""
    click.echo(f"{format_count(seldkit.demo(out, **arguments), 'new scene')} in {out}")


@click.command(cls=ApiCommand)
@options.sources
@click.option("-o", "--out", type=options.PATH, required=True, help="The directory to write the labels to.")
@options.format
@options.metadata_settings
@options.force
def locate(sources: list[Path], out: Path, **arguments: Any) -> None:
    """Measure the direction of events whose labels give only start, end and class, and write full labels."""
    located = seldkit.locate(sources, out, **arguments)
    for path in located.corrected:
        click.echo(f"Kept your corrections in {path}")
    click.echo(
        f"{format_count(located.events, 'event')} in {format_count(located.files, 'file')}, "
        f"{len(located.doubtful)} doubtful: {located.table}"
    )
    click.echo(f"Next: seld features {out / 'manifest.csv'}", err=True)


@click.command(cls=ApiCommand, function_name="cut_stereo")
@options.sources
@click.option("-o", "--out", type=options.PATH, required=True, help="The corpus directory to write.")
@click.option("--clips", type=int, required=True, help="The number of five-second clips to draw.")
@options.combine_options(options.seed, options.metadata_settings, options.force)
def stereo(sources: list[Path], out: Path, **arguments: Any) -> None:
    """Cut a stereo corpus from the FOA audio of SOURCES, by the rules of the DCASE 2025 task."""
    cut = seldkit.cut_stereo(sources, out, **arguments)
    click.echo(f"{format_count(cut.written, 'clip')} in {out}; {cut.skipped} more would have clipped.")


COMMANDS = [manifest, check, synth, demo, stereo, locate]
