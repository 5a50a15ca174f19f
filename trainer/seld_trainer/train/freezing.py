"""Frozen modules and classes, and per-module learning rates.

A pattern, such as "gru" or "blocks.[01]", matches a submodule or parameter of the network and everything within it.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from seld_data.errors import SeldError, format_truncated_list
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.recipes.sections import FineTuningSettings


def matches_module_pattern(key: str, pattern: str) -> bool:
    """Whether `pattern` matches `key`, which is a key of a `SeldModel` state dict."""
    return fnmatchcase(f"{key.removeprefix('network.')}.", f"{pattern}.*")


def validate_module_patterns(model: SeldModel, setting: str, patterns: Iterable[str]) -> None:
    keys = [key for key in model.state_dict() if "." in key]
    for pattern in patterns:
        if not any(matches_module_pattern(key, pattern) for key in keys):
            modules = dict.fromkeys(key.removeprefix("network.").partition(".")[0] for key in keys)
            raise SeldError(f"{setting}: {pattern!r} matches no module. The network has {', '.join(modules)}.")


def get_learning_rate_scale(key: str, settings: FineTuningSettings) -> float:
    """Return the factor on the learning rate of a state-dict key, which is 0 if it is frozen."""
    scales = settings.rate_scale | dict.fromkeys(settings.freeze, 0.0)
    matches = [pattern for pattern in scales if matches_module_pattern(key, pattern)]
    return scales[max(sorted(matches), key=len)] if matches else 1.0


def freeze_modules(model: SeldModel, settings: FineTuningSettings, frozen_classes: Sequence[str] = ()) -> None:
    """Freeze parameters and normalization statistics. With `frozen_classes`, only per-class rows stay trainable."""
    validate_module_patterns(model, "freeze", settings.freeze)
    validate_module_patterns(model, "rate_scale", settings.rate_scale)
    class_keys = {key for key, axes in model.get_classifier_axes().items() if "class" in axes}
    classes_compete = getattr(model.network, "classes_compete", False)
    if frozen_classes and (classes_compete or not class_keys):
        alternative = "" if classes_compete else f"declare classifier_head in {model.config.network}, "
        raise SeldError(
            f"No training recording has {format_truncated_list(frozen_classes)}, which the initial weights detect and "
            f"would forget. Add recordings of them, {alternative}or give them up "
            'with `settings={"keep_classes": False}`.'
        )

    def is_frozen(key: str) -> bool:
        return not get_learning_rate_scale(key, settings) or (bool(frozen_classes) and key not in class_keys)

    for key, parameter in model.named_parameters():
        if is_frozen(key):
            parameter.requires_grad = False
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False) and is_frozen(f"{name}.running_mean"):
            model.keep_in_eval_mode(name)


def group_parameters_by_rate_scale(model: SeldModel, settings: FineTuningSettings) -> dict[float, list[nn.Parameter]]:
    """Return the parameters by their factor on the learning rate."""
    groups: dict[float, list[nn.Parameter]] = {}
    for key, parameter in model.named_parameters():
        groups.setdefault(get_learning_rate_scale(key, settings), []).append(parameter)
    return groups


def freeze_class_rows(model: SeldModel, optimizer: torch.optim.Optimizer, classes: Sequence[str]) -> None:
    """Restore the head's rows of `classes` after each step. A zero gradient would not stop weight decay."""
    state, saved_rows = model.state_dict(), []
    indices = torch.tensor([model.config.classes.index(name) for name in classes], device=model.device)
    for key, axes in model.get_classifier_axes().items():
        view = view_head_by_class(state[key], axes, model.shapes.classes, model.shapes.tracks)
        if "class" in axes and view is not None:
            saved_rows.append((view, view.index_select(0, indices)))

    def restore_frozen_rows(*_: object) -> None:
        for view, rows in saved_rows:
            view.index_copy_(0, indices, rows)

    optimizer.register_step_post_hook(restore_frozen_rows)


def view_head_by_class(values: Tensor, axes: tuple[str, ...], class_count: int, track_count: int) -> Tensor | None:
    """Return a view as (class, axis, track, ...), with size 1 for what `axes` lacks, or None if the rows do not fit."""
    sizes = {"class": class_count, "axis": -1, "track": track_count}
    names = [*axes, *(name for name in sizes if name not in axes)]
    try:
        view = values.unflatten(0, [sizes[name] if name in axes else 1 for name in names])
    except RuntimeError:
        return None
    return view.movedim([names.index(name) for name in sizes], [0, 1, 2])
