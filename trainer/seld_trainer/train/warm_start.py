"""Initializing a model from other weights.

The head consists of the tensors whose shape depends on the classes or on distance. Where the network declares them in
`classifier_head`, rows are copied by class name. Without `init_modules`, every other tensor must have the same shape.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from seld_data.corpus.classes import map_class_indices
from seld_data.errors import SeldError, format_truncated_list
from seld_trainer.migrations.checkpoints import migrate_state_dict
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.train.freezing import matches_module_pattern, validate_module_patterns, view_head_by_class
from seld_trainer.train.initial_weights import InitialWeights

log = logging.getLogger("seldkit")
OFFICIAL_ADVICE = 'Official weights of 2022 need `model="seldnet"`, and those of 2023 and 2024 `model="seldnet-attn"`.'


def load_initial_weights(model: SeldModel, recipe: Recipe, weights: InitialWeights) -> bool:
    """Load the weights, and a run's input statistics. Returns False if a head that depends on classes is not copied."""
    format, audio, path = model.config.format, model.config.list_features("audio"), weights.path
    stored_audio = weights.record.get("recipe", {}).get(weights.record.get("format"), audio)
    if stored_audio != audio and sorted(stored_audio) == sorted(audio):
        raise SeldError(
            f"{path} was trained on the same features in another order. "
            f"Use `settings={ ({format: ','.join(stored_audio)})!r}`."
        )
    stored, current = migrate_state_dict(weights.state, model.network), model.state_dict()
    stored.pop("thresholds", None)
    indices = map_class_indices(weights.classes, model.config.classes)
    has_same_classes = indices == list(range(model.shapes.classes))

    shared = stored.keys() & current.keys()
    resized = {key for key in shared if stored[key].shape != current[key].shape}
    class_keys = _find_resized_keys(model, classes=[*model.config.classes, ""]) if not has_same_classes else set()
    distance_keys = _find_resized_keys(model, distance=not model.config.distance) if resized else set()
    head_keys = (shared & class_keys) | (resized & distance_keys)
    required = {key for key in current if key.startswith("network.") and "num_batches" not in key}
    unexpected = {key for key in stored.keys() - current.keys() if not key.startswith("output_format.")}
    if patterns := recipe.fine_tuning.init_modules:
        validate_module_patterns(model, "init_modules", patterns)
        selected = {key for key in current if "." in key and any(matches_module_pattern(key, p) for p in patterns)}
        if stored_audio == audio:
            selected |= {key for key in current if "." not in key}  # the input statistics
    elif mismatched := (required - model.get_optional_state_keys() - shared) | unexpected | (resized - head_keys):
        raise SeldError(
            f"{path} does not fit {recipe.name} for {format}: they differ in "
            f"{format_truncated_list(sorted(mismatched), 3)}. {OFFICIAL_ADVICE} "
            'To load only the tensors that fit, use `settings={"init_modules": "*"}`.'
        )
    else:
        selected = shared

    loaded = (selected & shared) - resized - head_keys
    model.load_state_dict({key: stored[key] for key in loaded}, strict=False)
    copied = {key for key in selected & head_keys if _copy_matching_class_rows(model, key, stored[key], indices)}
    is_head_complete = class_keys & shared <= copied
    if patterns:
        if not required & (loaded | copied):
            raise SeldError(f"No tensor of {path} has the name and shape of one that init_modules selects.")
        reasons = {"Loaded": loaded, "Loaded by class name": copied, "Not selected": required - selected}
        reasons |= {"Not in the checkpoint": required - shared, "Other shape or classes": required}
        statuses = {key: next(name for name, keys in reasons.items() if key in keys) for key in sorted(required)}
        statuses |= {key: "Only in the checkpoint" for key in sorted(unexpected) if "." in key}
        log.info(f"Loaded {len(required & (loaded | copied))} of {len(required)} tensors from {path}.")
        _log_module_load_statuses(statuses)
    elif not is_head_complete:
        cause = "has other classes or outputs than this run" if indices else "does not record its classes"
        advice = "" if model.get_classifier_axes() else f" To keep it, declare classifier_head in {recipe.network}."
        log.warning(f"{path} {cause}, so the output layer is reinitialized.{advice}")
    elif copied:
        match_count = sum(index >= 0 for index in indices)
        log.info(f"The output layer takes {match_count} of its {model.shapes.classes} classes from {path}.")
    return is_head_complete


def load_thresholds(model: SeldModel, recipe: Recipe, weights: InitialWeights, classes: Sequence[str]) -> None:
    """Copy the tuned thresholds of `classes`, unless the recipe changes `threshold`."""
    stored_threshold = weights.record.get("recipe", {}).get("threshold")
    if "thresholds" in weights.state and stored_threshold == recipe.inference.threshold:
        for stored_index, index in enumerate(map_class_indices(weights.classes, model.config.classes)):
            if index >= 0 and model.config.classes[index] in classes:
                model.thresholds[index] = weights.state["thresholds"][stored_index]


def _log_module_load_statuses(statuses: Mapping[str, str]) -> None:
    """Log a line for each status, with the largest modules whose tensors all have it."""
    by_module: dict[str, set[str]] = defaultdict(set)
    modules: dict[str, dict[str, None]] = defaultdict(dict)
    for key, status in statuses.items():
        for name in _list_module_path_prefixes(key):
            by_module[name].add(status)
    for key, status in statuses.items():
        modules[status][next(name for name in _list_module_path_prefixes(key) if len(by_module[name]) == 1)] = None
    for status, names in sorted(modules.items()):
        log.info(f"  {status}: {format_truncated_list(names, 20)}")


def _list_module_path_prefixes(key: str) -> list[str]:
    """For "network.a.b", return ["a", "a.b"]."""
    parts = key.removeprefix("network.").split(".")
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def _find_resized_keys(model: SeldModel, **changes: Any) -> set[str]:
    """Return the state-dict keys whose shape would differ under these changes to the model's configuration."""
    current, changed = model.state_dict(), SeldModel(replace(model.config, **changes)).state_dict()
    keys = current.keys() & changed.keys() - {"thresholds"}
    return {key for key in keys if not nn.parameter.is_lazy(changed[key]) and changed[key].shape != current[key].shape}


def _copy_matching_class_rows(model: SeldModel, key: str, stored: Tensor, indices: Sequence[int]) -> bool:
    """Copy the axes that both heads have, from class `i` to `indices[i]`. Returns False if nothing can be copied."""
    axes, current = model.get_classifier_axes().get(key), model.state_dict()[key]
    if axes is None:
        return False
    destination = view_head_by_class(current, axes, model.shapes.classes, model.shapes.tracks)
    source = view_head_by_class(stored, axes, len(indices), model.shapes.tracks)
    if destination is None or source is None or destination.shape[2:] != source.shape[2:]:
        return False
    fewer_axes, more_axes = sorted([destination.shape[1], source.shape[1]])
    matches = [(index, stored_index) for stored_index, index in enumerate(indices) if index >= 0]
    if more_axes - fewer_axes > 1 or not matches:  # only the distance axis may be added or removed
        return False
    for index, stored_index in matches if "class" in axes else [(0, 0)]:
        destination[index, :fewer_axes] = source[stored_index, :fewer_axes]
    return True
