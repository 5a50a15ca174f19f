"""A dry run on random clips, which detects errors in a recipe before anything is written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from seld_data.errors import SeldError
from seld_data.units import TRACKS
from seld_trainer.devices import get_compute_dtype, use_autocast
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.outputs.base import describe_prediction
from seld_trainer.recipes.recipe import Recipe
from seld_trainer.registry import BUILT_IN_CLASSES

MEMORY_ADVICE = "Lower batch, or shorten the clips by lowering clip, with `settings=...`."


class _TrackedInputs(dict[str, Tensor]):
    """Records which inputs the network reads. Iterating over the values counts as reading all of them."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__(inputs)
        self.accessed: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise SeldError(
                f"The network reads inputs[{name!r}], but the recipe's features give only {', '.join(self)}."
            )
        self.accessed.add(name)
        return super().__getitem__(name)

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "pop", "items", "values", "copy"):
            self.accessed.update(self)
        return super().__getattribute__(name)

    def __iter__(self) -> Iterator[str]:  # with this defined, `**inputs` and `dict(inputs)` use __getitem__
        return super().__iter__()


def validate_model(model: SeldModel, recipe: Recipe, process_count: int = 1) -> None:
    """Raise SeldError if the network, its inputs and its output are incompatible, or if a batch exceeds the memory."""
    if not model.layout.stacked and (recipe.augmentation.time_mask or recipe.augmentation.frequency_mask):
        raise SeldError("Masks need a feature with channels and bins. Set time_mask=0 and frequency_mask=0.")
    available, two_clip_bytes = _get_total_memory(model.device), _measure_forward_pass_bytes(model, recipe, 2)
    clip_count = recipe.training.batch // process_count
    if two_clip_bytes / 2 * clip_count > available:  # an overestimate, since it includes the fixed cost
        needed = (_measure_forward_pass_bytes(model, recipe, 4) - two_clip_bytes) / 2 * clip_count
        if needed > available:
            raise SeldError(
                f"batch={recipe.training.batch} needs at least {needed / 1e9:,.0f} GB of memory, and this "
                f"{model.device.type.upper()} has {available / 1e9:,.0f} GB. {MEMORY_ADVICE}"
            )


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU and on MPS, torch raises a plain RuntimeError."""
    has_message = any(phrase in str(error) for phrase in ("allocate memory", "out of memory"))
    return has_message or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _get_total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _measure_forward_pass_bytes(model: SeldModel, recipe: Recipe, clip_count: int) -> int:
    """Compute a loss without modifying the model. Returns the bytes that are saved for the backward pass."""
    layout, device, storages = model.layout, model.device, set()

    def record_storage(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storages.add(tensor.untyped_storage())
        return tensor.detach()

    batch = {name: record_storage(rows) for name, rows in layout.make_example_batch(clip_count, device).items()}
    labels = torch.zeros(clip_count, layout.label_frames, TRACKS, 4, model.shapes.classes, device=device)
    labels[:, :, 0, (0, 3), 0] = 1  # one source at x = 1 m
    inputs = _TrackedInputs(model.prepare_inputs(batch))
    with _preserve_buffers(model), torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        try:
            with use_autocast(device, get_compute_dtype(device, model.network, recipe.training.bfloat16)):
                prediction = model.train().run_network(inputs)
        except (RuntimeError, ValueError) as error:
            if model.config.network not in BUILT_IN_CLASSES["network"] or is_out_of_memory(error):
                raise  # an error in custom code keeps its traceback
            raise SeldError(
                f"{recipe.name} cannot take inputs of the shapes {model.shapes.inputs}. "
                f"Try a longer clip, more bands, or the recipe's default features. torch reports: {error}"
            ) from None
        loss = model.compute_prediction_loss(prediction, labels)
    if not isinstance(loss, Tensor) or loss.ndim:
        raise SeldError(f"The loss of {recipe.output} must be one number in a tensor, not {describe_prediction(loss)}.")
    if not loss.requires_grad:
        raise SeldError(f"The loss of {recipe.output} depends on no trainable parameter. Are all frozen?")
    for name in layout.separate:
        if not inputs.accessed & layout.features[name].inputs(batch[name]).keys():
            raise SeldError(
                f"{recipe.network} never reads {name}. That feature is not stacked with the others, since its "
                f"rows differ in rate, shape or kind, so the inputs are {model.shapes.inputs}. Give the features the "
                f"same hop and bins, remove {name} from the recipe, or use a network that reads it."
            )
    return sum(storage.nbytes() for storage in storages)


@contextmanager
def _preserve_buffers(model: SeldModel) -> Iterator[None]:
    saved = {name: buffer.clone() for name, buffer in model.named_buffers() if not torch.nn.parameter.is_lazy(buffer)}
    yield
    with torch.no_grad():
        for name, values in saved.items():
            model.get_buffer(name).copy_(values)
