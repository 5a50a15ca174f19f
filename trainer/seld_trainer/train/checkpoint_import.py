"""Importing weights without training, for `init` with `steps=0`. Every layer must match."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from seld_data.cache import Cache
from seld_data.corpus.classes import normalize_class_name
from seld_data.errors import SeldError, format_count, format_truncated_list
from seld_trainer.migrations.checkpoints import migrate_state_dict
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.runs.record import Run
from seld_trainer.train.checkpoints import save_checkpoint, save_progress
from seld_trainer.train.class_plan import inherit_learned_classes
from seld_trainer.train.initial_weights import InitialWeights
from seld_trainer.train.warm_start import OFFICIAL_ADVICE, load_initial_weights, load_thresholds

log = logging.getLogger("seldkit")


def plan_weight_import(run: Run, cache: Cache, weights: InitialWeights) -> Run:
    """Return `run` with the classes and the distance output of the weights, or raise SeldError if they do not fit."""
    recipe, path, classes = run.recipe, weights.path, weights.classes
    if not classes:
        raise SeldError(f"{path} does not name its classes. Train its output layer with `steps=...` above 0.")
    if sorted(map(normalize_class_name, classes)) == sorted(map(normalize_class_name, cache.classes)):
        classes = list(cache.classes)
    for key in ("standardise", cache.format):
        if (stored := weights.record.get("recipe", {}).get(key)) not in (None, recipe.to_flat_dict()[key]):
            raise SeldError(f"{path} was trained with {key} = {stored}. Use its recipe, or set that value.")
    for distance in {"on": [True], "off": [False], "auto": [False, True]}[recipe.distance]:
        with torch.random.fork_rng([]):
            model = SeldModel(ModelConfig.from_recipe(recipe, cache.format, classes, distance, cache.get_variant))
        if _get_layer_shapes(model.state_dict()) == _get_layer_shapes(migrate_state_dict(weights.state, model.network)):
            return inherit_learned_classes(replace(run, classes=classes, distance=distance), weights)
    raise SeldError(
        f"{path} does not fit {recipe.name} for {cache.format} with distance={recipe.distance}. Give the recipe and "
        f"settings that it was trained with. {OFFICIAL_ADVICE}"
    )


def _get_layer_shapes(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {key: values.shape for key, values in state.items() if "." in key and "num_batches" not in key}


def import_weights(model: SeldModel, recipe: Recipe, weights: InitialWeights) -> None:
    """Like `load_initial_weights`, but also load a run's tuned thresholds."""
    if not load_initial_weights(model, recipe, weights):
        raise SeldError(
            f"The classes of {weights.path} cannot be reordered to match this cache. List them as its run does."
        )
    load_thresholds(model, recipe, weights, model.config.classes)


def save_imported_run(run: Run, cache: Cache, model: SeldModel, init: Path | None) -> None:
    """Save the model as the run's best checkpoint, and record the origin of its input statistics."""
    statistics = f"those stored in {init}" if run.recipe.inputs.standardise else "not needed by this recipe"
    if run.training:
        kind = "training" if cache.split("train") else "unlabelled"
        audio = model.layout.audio[0]
        seconds = sum(cache.rows(name, audio) for name in run.training) / cache.get_variant(audio).rate
        statistics = (
            f"estimated from {format_count(len(run.training), f'{kind} recording')} "
            f"of {format_truncated_list(cache.sources)} "
            f"({seconds:,.0f} s; they are valid only for similar audio, and more of it gives a better estimate)"
        )
    log.info(
        f"{run.path} holds the weights of {init}, with no further training. Its input statistics are {statistics}."
    )
    save_checkpoint(run, run.best, {"state_dict": model.state_dict(), "step": 0})
    save_progress(run, [], finished=True, statistics=statistics)
