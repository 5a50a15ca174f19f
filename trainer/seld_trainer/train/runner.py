"""The host's side of a training step: seeding and schedules."""

import math

import numpy as np
import torch
from torch import Tensor

from seld_trainer.devices import seed_generators
from seld_trainer.models.inputs import Batch
from seld_trainer.train.step import StepInputs, TrainState, run_train_step

_WARMUP_FRACTION = 0.05
_MIN_AVERAGING_WEIGHT = 1e-4


def compute_learning_rate_factor(schedule: str, progress: float) -> float:
    """Return the factor on the learning rate. `progress` is the fraction of the budget that is spent."""
    if schedule == "halve":
        return 0.5 ** int(progress * 4)
    if schedule == "cosine":
        return min(1, 0.02 + progress / _WARMUP_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
    return 1.0


class StepRunner:
    def __init__(self, state: TrainState, seed: int) -> None:
        self.state, self.seed, self._call_count = state, seed, 0

    def run_step(self, clips: Batch, step: int, progress: float) -> Tensor:
        """Train on one batch and return its loss. `progress` is the fraction of the budget that is spent."""
        state, device = self.state, self.state.model.device
        settings, alpha = state.recipe.training, state.recipe.augmentation.mixup
        rng = np.random.default_rng([self.seed, 1 + state.ranks.rank, step])
        # On a CPU, random values depend only on the seed and the step, so resuming is exact. A GPU is seeded once,
        # because seeding CUDA makes cuDNN synchronize.
        seed_generators(int(rng.integers(2**32)), torch.device("cpu") if self._call_count else device)
        self._call_count += 1
        if not state.model.training:
            state.model.train()
        values = [
            settings.rate * compute_learning_rate_factor(settings.schedule, progress),
            float(rng.beta(alpha, alpha)) if alpha else 0.0,
            max(1 / (1 + settings.average * step), _MIN_AVERAGING_WEIGHT),
        ]
        scalars = torch.tensor(values).to(device, non_blocking=device.type == "cuda")
        return run_train_step(state, StepInputs(clips, *scalars))
