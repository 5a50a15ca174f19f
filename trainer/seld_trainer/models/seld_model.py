"""`SeldModel`: input normalization, a network, an output format and thresholds. It does no I/O and no autocast."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from seld_data.errors import SeldError
from seld_data.settings import Settings
from seld_data.units import LABEL_HOP
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.inputs import Batch, InputLayout
from seld_trainer.outputs import Output
from seld_trainer.recipes.recipe import Recipe, load_recipe
from seld_trainer.registry import resolve_class
from seld_trainer.shapes import Shapes


class SeldModel(nn.Module):
    """Maps batches of features to activations or to a loss. Its state dict is the content of a checkpoint.

    Features are a dict of float32 tensors, (batch, row, ...) and not standardized, such as {"mel": ..., "iv": ...}.
    `layout.rows` gives the row count of each. Calling the model is the same as `compute_activations`.

    Args:
        config: The model's configuration. The weights start at random values.
    """

    mean: Tensor  # (channel, bin) of inputs["audio"], like deviation
    deviation: Tensor
    thresholds: Tensor  # (class,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.layout = config, InputLayout(config)
        self.shapes = compute_shapes(config, self.layout)
        self.network = build_network(config, self.shapes)
        self.output_format = build_output_format(config, self.shapes)
        self._always_eval = [name for name, module in self.named_modules() if not module.training]

        self._buffer_suffixes = {"audio": ""}  # of the statistics of each standardized input
        for index, name in enumerate(self.layout.separate):
            if self.layout.features[name].standardise:
                self._buffer_suffixes[name] = f"_{index}"
        for name, suffix in self._buffer_suffixes.items():
            shape = config.variants[name].shape if suffix else (self.shapes.channels, self.shapes.bins)
            self.register_buffer(f"mean{suffix}", torch.zeros(shape))
            self.register_buffer(f"deviation{suffix}", torch.ones(shape))
        self.register_buffer("thresholds", torch.full((len(config.classes),), config.inference.threshold))

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A module that the network's constructor left in eval mode stays in eval mode."""
        super().train(mode)
        for name in self._always_eval:
            self.get_submodule(name).training = False
        return self

    def keep_in_eval_mode(self, name: str) -> None:
        """Put the submodule `name` in eval mode, and exempt it from `train`."""
        self._always_eval.append(name)
        self.get_submodule(name).training = False

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        return self.output_format.activations(self.run_network(self.prepare_inputs(features)))

    def compute_activations(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return (batch, step, ...) activations. For the built-in outputs: (batch, step, track, axis, class)."""
        return self(features)

    def compute_loss(self, features: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """Return the scalar training loss. `labels` is (batch, label frame, 3, 4, class), as in `SeldDataset`."""
        inputs = self.prepare_inputs(features)
        if getattr(self.network, "takes_labels", False):
            prediction, auxiliary_loss = self.run_network(inputs | {"labels": labels})
            return self.compute_prediction_loss(prediction, labels) + auxiliary_loss
        return self.compute_prediction_loss(self.run_network(inputs), labels)

    def prepare_inputs(self, features: Mapping[str, Tensor], mask: Callable[[Tensor], None] | None = None) -> Batch:
        """Return the network's inputs. `mask` may modify the standardized (clip, row, channel, bin) audio in place."""
        statistics = self.get_input_statistics() if self.config.standardize else {}

        def standardize_and_mask_rows(name: str, rows: Tensor) -> Tensor:
            if name in statistics:
                mean, deviation = statistics[name]
                rows = (rows.sub_(mean) if name == "audio" else rows - mean).div_(deviation)  # "audio" is a copy
            if mask and name == "audio":
                mask(rows)
            return rows

        return self.layout.build_network_inputs(features, standardize_and_mask_rows)

    def run_network(self, inputs: Batch) -> Any:
        """Return the network's prediction as float32, even if the caller has enabled autocast."""
        return _to_float32(self.network(inputs))

    def compute_prediction_loss(self, prediction: Any, labels: Tensor) -> Tensor:
        """Return the output format's loss for a result of `run_network`."""
        output, weight = self.output_format, self.config.activity_weight
        with torch.no_grad():
            labels = self.resample_labels(labels, output.activations(prediction).shape[1])
        loss = output.loss(prediction, output.targets(labels))
        return loss + weight * output.activity_loss(prediction, labels) if weight else loss

    def resample_labels(self, labels: Tensor, step_count: int) -> Tensor:
        """Map (clip, label frame, ...) to (clip, step, ...) by taking the label frame at the center of each step."""
        rows = (2 * torch.arange(step_count, device=self.device) + 1) * self.shapes.frames // (2 * step_count)
        return labels[:, rows // self.shapes.rows_per_label]

    def get_input_statistics(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the mean and standard deviation buffers of "audio" and of each standardized separate input."""
        return {
            name: (getattr(self, f"mean{suffix}"), getattr(self, f"deviation{suffix}"))
            for name, suffix in self._buffer_suffixes.items()
        }

    def get_classifier_axes(self) -> dict[str, tuple[str, ...]]:
        """Return the network's `classifier_head` declaration, by state-dict key."""
        declared = getattr(self.network, "classifier_head", {})
        return {key: tuple(axes) for name, axes in declared.items() for key in self._list_state_keys(name)}

    def get_optional_state_keys(self) -> set[str]:
        """Return the state-dict keys of the network's `optional_modules`."""
        return {key for name in getattr(self.network, "optional_modules", ()) for key in self._list_state_keys(name)}

    def _list_state_keys(self, name: str) -> list[str]:
        return [key for key in self.state_dict() if f"{key}.".startswith(f"network.{name}.")]


def _to_float32(prediction: Any) -> Any:
    if isinstance(prediction, dict):
        return {name: _to_float32(part) for name, part in prediction.items()}
    if isinstance(prediction, tuple | list):
        return getattr(prediction, "_make", type(prediction))(map(_to_float32, prediction))
    return prediction.float() if isinstance(prediction, Tensor) and prediction.is_floating_point() else prediction


def build_model(
    model: Recipe | str | Path,
    format: str = "foa",
    classes: int | Sequence[str] = 13,
    distance: bool = False,
    settings: Settings | None = None,
) -> nn.Module:
    """Build a recipe's network with random weights, as a plain torch module.

    Args:
        model: A built-in recipe's name, the path of a .toml recipe, or a `Recipe`.
        format: The audio format, which selects the recipe's features.
        classes: The number of classes, or their names.
        distance: Whether the network also predicts distance.
        settings: Overrides of the recipe, such as {"options.width": 32}.

    Returns:
        The network. It takes a dict of tensors, such as {"audio": (batch, channel, frame, bin)}, and by default returns
        (batch, step, track, axis, class). Its attribute `shapes.inputs` gives each input's shape.
    """
    recipe = (model if isinstance(model, Recipe) else load_recipe(str(model))).apply_overrides(settings or {})
    recipe.validate_settings(format)
    if (class_count := classes if isinstance(classes, int) else len(classes)) < 1:
        raise SeldError(f"A network needs at least one class, not {class_count}.")
    config = ModelConfig.from_recipe(recipe, format, [str(index) for index in range(class_count)], distance)
    shapes = compute_shapes(config, InputLayout(config))
    network = build_network(config, shapes)
    vars(network).setdefault("shapes", shapes)
    return network


def compute_shapes(config: ModelConfig, layout: InputLayout) -> Shapes:
    example = layout.build_network_inputs(layout.make_example_batch(1))
    inputs = {name: tuple(values.shape[1:]) for name, values in example.items()}
    channels, frames, bins = inputs.get("audio", (0, config.clip, 0))
    return Shapes(
        channels=channels,
        frames=frames,
        bins=bins,
        rows_per_label=LABEL_HOP // (layout.variants[layout.stacked[0]].hop if layout.stacked else layout.hop),
        classes=len(config.classes),
        axes=4 if config.distance else 3,
        visual=tuple(config.list_features("video")),
        tracks=resolve_class(config.output, Output, "output").tracks,
        kinds=layout.kinds,
        inputs=inputs,
        array=layout.variants[layout.audio[0]].settings.get("array", ""),
        class_names=tuple(config.classes),
    )


def build_network(config: ModelConfig, shapes: Shapes) -> nn.Module:
    network_class = resolve_class(config.network, nn.Module, "network")
    raw_inputs = getattr(network_class, "raw_inputs", ())
    if raw_inputs and (config.standardize or config.list_features("audio") not in raw_inputs):
        choices = " or ".join(map(",".join, raw_inputs))
        raise SeldError(f"{config.network} takes {choices}, in that order and with standardise=false.")
    return _instantiate_network_or_output(network_class, config.network, shapes, config.options)


def build_output_format(config: ModelConfig, shapes: Shapes) -> Output:
    output_class = resolve_class(config.output, Output, "output")
    output = _instantiate_network_or_output(output_class, config.output, shapes, config.output_options)
    validate_output_methods(output, config)
    return output


def validate_output_methods(output: Output, config: ModelConfig) -> None:
    """Raise SeldError if the output lacks a method that the configuration needs."""
    output.require_methods("every run", *output.required_methods)
    if config.activity_weight:
        output.require_methods("an activity_weight above 0", "activity_loss")
    if config.inference.rotations > 1:
        output.require_methods(f"rotations={config.inference.rotations}", "rotate", "average")
    if config.inference.smoothing:
        output.require_methods("a smoothing above 0", "smooth")


def _instantiate_network_or_output(cls: Any, reference: str, shapes: Shapes, options: Settings) -> Any:
    try:
        return cls(shapes, **options)
    except (TypeError, ValueError, AssertionError, RuntimeError, ZeroDivisionError) as error:  # invalid layer sizes
        raise SeldError(
            f"Cannot build {reference} with the options {options}, for the inputs {shapes.inputs}: {error}."
        ) from error
