"""The training loop: budget, validation, checkpoints and resuming."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

import torch
from tqdm import tqdm

from seld_data.cache import Cache
from seld_data.errors import SeldError, StoppedError, format_count, format_truncated_list
from seld_data.progress import create_progress_bar
from seld_data.storage.weights import read_checkpoint
from seld_trainer.data.clips import ClipReader, CropSampler
from seld_trainer.data.resident import ResidentClips, fits_on_gpu, iter_device_batches
from seld_trainer.migrations.checkpoints import migrate_state_dict
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.runs.loading import read_run_checkpoint
from seld_trainer.runs.record import Run
from seld_trainer.train.checkpoints import save_checkpoint, save_progress
from seld_trainer.train.freezing import freeze_class_rows
from seld_trainer.train.ranks import Ranks
from seld_trainer.train.runner import StepRunner
from seld_trainer.train.step import TrainState
from seld_trainer.train.validation import Validation

log = logging.getLogger("seldkit")
_CHECKPOINT_INTERVAL = 300  # seconds
_LOSS_POINT_COUNT, _MIN_LOSS_STEPS = 100, 10  # the loss is logged this often in a run, and over at least these steps


@dataclass
class _LoopState:
    step: int = 0
    seconds: float = 0.0
    validation_seconds: float = 0.0  # of the latest validation; a budget in minutes reserves this for the final one
    best: float = math.inf  # the lowest SELD score so far
    loss_sum: float = 0.0  # since the latest row of the log
    log: list[dict[str, Any]] = field(default_factory=list)
    losses: list[tuple[int, float]] = field(default_factory=list)  # a step, and the mean loss since the previous one
    logged_loss_sum: float = 0.0  # the part of `loss_sum` that `losses` covers
    is_validation_due: bool = False

    @property
    def validated_step(self) -> int:
        return self.log[-1]["step"] if self.log else 0

    @property
    def unlogged_step_count(self) -> int:
        return self.step - max(self.validated_step, self.losses[-1][0] if self.losses else 0)


def _crosses_interval_boundary(previous: float, progress: float, interval_count: int) -> bool:
    """Whether the two fractions of the budget lie in different ones of `interval_count` equal intervals."""
    return int(progress * interval_count + 1e-9) > int(previous * interval_count + 1e-9)


class TrainingLoop:
    """`initial_run` is the record of the initial weights, if any. They are validated before the first step."""

    def __init__(
        self,
        run: Run,
        cache: Cache,
        model: SeldModel,
        ranks: Ranks,
        start_time: float,
        stop: threading.Event,
        initial_run: Run | None,
    ) -> None:
        self.stop, self.initial_run = stop, initial_run
        self.run, self.recipe, self.cache, self.ranks, self.device = run, run.recipe, cache, ranks, model.device
        reader = ClipReader(cache, model.layout, run.training)
        if self.device.type == "cuda" and fits_on_gpu(reader, self.device):
            resident = ResidentClips(reader, self.device)
            self.read_batch = resident.read_batch
            self.train_state = TrainState(model, run.recipe, ranks, resident.gather_batch)
        else:
            self.read_batch, reader.pin_memory = reader.read_batch, self.device.type == "cuda"
            self.train_state = TrainState(model, run.recipe, ranks)
        self.sampler = CropSampler(reader, run.training, run.seed)
        self.total_steps = self.recipe.training.steps or math.ceil(
            self.recipe.training.epochs * self.sampler.epoch_size / self.recipe.training.batch
        )
        held_out = self.recipe.validation.mode != "test"
        self.tunes_thresholds = self.recipe.inference.tune_thresholds and held_out and bool(run.validation)
        self.state = _LoopState(is_validation_due=bool(initial_run and run.validation))
        if checkpoint := ranks.run_on_rank_zero(lambda: run.last.exists() and read_run_checkpoint(run, run.last)):
            self.train_state.load_state_dict(checkpoint)
            self.state = _LoopState(**checkpoint["loop"])
            log.info(f"Resuming {run.path} from step {self.state.step}.")
        self.start_time = start_time - self.state.seconds
        self.loss_sum = torch.tensor(self.state.loss_sum, device=self.device)
        log.info(
            f"Training {self.recipe.name} ({sum(p.numel() for p in model.parameters()):,} parameters) on "
            f"{format_count(len(run.training), 'recording')} of {', '.join(cache.sources)}, "
            f"with {len(run.validation)} "
            f"{'held out' if held_out else 'test recordings'} for validation, "
            f"on {self.device if ranks.count == 1 else f'{self.device.type} in {ranks.count} processes'}."
        )
        if run.frozen_classes:
            freeze_class_rows(model, self.train_state.optimizer, run.frozen_classes)
            log.warning(
                f"No training recording has {format_truncated_list(run.frozen_classes)}. To keep those classes as they "
                "are, only the output layer of the others is trained. To train every layer, add recordings of them "
                'to the cache, or give them up with `settings={"keep_classes": False}`.'
            )
        if dropped := sum(targets.dropped for targets in reader.targets.values()):
            log.info(f"{dropped} label rows are beyond three sources of one class in a frame, and are not trained on.")

    def get_budget_used(self) -> float:
        """Return the fraction of the budget that is spent."""
        if self.total_steps:
            return self.state.step / self.total_steps
        reserved = self.state.validation_seconds * (2 if self.tunes_thresholds else 1)
        return min(1.0, (time.monotonic() - self.start_time + reserved) / (self.recipe.training.minutes * 60))

    def train_to_completion(self) -> None:
        state = self.state
        try:
            self._run_training_steps()
            if self.tunes_thresholds:
                self._run_stoppable_validation(self._tune_thresholds)
        except KeyboardInterrupt:
            if self.ranks.is_rank_zero:
                self._save_last_checkpoint()
            log.info(f"Interrupted at step {state.step} and saved {self.run.last}. Train again to resume.")
            raise
        self.ranks.run_on_rank_zero(lambda: save_progress(self.run, state.log, True, state.losses))
        self.ranks.run_on_rank_zero(lambda: self.run.last.unlink(missing_ok=True))
        first, *later = state.log
        if first["step"] == 0 and all(row["SELD"] > first["SELD"] for row in later):
            log.warning(
                f"No validation was as good as that of the initial weights (SELD {first['SELD']:.3f}), so "
                f"{self.run.best} keeps them. Try more steps, or a lower rate."
            )

    def _run_training_steps(self) -> None:
        """Values that depend on a clock or a signal are reduced over the ranks, so that all take the same steps."""
        state, ranks, save_time = self.state, self.ranks, time.monotonic()
        batch_size, validation_count = self.recipe.training.batch, self.recipe.validation.count
        crops = (
            batch[ranks.get_batch_slice(batch_size)] for batch in self.sampler.iter_batches(batch_size, state.step)
        )
        batches = iter_device_batches(self.read_batch, crops, self.device)
        runner, [progress] = StepRunner(self.train_state, self.run.seed), ranks.all_reduce_max(self.get_budget_used())
        with create_progress_bar("training", "step", self.total_steps or None, initial=state.step) as bar:
            while progress < 1 or not state.step:
                if state.is_validation_due:
                    self._validate_and_log(bar)
                    ranks.run_on_rank_zero(self._save_last_checkpoint)
                    save_time = time.monotonic()
                self.loss_sum += runner.run_step(next(batches), state.step, progress)
                state.step += 1
                bar.update()
                previous, overdue = progress, time.monotonic() - save_time > _CHECKPOINT_INTERVAL
                progress = max(progress, self.get_budget_used())
                progress, stopping, saving = ranks.all_reduce_max(progress, self.stop.is_set(), overdue)
                if progress >= 1:
                    break
                state.is_validation_due = _crosses_interval_boundary(previous, progress, validation_count)
                is_loss_due = _crosses_interval_boundary(previous, progress, _LOSS_POINT_COUNT)
                if is_loss_due and state.unlogged_step_count >= _MIN_LOSS_STEPS:
                    self._log_mean_loss(bar)
                    ranks.run_on_rank_zero(lambda: save_progress(self.run, state.log, False, state.losses))
                if stopping:
                    self._save_and_stop()
                if saving:
                    ranks.all_reduce_mean(self.loss_sum)
                    ranks.run_on_rank_zero(self._save_last_checkpoint)
                    save_time = time.monotonic()
            if state.validated_step < state.step:
                self._validate_and_log(bar)

    def _save_and_stop(self) -> NoReturn:
        self.ranks.all_reduce_mean(self.loss_sum)
        self.ranks.run_on_rank_zero(self._save_last_checkpoint)
        raise StoppedError(
            f"Stopped at step {self.state.step} and saved {self.run.last}. Repeat the command to resume."
        )

    def _run_stoppable_validation[T](self, validate: Callable[[], T]) -> T:
        """Call `validate` on rank 0. If it raises StoppedError, every rank stops, and resuming repeats the call."""

        def call_unless_stopped() -> list[T]:
            try:
                return [validate()]
            except StoppedError:
                return []

        if not (results := self.ranks.run_on_rank_zero(call_unless_stopped)):
            self._save_and_stop()
        return results[0]

    def _log_mean_loss(self, bar: tqdm) -> None:
        state = self.state
        self.ranks.all_reduce_mean(self.loss_sum)
        if state.unlogged_step_count:
            total = self._get_finite_loss_sum()
            state.losses.append((state.step, (total - state.logged_loss_sum) / state.unlogged_step_count))
            state.logged_loss_sum = total
            bar.set_postfix_str(f"loss {state.losses[-1][1]:.4g}", refresh=False)

    def _validate_and_log(self, bar: tqdm) -> None:
        self._log_mean_loss(bar)
        row = self._run_stoppable_validation(self._run_validation)
        self.state.log.append(row)
        self.loss_sum.zero_()
        self.state.logged_loss_sum, self.state.is_validation_due = 0.0, False
        if self.ranks.is_rank_zero:
            cells = [
                f"{key} {value:{'d' if key == 'step' else '.4g'}}" for key, value in row.items() if value is not None
            ]
            bar.write("  ".join(cells), bar.fp)

    def _get_finite_loss_sum(self) -> float:
        """Raises SeldError after divergence, so that no checkpoint is overwritten."""
        if not math.isfinite(total := self.loss_sum.item()):
            raise SeldError(
                f"The loss of {self.run.path} is not finite by step {self.state.step}. Try a lower learning rate, "
                f'such as `settings={{"rate": {self.recipe.training.rate / 10:g}}}`.'
            )
        return total

    def _run_validation(self) -> dict[str, Any]:
        """Score the weights, save them if they are the best so far, and return the new row of the log."""
        state, model, started = self.state, self.train_state.averaged_model, time.monotonic()
        loss = self._get_finite_loss_sum() / (state.step - state.validated_step) if state.step else None
        scores = {}
        if self.run.validation:
            validation = Validation(model, self.cache, self.run.validation, self.stop)
            scores = validation.compute_scores(self.recipe.inference.threshold).average_over_present_classes()
        if not scores or scores["SELD"] <= state.best:
            state.best = scores.get("SELD", math.inf)
            run = self.initial_run if self.initial_run and not state.step else self.run
            save_checkpoint(run, run.best, {"state_dict": model.state_dict(), "step": state.step})
        state.validation_seconds = time.monotonic() - started
        if self.recipe.training.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            with SummaryWriter(self.run.path / "tensorboard") as writer:
                for name, value in {"loss": loss, **scores}.items():
                    if value is not None:
                        writer.add_scalar(name, value, state.step)
        return {"step": state.step, "seconds": round(time.monotonic() - self.start_time, 1), "loss": loss, **scores}

    def _tune_thresholds(self) -> None:
        checkpoint, model = read_checkpoint(self.run.best, torch), self.train_state.averaged_model
        model.load_state_dict(migrate_state_dict(checkpoint["state_dict"], model.network))
        validation = Validation(model, self.cache, self.run.validation, self.stop)
        for index, threshold in enumerate(validation.find_best_thresholds(self.recipe.inference.threshold)):
            if self.run.classes[index] not in self.run.frozen_classes:
                model.thresholds[index] = threshold
        save_checkpoint(self.run, self.run.best, checkpoint | {"state_dict": model.state_dict()})

    def _save_last_checkpoint(self) -> None:
        self.state.seconds, self.state.loss_sum = time.monotonic() - self.start_time, self._get_finite_loss_sum()
        save_checkpoint(self.run, self.run.last, self.train_state.state_dict() | {"loop": asdict(self.state)})
        save_progress(self.run, self.state.log, False, self.state.losses)
