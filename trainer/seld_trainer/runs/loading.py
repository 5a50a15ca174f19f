"""Loading the model of a run, and predicting with it on cached recordings."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from seld_data.cache import Cache
from seld_data.corpus.classes import match_predicted_classes
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.settings import Settings
from seld_data.storage.saved_model import CONFIG_FILE, WEIGHTS_FILE, resolve_model_path
from seld_data.storage.weights import read_checkpoint, read_tensors
from seld_trainer.data.cache_source import open_cache_source
from seld_trainer.inference.concurrency import map_concurrently
from seld_trainer.inference.ensemble import Ensemble
from seld_trainer.migrations.checkpoints import migrate_state_dict
from seld_trainer.migrations.run_records import find_format_1_record
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.runs.record import Run, open_run_if_trained, read_saved_config
from seld_trainer.runs.trusted_code import (
    is_custom_class,
    list_variant_config_files,
    require_trusted_code,
    require_trusted_references,
)

log = logging.getLogger("seldkit")


def load_model(path: str | os.PathLike[str], *, trust_code: bool = False) -> SeldModel:
    """Load a trained model, on the CPU and in eval mode.

    Args:
        path: A run, whose best checkpoint is loaded, or a saved model: its directory or hf://owner/name[@revision].
        trust_code: Whether to import custom code that the run names and that is not trusted yet.
    """
    path = resolve_model_path(path)
    run = open_run_if_trained(path)
    if run is None or run.is_saved:
        return _load_saved_model(path, run, trust_code)
    require_trusted_code(run, trust_code, with_features=True)
    if run.training and (statistics := run.progress.get("statistics")):
        log.warning(f"The input statistics of {run.path} are not those of its training data. They are {statistics}.")
    return load_run_model(run)


def _load_saved_model(directory: Path, run: Run | None, trust_code: bool) -> SeldModel:
    try:
        config = ModelConfig.from_dict(read_saved_config(directory))
    except (KeyError, TypeError, AttributeError) as error:
        raise SeldError(f"{directory / CONFIG_FILE} is damaged ({error!r}). Copy or download it again.") from None
    references = [config.network, config.output, *(variant.name for variant in config.variants.values())]
    classes, config_files = [*filter(is_custom_class, references)], list_variant_config_files(config.variants.values())
    require_trusted_references(directory, classes, config_files, run.code if run else {}, trust_code)
    return _build_trained_model(config, read_tensors(directory / WEIGHTS_FILE, torch), directory / WEIGHTS_FILE)


def _build_trained_model(config: ModelConfig, state: Mapping[str, torch.Tensor], path: Path) -> SeldModel:
    with torch.random.fork_rng([]):  # weight initialization must not advance the caller's random state
        model = SeldModel(config)
    try:
        model.load_state_dict(migrate_state_dict(state, model.network))
    except RuntimeError:
        raise SeldError(f"{path} does not fit {config.network}. Has its code changed since training?") from None
    return model.eval()


def get_model_config(run: Run) -> ModelConfig:
    config = ModelConfig.from_recipe(run.recipe, run.format, run.classes, run.distance, run.variants.__getitem__)
    return replace(config, readings=run.readings, classes_without_distance=run.classes_without_distance)


def read_run_checkpoint(run: Run, path: Path) -> dict[str, Any]:
    """Read best.pt or last.pt. It must have been trained on the data that the run's lineage describes."""
    content = read_checkpoint(path, torch)
    record = content.get("run") or find_format_1_record(path, content) or {}
    if (record.get("data"), record.get("init", "")) != (run.data, run.init):
        raise SeldError(
            f"{path} was not written by the run in {run.path}, so its classes and training data may differ. Restore "
            f"the run's own file. To use these weights, import them with `init={str(path)!r}, steps=0`."
        )
    return content | {"run": record}


def load_run_model(run: Run) -> SeldModel:
    """Like `load_model`, for a caller that has already called `require_trusted_code`."""
    if run.is_saved:
        return _load_saved_model(run.path, run, trust_code=False)
    if not run.best.is_file():
        raise SeldError(
            f"{run.path} has no checkpoint yet. Let its training finish, or repeat the command to resume it."
        )
    checkpoint = read_run_checkpoint(run, run.best)
    # The best checkpoint may be the initial weights, which have learned fewer distances than the run.
    run = replace(run, classes_without_distance=checkpoint["run"].get("classes_without_distance", []))
    return _build_trained_model(get_model_config(run), checkpoint["state_dict"], run.best)


class CachePredictor:
    """Runs as an ensemble, with one cache for each. Events have the class indices of the first cache."""

    def __init__(
        self, runs: Sequence[Run], caches: Sequence[Cache], settings: Settings | None = None, device: str = "auto"
    ) -> None:
        self._caches = caches
        self._indices, _ = match_predicted_classes(runs[0].classes, caches[0].classes, runs[0].path, caches[0].root)
        models = [load_run_model(run) for run in runs]
        self.ensemble = Ensemble(models, [str(run.path) for run in runs], settings, device)

    def compute_activations(self, recording: str) -> np.ndarray:
        pairs = zip(self._caches, self.ensemble.models, strict=True)
        return self.ensemble.compute_activations([open_cache_source(c, recording, model.layout) for c, model in pairs])

    def decode_events(self, activations: np.ndarray, thresholds: ArrayLike) -> Events:
        return self.ensemble.decode_events(activations, thresholds)[0].map_classes(self._indices)


def predict_cached_recordings(
    runs: Sequence[Run],
    caches: Sequence[Cache],
    recordings: Sequence[str],
    settings: Settings | None = None,
    device: str = "auto",
) -> Iterator[Events]:
    """Create a `CachePredictor` now, and predict each recording lazily."""
    predictor = CachePredictor(runs, caches, settings, device)

    def predict_events(recording: str) -> Events:
        return predictor.decode_events(predictor.compute_activations(recording), predictor.ensemble.thresholds)

    return map_concurrently(predict_events, recordings, len(recordings), predictor.ensemble.models)
