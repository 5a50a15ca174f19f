"""Builds and initializes a run's model, then trains or imports it."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from seld_data.cache import Cache
from seld_data.errors import SeldError
from seld_data.provenance import hash_json
from seld_trainer.data.statistics import fit_input_statistics
from seld_trainer.devices import use_device_and_seed
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.runs.loading import get_model_config
from seld_trainer.runs.record import Run, lock_run_directory
from seld_trainer.train.checkpoint_import import import_weights, save_imported_run
from seld_trainer.train.class_plan import inherit_learned_classes
from seld_trainer.train.dry_run import MEMORY_ADVICE, is_out_of_memory, validate_model
from seld_trainer.train.freezing import freeze_modules
from seld_trainer.train.initial_weights import read_initial_weights
from seld_trainer.train.loop import TrainingLoop
from seld_trainer.train.ranks import Ranks, select_rank_device
from seld_trainer.train.step import optimize_for_training
from seld_trainer.train.warm_start import load_initial_weights, load_thresholds

log = logging.getLogger("seldkit")


def train_planned_run(
    run: Run,
    cache: Cache,
    init: Path | None = None,
    start_time: float | None = None,
    stop: threading.Event | None = None,
    device: str = "auto",
) -> Run:
    """Train or resume a planned run, unless it is finished, and return it. Under `torchrun`, every rank calls this.

    `start_time` is the `time.monotonic()` from which the recipe's minutes count. Once `stop` is set, the loop saves its
    state after the current step and raises `StoppedError`. A KeyboardInterrupt also leaves a resumable run.
    """
    start_time, torch_device, recipe = start_time or time.monotonic(), select_rank_device(device), run.recipe
    import_only = not recipe.training.has_budget
    if recipe.training.tensorboard and not find_spec("tensorboard"):
        raise SeldError('tensorboard=true needs the tensorboard extra. Run: pip install ".[tensorboard]"')
    with use_device_and_seed(torch_device, run.seed), _wrap_memory_errors(run), ExitStack() as stack:
        ranks = Ranks.join_process_group(torch_device)
        model = optimize_for_training(SeldModel(get_model_config(run))).to(torch_device)
        weights = read_initial_weights(init) if init and not run.progress["finished"] else None
        if not run.progress["finished"] and not import_only:
            freeze_modules(model, recipe.fine_tuning, run.frozen_classes)
            ranks.get_batch_slice(recipe.training.batch)
            validate_model(model, recipe, ranks.count)
        if not run.last.exists() and not run.progress["finished"]:
            if recipe.inputs.standardise and run.training:
                fit_input_statistics(model, cache, run.training)
            if weights and import_only:
                import_weights(model, recipe, weights)
            elif weights:
                load_initial_weights(model, recipe, weights)
                load_thresholds(model, recipe, weights, run.frozen_classes)
        identity = hash_json(recipe.to_flat_dict(), run.seed, run.data, run.init, str(run.path), torch_device.type)
        if not ranks.is_equal_on_all_ranks(identity):
            raise SeldError(f"The processes that train {run.path} differ in their settings, data or device type.")
        ranks.run_on_rank_zero(lambda: stack.enter_context(lock_run_directory(run)))
        if ranks.run_on_rank_zero(lambda: run.progress["finished"]):
            log.info(f"{run.path} is already trained.")
        elif import_only:
            ranks.run_on_rank_zero(lambda: save_imported_run(run, cache, model, init))
        else:
            initial_run = inherit_learned_classes(run, weights) if weights else None
            loop = TrainingLoop(run, cache, model, ranks, start_time, stop or threading.Event(), initial_run)
            loop.train_to_completion()
    return run


@contextmanager
def _wrap_memory_errors(run: Run) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise SeldError(
            f"Training {run.path} ran out of memory at batch={run.recipe.training.batch}. {MEMORY_ADVICE}"
        ) from None
