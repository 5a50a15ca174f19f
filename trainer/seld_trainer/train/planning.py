"""Validates a training request and builds its run record, without writing anything."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seld_data.cache import Cache, open_cache
from seld_data.cache.reader import NotCachedError
from seld_data.errors import SeldError
from seld_data.features import Variant, add_companions
from seld_data.provenance import hash_file_xxh3
from seld_trainer.migrations.recipe_revisions import adapt_recipe_to_checkpoint
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.runs.leaks import TrainingHistory, reject_weights_trained_on_test
from seld_trainer.runs.lookup import choose_run_directory
from seld_trainer.runs.record import Run, get_software_versions, list_audio_read_settings
from seld_trainer.runs.splits import choose_statistics_recordings, choose_train_and_validation
from seld_trainer.runs.trusted_code import hash_current_code
from seld_trainer.train.class_plan import plan_run_classes
from seld_trainer.train.initial_weights import read_initial_weights


def open_cache_for_recipe(
    recipe: Recipe, root: Path | str, format: str, exact_variants: Sequence[Variant] = ()
) -> Cache:
    """Open the cache with the recipe's variants selected. `exact_variants` variants take precedence."""
    recipe.validate_settings(format)
    try:
        cache = open_cache(root, format, recipe.get_required_feature_settings(format))
    except SeldError as error:
        if (Path(root) / format / "index.json").exists():
            raise
        make = "make features DATA=DIR" if format == "foa" else f"make features DATA=DIR FORMAT={format}"
        raise SeldError(f"{error} For this model, add `model={recipe.name!r}`, or run `{make}`.") from None
    cached = {variant.key: variant for variant in cache.list_variants()}
    for variant in exact_variants:
        cache.select_variant(cached.get(variant.key, variant))
    for name in recipe.get_features(format):
        try:
            cache.get_variant(name)
        except NotCachedError as error:
            command = cache.format_caching_command(*recipe.get_features(format))
            raise SeldError(f"{recipe.name} needs {name}, which {error.cause}. Run: {command}") from None
    return cache


def plan_run(recipe: Recipe, cache: Cache, out: Path | None, seed: int, init: Path | None = None) -> Run:
    """Build the record of the run that this request would create."""
    weights = read_initial_weights(init) if init else None
    history = weights.history if weights else TrainingHistory()
    reject_weights_trained_on_test(history, cache, init)
    names = add_companions([*recipe.get_features(cache.format), "labels"])
    if recipe.fine_tuning.init_modules and not (weights and recipe.training.has_budget):
        raise SeldError("init_modules needs initial weights, `init=...`, and epochs, steps or minutes above 0.")
    if recipe.training.has_budget:
        training, validation = choose_train_and_validation(cache, recipe, history)
        cache.require_arrays(training + validation, names)
    elif weights:  # import the weights unchanged; recordings that supply input statistics count as training data
        recipe = recipe.apply_overrides({"validation": "none"})
        needs_statistics = recipe.inputs.standardise and "mean" not in weights.state
        training, validation = choose_statistics_recordings(cache, recipe) if needs_statistics else [], []
    else:
        raise SeldError(
            f"The recipe {recipe.name} needs epochs, steps or minutes above 0, or `init=...` to import weights."
        )
    chosen_on_test = recipe.validation.mode == "test"
    run = Run(
        path=Path(),
        recipe=recipe,
        format=cache.format,
        seed=seed,
        classes=list(cache.classes),
        distance=False,
        cache=str(cache.root),
        variants={name: cache.get_variant(name) for name in names},
        training=training,
        validation=validation,
        data=cache.hash_array_keys(training, names) + cache.hash_array_keys(validation, names),
        lineage=history.extend_lineage(cache, training if chosen_on_test else training + validation, chosen_on_test),
        init=hash_file_xxh3(weights.path) if weights else "",
        readings=list_audio_read_settings(cache, training),
        software=get_software_versions(),
    )
    if weights and not recipe.training.has_budget:
        from seld_trainer.train.checkpoint_import import plan_weight_import  # imports torch

        run = plan_weight_import(run, cache, weights)
    else:
        run = plan_run_classes(run, cache, weights)
    run = replace(run, code=hash_current_code(run), fingerprints=history.collect_fingerprints(run.lineage, cache))
    return replace(run, path=out or choose_run_directory(run))


def adapt_recipe_to_init(recipe: Recipe, init: Path | None) -> Recipe:
    """Restore the network options and input settings of initial weights from an earlier revision of the recipe."""
    source = read_initial_weights(init).run if init else None
    return adapt_recipe_to_checkpoint(recipe, source.recipe) if source else recipe
