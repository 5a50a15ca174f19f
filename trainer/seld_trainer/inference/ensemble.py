"""One or more models as a single predictor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.machine import is_cli_process
from seld_data.settings import Settings
from seld_trainer.devices import select_device
from seld_trainer.inference.windows import FeatureSource, predict_activations
from seld_trainer.models.fast import optimize_for_cpu
from seld_trainer.models.seld_model import SeldModel, validate_output_methods
from seld_trainer.outputs import MultiAccdoa
from seld_trainer.process import tune_process_for_torch
from seld_trainer.recipes.recipe import Recipe

_INFERENCE_KEYS = ("threshold", "hop", "rotations", "smoothing")


class Ensemble:
    """Averages and decodes the activations of `models`, which it optimizes and moves to `device` in place.

    `names` identify the models in error messages. `settings` may override the keys in `_INFERENCE_KEYS`.
    """

    def __init__(
        self, models: Sequence[SeldModel], names: Sequence[str], settings: Settings | None = None, device: str = "auto"
    ) -> None:
        if is_cli_process():
            tune_process_for_torch()
        if any(model.config.classes != models[0].config.classes for model in models):
            raise SeldError(f"{' and '.join(names)} have different classes.")
        self.models, self.output_format, self.device = models, models[0].output_format, select_device(device)
        for model, name in zip(models, names, strict=True):
            _apply_inference_settings(model, name, settings or {})
            optimize_for_cpu(model.network)
            model.to(self.device).eval()
        for model, name in zip(models[1:], names[1:], strict=True):
            self.output_format.require_methods("an ensemble", "average")
            if _get_decoder_compatibility_key(model) != _get_decoder_compatibility_key(models[0]):
                raise SeldError(
                    f"{names[0]} and {name} cannot be averaged, because their outputs decode differently "
                    f"({models[0].config.output} and {model.config.output}). Score them separately."
                )
        self.thresholds = np.mean([model.thresholds.cpu().numpy() for model in models], 0)
        self._indices_without_distance = [
            model.config.classes.index(name) for model in models for name in model.config.classes_without_distance
        ]

    def predict_events(self, sources: Sequence[FeatureSource]) -> tuple[Events, np.ndarray]:
        """Return the events of one recording and their confidences. `sources` has one source per model."""
        return self.decode_events(self.compute_activations(sources), self.thresholds)

    def compute_activations(self, sources: Sequence[FeatureSource]) -> np.ndarray:
        outputs = [predict_activations(model, source) for model, source in zip(self.models, sources, strict=True)]
        frame_count = min(map(len, outputs))
        outputs = [output[:frame_count] for output in outputs]
        return self.output_format.average(outputs, self.thresholds) if len(outputs) > 1 else outputs[0]

    def decode_events(self, activations: np.ndarray, thresholds: ArrayLike) -> tuple[Events, np.ndarray]:
        """Decode (label frame, ...) activations. A class's distance is NaN unless every model was trained on it."""
        events, confidence = self.output_format.decode(activations, thresholds)
        events.table[np.isin(events.label, self._indices_without_distance), 5] = np.nan
        return events, confidence


def _get_decoder_compatibility_key(model: SeldModel) -> tuple[object, ...]:
    """Models with equal keys have activations that can be averaged."""
    methods = type(model.output_format).decode, type(model.output_format).average
    if methods == (MultiAccdoa.decode, MultiAccdoa.average):
        return methods
    return model.config.output, model.config.output_options, model.shapes.axes


def _apply_inference_settings(model: SeldModel, model_name: str, settings: Settings) -> None:
    if not settings:
        return
    if fixed_keys := settings.keys() - {*_INFERENCE_KEYS}:
        raise SeldError(f"{', '.join(fixed_keys)} cannot change after training; {', '.join(_INFERENCE_KEYS)} can.")
    config = model.config
    inputs = {
        "network": config.network,
        config.format: config.list_features("audio"),
        "visual": config.list_features("video"),
        "clip": config.clip,
        "feature_settings": config.get_feature_settings(),
    }
    recipe = replace(Recipe.from_flat_dict(inputs), inference=config.inference).apply_overrides(settings)
    recipe.validate_settings(config.format)
    model.config = replace(config, inference=recipe.inference)
    for name in config.features if recipe.inference.rotations > 1 else ():
        for key, value in config.variants[name].feature.settings_for_swaps().items():
            if config.variants[name].settings[key] != value:
                raise SeldError(f"Rotations need {name}.{key}={value}, and {model_name} was trained without it.")
    validate_output_methods(model.output_format, model.config)
    if "threshold" in settings:
        model.thresholds.fill_(recipe.inference.threshold)
