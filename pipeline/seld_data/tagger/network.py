"""EfficientAT's `mn10_as` (Schmid, Koutini and Widmer, 2023): a MobileNetV3-Large for AudioSet's 527 classes."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig
from torchvision.ops import Conv2dNormActivation, SqueezeExcitation

from seld_data.errors import SeldError
from seld_data.storage.weights import read_tensors
from seld_data.tagger.spectrogram import BAND_COUNT, TAGGER_BAND_COUNT

EMBEDDING_SIZE, HIDDEN_SIZE, CLASS_COUNT = 960, 1280, 527

# Input channels, kernel size, expanded channels, output channels, squeeze-and-excitation, activation and stride.
_BLOCKS = (
    (16, 3, 16, 16, False, "RE", 1),
    (16, 3, 64, 24, False, "RE", 2),
    (24, 3, 72, 24, False, "RE", 1),
    (24, 5, 72, 40, True, "RE", 2),
    (40, 5, 120, 40, True, "RE", 1),
    (40, 5, 120, 40, True, "RE", 1),
    (40, 3, 240, 80, False, "HS", 2),
    (80, 3, 200, 80, False, "HS", 1),
    (80, 3, 184, 80, False, "HS", 1),
    (80, 3, 184, 80, False, "HS", 1),
    (80, 3, 480, 112, True, "HS", 1),
    (112, 3, 672, 112, True, "HS", 1),
    (112, 5, 672, 160, True, "HS", 2),
    (160, 5, 960, 160, True, "HS", 1),
    (160, 5, 960, 160, True, "HS", 1),
)
_BATCH_NORM_EPSILON = 1e-3
_MEAN_POWER = 0.02  # of a normalized spectrogram, which puts the tagger's floor of 1e-5 at 33 dB below the mean
_PADDING_GAIN = 0.7


class AudioTagger(nn.Module):
    """Maps mel power spectrograms of about 2 s to embeddings and AudioSet logits, independently of their level.

    It has no batch normalization, because `load_released_weights` folds that into the convolutions.
    """

    def __init__(self) -> None:
        super().__init__()
        blocks = [InvertedResidual(InvertedResidualConfig(*row, 1, 1.0), None, SqueezeExcitation) for row in _BLOCKS]
        self.features = nn.Sequential(
            Conv2dNormActivation(1, 16, 3, 2, norm_layer=None, activation_layer=nn.Hardswish),
            *blocks,
            Conv2dNormActivation(160, EMBEDDING_SIZE, 1, norm_layer=None, activation_layer=nn.Hardswish),
        )
        for module in list(self.features.modules()):
            if isinstance(module, Conv2dNormActivation) and module[0].kernel_size != (1, 1):
                module[0] = _CircularTimeConv2d(module[0])
        self.classifier = nn.Sequential(
            nn.Linear(EMBEDDING_SIZE, HIDDEN_SIZE), nn.Hardswish(), nn.Linear(HIDDEN_SIZE, CLASS_COUNT)
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, power: Tensor) -> Tensor:
        """Map (batch, band, frame) power to (batch, 960) embeddings, which `classifier` maps to logits."""
        return self.features(self.normalize_power(power)).mean((2, 3))

    @staticmethod
    def normalize_power(power: Tensor) -> Tensor:
        """Map (batch, band, frame) power to the (batch, 1, 128, frame) input of `features`."""
        power = power * (_MEAN_POWER / power.mean((1, 2), keepdim=True).clamp(min=1e-20))
        return (F.pad(power, (0, 0, 0, TAGGER_BAND_COUNT - BAND_COUNT))[:, None] + 1e-5).log_().add_(4.5).div_(5)

    def load_released_weights(self, path: Path) -> None:
        """Load a checkpoint with EfficientAT's parameter names."""
        released = {key.replace("conc_se_layers.0.", ""): value for key, value in read_tensors(path, torch).items()}
        layer_names = {"classifier.0": "classifier.2", "classifier.2": "classifier.5"}
        state: dict[str, Tensor] = {}
        try:
            for name, layer in self.named_modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    weight, bias = _read_layer_with_folded_norm(released, layer_names.get(name, name))
                    state |= {f"{name}.weight": weight.reshape(layer.weight.shape), f"{name}.bias": bias}
            self.load_state_dict(state)
        except (KeyError, RuntimeError):
            raise SeldError(f"{path} does not hold the weights of EfficientAT's mn10_as. Use that file.") from None


def _read_layer_with_folded_norm(state: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    """Return a layer's weight and bias. A layer without a bias is followed by a batch norm, which is folded in."""
    if f"{name}.bias" in state:
        return state[f"{name}.weight"], state[f"{name}.bias"]
    mean, variance, scale, shift = (
        state[f"{name.removesuffix('0')}1.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
    )
    weight, bias = nn.utils.fuse_conv_bn_weights(
        state[f"{name}.weight"], None, mean, variance, _BATCH_NORM_EPSILON, scale, shift
    )
    return weight, bias


class _CircularTimeConv2d(nn.Conv2d):
    """A convolution whose time axis is padded circularly, with the padding scaled by `_PADDING_GAIN`.

    The tagger was trained on 10 s with zero padding. On 2 s, zero padding saturates its outputs, and fully circular
    padding biases them towards noise classes. The gain approximates the edge effect of 10 s.
    """

    def __init__(self, original: nn.Conv2d) -> None:
        size, stride, padding = original.kernel_size[0], original.stride[0], (original.kernel_size[0] // 2, 0)
        super().__init__(original.in_channels, original.out_channels, size, stride, padding, groups=original.groups)

    def forward(self, input: Tensor) -> Tensor:
        width = self.kernel_size[1] // 2
        before, after = input[..., -width:] * _PADDING_GAIN, input[..., :width] * _PADDING_GAIN
        return super().forward(torch.cat([before, input, after], 3))
