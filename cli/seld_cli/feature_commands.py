"""Commands that fill and maintain the cache."""

import json
import re
from pathlib import Path
from typing import Any

import click

import seldkit
from seld_cli import options, printing
from seld_cli.binding import ApiCommand
from seld_data.errors import format_count
from seldkit.arguments import STORES


def _parse_shard(_: click.Context, __: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter("give I/N with I from 0 to N-1, such as 0/4.")
    return int(match[1]), int(match[2])


def _parse_names(_: click.Context, __: click.Parameter, text: str | None) -> list[str]:
    return [name if ":" in name else name.lower() for name in map(str.strip, (text or "").split(",")) if name]


@click.command(cls=ApiCommand, function_name="cache_features")
@options.sources
@options.cache
@options.format
@click.option(
    "--features", metavar="A,B", callback=_parse_names, help="Such as mel,iv or module:Class; see docs/features.md."
)
@click.option("--model", help="Cache what this recipe needs.  [default: the features of both papers]")
@click.option("--without", metavar="A,B", callback=_parse_names, help="Exclude these, such as video or vqt,resnet18.")
@options.api_option("--store", type=click.Choice(STORES, case_sensitive=False), help="The file format of the arrays.")
@options.workers
@options.scheduler
@click.option("--slurm", is_flag=True, help="Start the workers as Slurm jobs; --workers is then the job limit.")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="With --slurm: such as --sbatch=--partition=cpu.")
@options.api_option("--listen", metavar="HOST", help="With --slurm: where other nodes reach this one.")
@options.api_option(
    "--wait", type=click.FloatRange(0), metavar="MINUTES", help="The timeout for a cluster with no worker."
)
@click.option(
    "--shard", default="0/1", metavar="I/N", callback=_parse_shard, help="Compute only shard I of N, counted from 0."
)
@options.api_option("--device", metavar="NAME", help="cpu, cuda, cuda:N, or auto for video on any GPU.")
@click.option("--video-fps", type=float, help="Video rows per second.  [default: 10]")
@options.detector_weights
@options.resnet_weights
@options.tagger_weights
@options.make_settings_option(
    "Such as vqt.hop=512, mel.bands=128, audio.order=fuma, resnet18.views=16, yolox.config=FILE."
)
@click.option("--force", is_flag=True, help="Let the cache stop listing the corpus that it lists now.")
@options.as_json
def features(
    sources: list[Path], cache: Path, settings: dict[str, Any], video_fps: float | None, as_json: bool, **arguments: Any
) -> None:
    """Cache the features and labels of SOURCES, which are corpus directories or manifests.

    Only what is missing or changed is computed. The exit status is 1 if any recording failed.
    """
    from seldkit.caching import CachingFailed

    slurm, sbatch = arguments.pop("slurm"), arguments.pop("sbatch")
    if video_fps is not None:
        settings["video.fps"] = video_fps
    try:
        outcome = seldkit.cache_features(
            sources, cache, settings=settings, sbatch=sbatch if slurm else None, **arguments
        )
    except CachingFailed as failure:
        outcome = failure.outcome
    for message in outcome.messages:
        printing.print_message(f"Error: {message}", err=True)
    click.echo(json.dumps(outcome.counts) if as_json else f"{cache}: {outcome.summary}")
    if outcome.failures:
        raise SystemExit(1)


@click.group("cache")
def cache_group() -> None:
    """Inspect, verify and prune a feature cache."""


cache_arguments = options.combine_options(click.argument("directory", type=options.PATH, required=False), options.cache)


@cache_group.command()
@cache_arguments
def info(directory: Path | None, cache: Path) -> None:
    """Show the corpus and the variants of each feature in the cache."""
    from seld_pipeline.caching.maintenance import list_variant_usage, open_all_formats

    for opened in open_all_formats(directory or cache):
        recordings = format_count(len(opened.recordings), "recording")
        click.echo(f"{opened.format}: {recordings} of {', '.join(opened.sources)}")
        stated = ((r.source, r.metadata) for r in opened.entries.values() if r.metadata.known_fields)
        for source, metadata in dict.fromkeys(stated):
            click.echo(f"{source}: " + ", ".join(f"{name}={value}" for name, value in metadata.known_fields.items()))
        rows: list[list[object]] = [["feature", "recordings", "MB", "store", "settings"]]
        for usage in list_variant_usage(opened):
            settings = " ".join(f"{key}={value}" for key, value in usage.variant.settings.items() if value != "")
            size = f"{usage.size / 1e6:.1f}"
            rows.append([usage.variant.name, f"{usage.cached}/{usage.expected}", size, usage.variant.store, settings])
        printing.print_table(rows)


@cache_group.command(cls=ApiCommand, function_name="verify_cache")
@cache_arguments
@click.option("--repair", is_flag=True, help="Delete damaged arrays, so that `seld features` recomputes them.")
def verify(directory: Path | None, cache: Path, repair: bool) -> None:
    """Read every array against its checksum. The exit status is 1 if any is damaged or missing."""
    result = seldkit.verify_cache(directory or cache, repair=repair)
    for path, reason in result.damaged.items():
        printing.print_message(f"{path}: {reason}")
    for description in result.missing:
        printing.print_message(description)
    click.echo(f"{format_count(result.array_count, 'array')} read, {len(result.damaged)} damaged.")
    if result.damaged and not repair:
        raise click.ClickException("Run this again with --repair, then repeat `seld features`.")
    if result.missing:
        raise click.ClickException("Repeat `seld features` to compute the missing arrays.")


@cache_group.command(cls=ApiCommand, function_name="prune_cache")
@cache_arguments
@click.option(
    "--old-variants", is_flag=True, help="Also drop every variant but each feature's most recently requested."
)
@click.option("--drop", metavar="A,B", callback=_parse_names, help="Also drop these features, such as video or vqt.")
@click.option("--yes", "delete", is_flag=True, help="Delete. Without this, only list the items.")
def prune(directory: Path | None, cache: Path, old_variants: bool, drop: list[str], delete: bool) -> None:
    """Remove arrays that neither the corpus nor a known run needs, and the temporary files of killed jobs."""
    sizes = seldkit.prune_cache(directory or cache, old_variants=old_variants, drop=drop, delete=delete)
    for path in sizes:
        click.echo(path)
    total = f"{format_count(len(sizes), 'item')}, {sum(sizes.values()) / 1e6:.1f} MB"
    click.echo(f"Deleted {total}." if delete else f"Would delete {total}. Add --yes to do it.")


COMMANDS = [features, cache_group]
