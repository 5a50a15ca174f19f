"""Training a recipe from a cache."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from seld_data.cache import Cache
from seld_data.devices import validate_device_name
from seld_data.errors import format_count
from seld_data.features import Variant, add_companions, configure_feature
from seld_data.machine import get_rank_and_world_size, is_cli_process
from seld_data.run_references import build_run_reference, write_run_reference
from seld_data.settings import Settings, validate_choice
from seld_data.units import FORMATS
from seld_trainer.migrations.recipe_revisions import load_recipe_at_revision
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.runs.lookup import choose_run_directory, record_last_run
from seld_trainer.runs.record import Run, RunConflictError, open_run, read_stored_recipes
from seld_trainer.runs.results import hash_best_checkpoints, remove_all_results
from seld_trainer.runs.trusted_code import add_trusted_code, list_custom_classes, list_variant_config_files
from seld_trainer.train.channel_order import reject_permuted_channels
from seld_trainer.train.planning import adapt_recipe_to_init, open_cache_for_recipe, plan_run
from seldkit.arguments import DEFAULT_CACHE, StrPath, to_optional_path

log = logging.getLogger("seldkit")


def train(
    model: StrPath | Recipe,
    cache: StrPath = DEFAULT_CACHE,
    *,
    out: StrPath | None = None,
    format: str = "foa",
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    init: StrPath | None = None,
    settings: Settings | None = None,
    detector_weights: StrPath | None = None,
    resnet_weights: StrPath | None = None,
    tagger_weights: StrPath | None = None,
    device: str = "auto",
) -> Run:
    """Train a model, resume its training if it was stopped, or do nothing if it has finished.

    Under `torchrun`, the processes that make this call train the run together.

    Args:
        model: A built-in recipe's name, a .toml file, or the result of `load_recipe`.
        cache: The feature cache directory.
        out: The run directory. The default is runs/MODEL-FORMAT, numbered if that contains another experiment.
        format: The audio format to train on: "foa", "mic" or "stereo".
        steps: The number of optimizer steps, instead of the recipe's budget. 0 imports `init` without training.
        minutes: A time budget instead of the recipe's, including start-up and validation.
        seed: The seed of the initial weights, the clip order and the augmentation.
        init: A run, or an official checkpoint, with the initial weights.
        settings: Overrides of the recipe, such as {"batch": 8, "options.width": 24}.
        detector_weights: Selects the person boxes computed with this file, if the cache has several variants.
        resnet_weights: Selects the ResNet features computed with this file, if the cache has several variants.
        tagger_weights: Selects the `tagger` feature computed with this file, if the cache has several variants.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto", which is a CUDA GPU if there is one.

    Returns:
        The run. Its directory is `run.path`.
    """
    start_time = time.monotonic()
    format, device = validate_choice("format", format, FORMATS), validate_device_name(device)
    init_path = to_optional_path(init)
    if isinstance(model, Recipe):
        recipe = model
    else:
        recipe = load_recipe_at_revision(os.fspath(model), read_stored_recipes([Path(out)] if out else []))
    recipe = adapt_recipe_to_init(recipe, init_path)
    budget = {key: value for key, value in (("steps", steps), ("minutes", minutes)) if value is not None}
    recipe = recipe.apply_overrides((settings or {}) | budget)
    weights = {"detector_weights": detector_weights, "resnet_weights": resnet_weights, "tagger_weights": tagger_weights}
    opened = open_cache_for_recipe(recipe, Path(cache), format, resolve_weighted_variants(recipe, format, weights))
    run = plan_training(recipe, opened, to_optional_path(out), seed, init_path)
    while True:
        if get_rank_and_world_size()[0] == 0:
            record_last_run(run)
        try:
            return verify_and_train_run(run, opened, init_path, start_time, device)
        except RunConflictError:  # a job that started at the same time may have chosen the same directory
            if out or get_rank_and_world_size()[1] > 1 or (path := choose_run_directory(run)) == run.path:
                raise
            run = replace(run, path=path)


def resolve_weighted_variants(
    recipe: Recipe, format: str, weights_files: Mapping[str, StrPath | None]
) -> Sequence[Variant]:
    """The exact variants of the features that have a file in `weights_files`, which is keyed by parameter name."""
    if not any(weights_files.values()):
        return []
    from seld_pipeline.extractor import resolve_variant

    settings = recipe.get_required_feature_settings(format)
    features = [configure_feature(name, settings) for name in add_companions(recipe.get_features(format))]
    return [
        resolve_variant(f, settings, "zarr", Path(path))[0]
        for f in features
        if (path := weights_files.get(f.weights_option))
    ]


def plan_training(recipe: Recipe, cache: Cache, out: Path | None, seed: int, init: Path | None = None) -> Run:
    """`plan_run`, after computing any audio fingerprints that its leak checks need."""
    ensure_audio_fingerprints(cache)
    return plan_run(recipe, cache, out, seed, init)


def ensure_audio_fingerprints(cache: Cache) -> None:
    """Compute the missing fingerprints of labeled recordings, which a format 1 cache lacks and leak checks need."""
    labeled = [name for name, entry in cache.entries.items() if entry.labels and cache.get_source_digest(name, "audio")]
    if missing := [name for name in labeled if cache.get_source_digest(name, "audio") not in cache.audio_fingerprints]:
        if reachable := [name for name in missing if Path(cache.source(name, "audio")).is_file()]:
            from seld_pipeline.caching.migrations import add_missing_fingerprints

            add_missing_fingerprints(cache, reachable)
        if len(reachable) < len(missing):
            log.warning(
                f"{cache.root} has no audio fingerprint for {format_count(len(missing) - len(reachable), 'recording')}"
                ", so only exact copies are recognised. Repeat `seldkit.cache_features` where the corpus is."
            )


def verify_and_train_run(
    run: Run, cache: Cache, init: Path | None = None, start_time: float | None = None, device: str = "auto"
) -> Run:
    """Train a planned run, after checking the arrays that it reads against their checksums."""
    if not run.progress["finished"]:
        cache.verify(run.training + run.validation, list(run.variants))
        reject_permuted_channels(run, cache)
    if is_rank_zero := get_rank_and_world_size()[0] == 0:
        write_run_reference(cache.root, build_run_reference(cache, run.path, run.data, run.variants.values()))
    add_trusted_code(list_custom_classes(run) + list_variant_config_files(run.variants.values()))
    weights_hash = hash_best_checkpoints([run])
    from seld_trainer.process import handle_stop_signals, tune_process_for_torch
    from seld_trainer.train.fit import train_planned_run

    with ExitStack() as stack:
        stop = None
        if is_cli_process():
            tune_process_for_torch()
            stop = stack.enter_context(handle_stop_signals())
        try:
            train_planned_run(run, cache, init, start_time, stop, device)
        finally:
            if is_rank_zero and hash_best_checkpoints([run]) != weights_hash:
                remove_all_results(run)
    return open_run(run.path)
