"""The steps of a sweep. Each is idempotent and skips finished work."""

import logging
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from seld_data.cache import Cache
from seld_data.cache.opening import has_same_recordings
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError, StoppedError
from seld_data.features import DEFAULTS, find_feature
from seld_data.features.registry import get_settings_prefix
from seld_data.machine import get_rank_and_world_size
from seld_data.settings import Settings
from seld_pipeline.caching.request import CacheRequest
from seld_pipeline.caching.stage import cache_features
from seld_pipeline.executor import Executor
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.runs.evaluation import Evaluation
from seld_trainer.runs.record import open_run
from seld_trainer.runs.trusted_code import add_trusted_code, is_custom_class
from seld_trainer.scoring.scores import Scores
from seld_trainer.train.planning import open_cache_for_recipe
from seldkit.scoring import create_evaluation
from seldkit.sweep.launching import needs_torchrun_launch, run_trial_under_torchrun
from seldkit.sweep.plan import Sweep, Trial
from seldkit.training import plan_training, resolve_weighted_variants, verify_and_train_run

log = logging.getLogger("seldkit")


def _get_all_feature_settings(recipe: Recipe, format: str) -> Settings:
    """Every setting of the recipe's features. An omitted setting takes its default, never another system's value."""
    video = {key: DEFAULTS[key] for key in DEFAULTS if key.startswith("video.") and recipe.inputs.visual}
    features = {name: find_feature(name, format) for name in recipe.get_features(format)}
    defaults = {
        f"{get_settings_prefix(name)}.{key}": value for name, f in features.items() for key, value in f.defaults.items()
    }
    return video | defaults | recipe.get_required_feature_settings(format)


def _get_weights_files(sweep: Sweep) -> dict[str, Path | None]:
    keys = "detector_weights", "resnet_weights", "tagger_weights"
    return {key: Path(file) if (file := sweep.table[key]) else None for key in keys}


def _build_cache_requests(sweep: Sweep, shard: tuple[int, int]) -> list[tuple[str, CacheRequest]]:
    """For each corpus, as few requests as cover all its trials, so that features share their reading and STFT."""
    groups: dict[tuple[str, str], list[tuple[list[str], Settings]]] = defaultdict(list)
    for trial in sweep.trials:
        if trial.recipe:
            required = _get_all_feature_settings(trial.recipe, trial.format)
            candidates = groups[trial.corpus, trial.format]
            for names, settings in candidates:  # noqa: B007
                if settings | required == required | settings:  # no key has conflicting values
                    break
            else:
                candidates.append((names := [], settings := {}))
            names += [name for name in trial.recipe.get_features(trial.format) if name not in names]
            settings |= required
    return [
        (corpus, CacheRequest(format, names, settings, sweep.table["store"], _get_weights_files(sweep), shard))
        for (corpus, format), candidates in groups.items()
        for names, settings in candidates
    ]


def cache_feature_shard(sweep: Sweep, shard: tuple[int, int] = (0, 1)) -> None:
    messages, executor = [], Executor(sweep.workers)
    for corpus, request in _build_cache_requests(sweep, shard):
        sources = sweep.table["corpora"][corpus]
        # Features are never computed on Apple's GPU.
        request = replace(request, device={"cuda": "auto", "mps": "cpu"}.get(sweep.device, sweep.device))
        messages += cache_features(sources, sweep.cache_paths[corpus], request, executor, sweep.force).messages
    if messages:
        raise SeldError("\n".join(dict.fromkeys(messages)))


def _open_trial_cache(sweep: Sweep, trial: Trial) -> Cache:
    """The trial's cache, set to its exact variants. It must list the corpus that the sweep names."""
    assert trial.recipe
    exact = trial.recipe.apply_overrides(_get_all_feature_settings(trial.recipe, trial.format))
    variants = resolve_weighted_variants(exact, trial.format, _get_weights_files(sweep))
    cache = open_cache_for_recipe(exact, sweep.cache_paths[trial.corpus], trial.format, variants)
    sources = [os.path.abspath(source) for source in sweep.table["corpora"][trial.corpus]]
    if sources != cache.sources and not has_same_recordings(load_corpus(sources, trial.format), cache.index.listed):
        raise SeldError(f"{cache.root} does not list the corpus {trial.corpus} yet. Repeat the sweep to cache it.")
    return cache


def create_trial_evaluation(sweep: Sweep, trial: Trial) -> Evaluation:
    """The trial's run, or its ensemble, ready to be scored."""
    runs = [sweep.out / trial.get_run_directory(system) for system in trial.members or [trial.system]]
    out = None if trial.recipe else sweep.out / trial.name
    split, cache = sweep.table["split"], sweep.cache_paths[trial.corpus]
    return create_evaluation(runs, split, trial.settings, cache, force=sweep.force, out=out, device=sweep.device)


def score_trial(sweep: Sweep, trial: Trial) -> Scores:
    """Score a trained trial. The code that the sweep's recipes reference is trusted, as it is when they train."""
    for recipe in (other.recipe for other in sweep.trials if other.system in (trial.members or [trial.system])):
        references = recipe.list_class_references(trial.format) if recipe else []
        add_trusted_code(filter(is_custom_class, references))
    return create_trial_evaluation(sweep, trial).compute_scores(sweep.table["metrics"])


def is_trial_trained(sweep: Sweep, trial: Trial) -> bool:
    """Whether the trial has finished training with its current settings, code and data."""
    if trial.recipe is None:
        members = {*map(trial.get_run_directory, trial.members)}
        return all(is_trial_trained(sweep, other) for other in sweep.trials if other.name in members)
    try:
        run = open_run(sweep.out / trial.name)
        return run.progress["finished"] and not run.list_differences(
            plan_training(trial.recipe, _open_trial_cache(sweep, trial), run.path, trial.seed, trial.init)
        )
    except SeldError:
        return False


def restore_missing_caches(sweep: Sweep) -> None:
    """Cache the features again if a trained trial has no usable cache, without which its scores cannot be checked."""
    try:
        for trial in sweep.trials:
            if trial.recipe and (sweep.out / trial.name / "best.pt").is_file():
                _open_trial_cache(sweep, trial)
    except SeldError:
        log.info(f"Checking the results of {sweep.file} against its corpora needs their features.")
        cache_feature_shard(sweep)


def _has_current_scores(sweep: Sweep, trial: Trial) -> bool:
    try:
        year = sweep.table["metrics"]
        return is_trial_trained(sweep, trial) and create_trial_evaluation(sweep, trial).is_current(year)
    except SeldError:
        return False


def find_unfinished_trials(sweep: Sweep) -> tuple[bool, list[int]]:
    """Whether features are needed first, and the indices of the trials that lack current scores."""
    pending = [index for index, trial in enumerate(sweep.trials) if not _has_current_scores(sweep, trial)]
    return not all(_has_cached_features(sweep, sweep.trials[index]) for index in pending), pending


def _has_cached_features(sweep: Sweep, trial: Trial) -> bool:
    try:
        if trial.recipe:
            cache = _open_trial_cache(sweep, trial)
            cache.require_arrays(cache.recordings, [*trial.recipe.get_features(trial.format), "labels"])
    except SeldError:
        return False
    return True


def run_trial(sweep: Sweep, trial: Trial) -> None:
    """Train or resume the trial, and score it."""
    if trial.recipe and needs_torchrun_launch(sweep):
        run_trial_under_torchrun(sweep, trial)
        return
    if trial.recipe:
        cache = _open_trial_cache(sweep, trial)
        run = plan_training(trial.recipe, cache, sweep.out / trial.name, trial.seed, trial.init)
        verify_and_train_run(run, cache, trial.init, device=sweep.device)
    if get_rank_and_world_size()[0] == 0:
        score_trial(sweep, trial)


def run_sweep_step(sweep: Sweep, step: str) -> None:
    match = re.fullmatch(r"(features|train):(\d+)", step)
    shards = sweep.table["slurm"]["shards"]
    if not match or int(match[2]) >= (shards if match[1] == "features" else len(sweep.trials)):
        raise SeldError(
            f"The steps are features:0 to features:{shards - 1} and train:0 to train:{len(sweep.trials) - 1}."
        )
    if match[1] == "features":
        cache_feature_shard(sweep, (int(match[2]), shards))
    else:
        run_trial(sweep, sweep.trials[int(match[2])])


def run_sweep_locally(sweep: Sweep) -> list[str]:
    """Run every unfinished trial, continuing after failures. Return the names of the failed trials."""
    failed = []
    try:
        cache_feature_shard(sweep)
    except SeldError as error:
        log.error(f"Error: {error}")
    for index in find_unfinished_trials(sweep)[1]:
        trial = sweep.trials[index]
        try:
            if trial.recipe:  # ensembles are scored for the table, after their members are trained
                log.info(f"== {trial.name}")
                run_trial(sweep, trial)
        except StoppedError:
            raise
        except SeldError as error:
            log.error(f"Error: {error}")
            failed.append(trial.name)
    return failed
