"""Determines the classes of a run, and what its labels and initial weights provide for each."""

from dataclasses import replace

import numpy as np

from seld_data.cache import Cache
from seld_data.corpus.classes import has_class_names, has_placeholder_names, make_placeholder_names, map_class_indices
from seld_data.errors import SeldError
from seld_trainer.runs.record import Run
from seld_trainer.train.initial_weights import InitialWeights


def plan_run_classes(run: Run, cache: Cache, weights: InitialWeights | None) -> Run:
    """Return `run` with its class lists and `distance` set. The cache's classes come first, and keep their indices."""
    classes = list(cache.classes if has_class_names(cache.index.listed) else make_placeholder_names(len(cache.classes)))
    labeled, with_distance, frozen = set(), set(), set()
    for events in map(cache.labels, run.training):
        labeled |= {classes[index] for index in np.unique(events.label)}
        with_distance |= {classes[index] for index in np.unique(events.label[np.isfinite(events.distance)])}
    if run.recipe.distance == "on" and not with_distance:
        raise SeldError("distance=on, but no training label has a distance.")
    if weights and _should_keep_initial_classes(run, cache, classes, weights):
        if not has_placeholder_names(classes):
            learned = weights.find_learned_classes(weights.classes)
            pairs = zip(weights.classes, map_class_indices(weights.classes, classes), strict=True)
            classes += [name for name, index in pairs if index < 0 and name in learned]
        frozen = weights.find_learned_classes(classes) - labeled
        with_distance |= frozen & weights.find_learned_classes(classes, distance=True)
    run = replace(
        run,
        classes=classes,
        distance=run.recipe.distance != "off" and bool(with_distance),
        frozen_classes=[name for name in classes if name in frozen],
    )
    return _record_unlearned_classes(run, labeled | frozen, with_distance)


def inherit_learned_classes(run: Run, weights: InitialWeights) -> Run:
    """Return the record that describes `run` before its first step."""
    learned, with_distance = (weights.find_learned_classes(run.classes, distance) for distance in (False, True))
    return _record_unlearned_classes(run, learned, with_distance)


def _record_unlearned_classes(run: Run, learned: set[str], with_distance: set[str]) -> Run:
    return replace(
        run,
        unlearned_classes=[name for name in run.classes if name not in learned],
        classes_without_distance=[name for name in run.classes if run.distance and name not in with_distance],
    )


def _should_keep_initial_classes(run: Run, cache: Cache, classes: list[str], weights: InitialWeights) -> bool:
    """Whether the weights detect their classes in this run's input, and could forget some of them."""
    settings, source = run.recipe.fine_tuning, weights.run
    if not settings.keep_classes or settings.init_modules or weights.record.get("format", run.format) != run.format:
        return False
    if source and not source.init and "unlearned_classes" not in weights.record:
        # An older record does not list its unlearned classes. If all its audio is used again, none can be forgotten.
        digests = {cache.get_source_digest(recording, "audio") for recording in run.training + run.validation}
        if digests >= {*source.lineage.audio}:
            return False
    return has_placeholder_names(classes) == has_placeholder_names(weights.classes)
