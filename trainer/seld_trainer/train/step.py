"""One optimizer step, as a function of tensors on the device."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seld_trainer.data.augment import Augmenter
from seld_trainer.devices import get_compute_dtype, use_autocast
from seld_trainer.migrations.checkpoints import migrate_state_dict
from seld_trainer.models.fast import keep_recurrence_in_float32, optimize_for_cpu
from seld_trainer.models.inputs import Batch, normalize_clip_levels
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.train.freezing import group_parameters_by_rate_scale
from seld_trainer.train.ranks import Ranks
from seld_trainer.train.scaling import LossScaler


def optimize_for_training(model: SeldModel) -> SeldModel:
    """Replace the network's submodules in place by their training forms. Returns `model`."""
    keep_recurrence_in_float32(optimize_for_cpu(model.network))
    return model


@dataclass(frozen=True)
class StepInputs:
    """Every value that changes between steps. All are on the device, and all but `clips` are 0-D."""

    clips: Batch  # the argument of `TrainState.gather_batch`: start indices of resident data, or the batch itself
    learning_rate: Tensor
    mixup_weight: Tensor
    averaging_weight: Tensor


class _AugmentedLoss(nn.Module):
    """Maps a batch to its loss. DistributedDataParallel requires that to be one module's `forward`."""

    def __init__(self, model: SeldModel, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.dtype = model, get_compute_dtype(model.device, model.network, recipe.training.bfloat16)
        self.run_network = torch.compile(model.run_network) if recipe.training.compile else model.run_network
        self.augmenter = Augmenter(recipe.augmentation, model.config.format, model.layout.features, model.device)

    def forward(self, batch: Batch, mixup_weight: Tensor) -> Tensor:
        model, mixup = self.model, self.augmenter.settings.mixup
        if model.layout.relative_level:  # otherwise a loud clip would dominate a quiet one in a mix
            for name, feature in model.layout.features.items():
                normalize_clip_levels(feature, batch[name])
        batch = self.augmenter.augment_scenes(batch)
        if mixup:
            self.augmenter.apply_mixup(batch, mixup_weight)
        inputs, labels = model.prepare_inputs(batch, self.augmenter.apply_time_frequency_masks), batch["target"]
        takes_labels = getattr(model.network, "takes_labels", False) and not mixup
        with use_autocast(model.device, self.dtype):
            prediction = self.run_network(inputs | {"labels": labels} if takes_labels else inputs)
        if takes_labels:
            prediction, auxiliary_loss = prediction
            return model.compute_prediction_loss(prediction, labels) + auxiliary_loss
        loss = model.compute_prediction_loss(prediction, labels)
        if mixup:  # the directions of different sources cannot be interpolated, so the two losses are
            loss = loss.lerp(model.compute_prediction_loss(prediction, labels.roll(-1, 0)), mixup_weight)
        return loss


class TrainState:
    """Everything that a step updates in place.

    `averaged_model` is validated and saved. It is a moving average of `model` if the recipe has `average`, and
    otherwise `model` itself.
    """

    def __init__(
        self, model: SeldModel, recipe: Recipe, ranks: Ranks | None = None, gather_batch: Callable[[Any], Batch] = dict
    ) -> None:
        self.model, self.recipe, self.ranks, self.gather_batch = model, recipe, ranks or Ranks(), gather_batch
        self.averaged_model = copy.deepcopy(model) if recipe.training.average else model
        loss_module = _AugmentedLoss(model, recipe)
        self.compute_loss = self.ranks.wrap_distributed(loss_module)
        self.groups = group_parameters_by_rate_scale(model, recipe.fine_tuning)
        self.optimizer = torch.optim.Adam(
            [{"params": parameters} for parameters in self.groups.values()],
            weight_decay=recipe.training.weight_decay,
            decoupled_weight_decay=recipe.training.decoupled_decay,
            fused=True,
        )
        self.scaler = LossScaler(model.buffers(), model.device) if loss_module.dtype == torch.float16 else None

    def state_dict(self) -> dict[str, Any]:
        """Return the entries of last.pt."""
        return {
            "state_dict": self.model.state_dict(),
            "product": self.averaged_model.state_dict(),
            "optimiser": self.optimizer.state_dict(),
            "scaler": self.scaler.grad_scaler.state_dict() if self.scaler else {},
        }

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        for model, key in ((self.model, "state_dict"), (self.averaged_model, "product")):
            model.load_state_dict(migrate_state_dict(checkpoint[key], model.network))
        self.optimizer.load_state_dict(checkpoint["optimiser"])
        if self.scaler:
            self.scaler.save_buffers()
            if checkpoint["scaler"]:  # empty if the run started on a device with another compute dtype
                self.scaler.grad_scaler.load_state_dict(checkpoint["scaler"])


def run_train_step(state: TrainState, inputs: StepInputs) -> Tensor:
    """Update `state` and return the loss. Reads no value back from the device, so a CUDA graph can capture it."""
    for group, scale in zip(state.optimizer.param_groups, state.groups, strict=True):
        group["lr"] = inputs.learning_rate * scale
    loss = state.compute_loss(state.gather_batch(inputs.clips), inputs.mixup_weight)
    if state.scaler:
        loss = state.scaler.step_optimizer(loss, state.optimizer)
    else:
        loss.backward()
        state.optimizer.step()
    state.optimizer.zero_grad()
    if state.averaged_model is not state.model:
        _update_averaged_weights(state, inputs.averaging_weight)
    return loss.detach()


@torch.no_grad()
def _update_averaged_weights(state: TrainState, weight: Tensor) -> None:
    averaged, current = (
        [*model.parameters(), *filter(torch.is_floating_point, model.buffers())]
        for model in (state.averaged_model, state.model)
    )
    changes = torch._foreach_sub(current, averaged)  # `_foreach_lerp_` has no fused kernel for a 0-D weight
    torch._foreach_mul_(changes, weight)
    torch._foreach_add_(averaged, changes)
