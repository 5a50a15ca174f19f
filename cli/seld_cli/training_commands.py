"""Commands that train."""

from pathlib import Path
from typing import Any

import click

import seldkit
from seld_cli import options, printing
from seld_cli.binding import ApiCommand


@click.command(cls=ApiCommand)
@click.option("--model", required=True, help="A recipe (see `seld recipes`), or a custom .toml file.")
@options.cache
@click.option("--out", type=options.PATH, help="The run's directory.  [default: runs/MODEL-FORMAT]")
@options.format
@click.option("--steps", type=click.IntRange(0), help="Fit the schedule into this many steps. 0 uses --init as it is.")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), help="Or into this much time, validation included.")
@options.seed
@click.option("--init", type=options.PATH, help="Start from a run, or from an official checkpoint of 2022 to 2024.")
@options.make_settings_option(
    "Change the recipe: batch=32, swap=true, validation=test, options.dropout=0.1, vqt.hop=512."
)
@options.detector_weights
@options.resnet_weights
@options.tagger_weights
@options.device
def train(model: str, cache: Path, **arguments: Any) -> None:
    """Train a model from the cache, and print the run's directory.

    The best checkpoint is chosen on held-out training rooms. Repeating the command resumes a stopped run.
    For several GPUs, start it as `torchrun --nproc-per-node N -m seld_cli train ...`.
    """
    from seld_data.machine import get_rank_and_world_size

    run = seldkit.train(model, cache, **arguments)
    if get_rank_and_world_size()[0] == 0:
        click.echo(run.path)


@click.command(cls=ApiCommand, function_name="load_recipe")
@click.argument("model", required=False)
def recipes(model: str | None) -> None:
    """List the built-in models, or every setting of MODEL, each of which --set can change."""
    from seld_data.settings import flatten_settings
    from seld_data.units import FORMATS
    from seld_trainer.recipes.recipe import list_recipe_names, load_recipe

    if model:
        printing.print_table(list(flatten_settings(load_recipe(model).to_flat_dict()).items()))
    else:
        recipes = map(load_recipe, list_recipe_names())
        rows = [
            [r.name, *(",".join(r.get_features(f)) if r.get_audio_features(f) else "-" for f in FORMATS)]
            for r in recipes
        ]
        printing.print_table([["model", *FORMATS], *rows])


@click.command(cls=ApiCommand, function_name="run_sweep")
@click.argument("file", type=options.PATH)
@click.option("--slurm", is_flag=True, help="Submit Slurm jobs instead of running here.")
@click.option("--dry-run", is_flag=True, help="Show what is unfinished; with --slurm, write the job scripts too.")
@click.option("--table", "only_table", is_flag=True, help="Only write the table, from the runs that have finished.")
@click.option("--step", metavar="KIND:N", help="Run one step, such as features:0 or train:3. The job scripts use this.")
@click.option("--device", metavar="NAME", help="cpu, cuda, cuda:N, mps or auto, instead of the file's device.")
@options.workers
@options.force
def sweep(file: Path, slurm: bool, dry_run: bool, step: str | None, **arguments: Any) -> None:
    """Run the experiments in FILE: features, training and scoring, then a table over seeds.

    FILE is TOML; see manifests/ for examples. Repeating the command does only what is unfinished.
    """
    from dataclasses import replace

    from seld_data.machine import get_rank_and_world_size
    from seldkit.sweep import SweepIncompleteError, read_sweep, slurm_jobs, steps

    config = replace(read_sweep(file, arguments["device"]), force=arguments["force"], workers=arguments["workers"])
    if get_rank_and_world_size()[1] > 1 and not step:
        raise click.ClickException(
            f"A sweep starts torchrun itself. Put `processes = N` in {file}, and run it without torchrun."
        )
    if step:
        steps.run_sweep_step(config, step)
    elif slurm:
        click.echo(slurm_jobs.submit_sweep_to_slurm(config, dry_run))
    elif dry_run:
        names = [config.trials[index].name for index in steps.find_unfinished_trials(config)[1]]
        click.echo("\n".join(names) or "Nothing is unfinished.")
    else:
        try:
            click.echo(f"{seldkit.run_sweep(file, **arguments)!r}\n\n{config.out / 'table.csv'}")
        except SweepIncompleteError as error:
            click.echo(repr(error.table))
            raise click.ClickException(str(error)) from None


COMMANDS = [train, recipes, sweep]
