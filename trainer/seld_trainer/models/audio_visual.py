"""The DCASE 2023 audio-visual baseline, and Wang et al.'s residual and depth-wise separable forms of it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seld_data.errors import SeldError
from seld_trainer.models.layers import MULTI_ACCDOA_HEAD, ConvPool, Head, Separable, make_conv_norm
from seld_trainer.shapes import Shapes

_FILTERS, _HIDDEN = 64, 256
_STAGES = (((5, 5), (4, 4)), ((3, 5), (2, 4)), ((3, 3), (2, 2)))  # kernel and stride of each down-sampling
_VISUAL_HIDDEN = {"yolox": _FILTERS}  # the hidden width of a visual embedding, where it is not _HIDDEN


class Downsample(nn.Module):
    """A strided convolution added to the max pool."""

    def __init__(self, kernel: tuple[int, int], stride: tuple[int, int]) -> None:
        super().__init__()
        self.conv = make_conv_norm(_FILTERS, _FILTERS, kernel, stride)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, self.stride, ceil_mode=True) + self.conv(x)


def _build_encoder(kind: str, channels: int) -> nn.Sequential:
    stages = list(zip((channels, _FILTERS, _FILTERS), _STAGES, strict=True))
    if kind == "plain":
        return nn.Sequential(*(ConvPool(width, _FILTERS, stride, bias=False) for width, (_, stride) in stages))
    if kind == "residual":
        return nn.Sequential(
            *(part for width, stage in stages for part in (make_conv_norm(width, _FILTERS), Downsample(*stage)))
        )
    if kind == "separable":
        blocks = (part for stage in _STAGES for part in (Separable(_FILTERS, _FILTERS), Downsample(*stage)))
        return nn.Sequential(Separable(channels, _FILTERS), *blocks)
    raise SeldError(f"options.encoder must be plain, residual or separable, not {kind!r}.")


def _build_embedding(name: str, shapes: Shapes) -> nn.Sequential:
    hidden = _VISUAL_HIDDEN.get(name, _HIDDEN)
    return nn.Sequential(nn.Linear(math.prod(shapes.inputs[name][1:]), hidden), nn.Linear(hidden, _FILTERS))


class AudioVisualCrnn(nn.Module):
    """Each visual feature of the clip's first frame is embedded, concatenated with the audio, and fed to a GRU."""

    classifier_head = MULTI_ACCDOA_HEAD
    cpu_bfloat16 = True

    def __init__(self, shapes: Shapes, encoder: str = "plain") -> None:
        super().__init__()
        self.encoder = _build_encoder(encoder, shapes.channels)
        self.visual = shapes.visual
        self.embeddings = nn.ModuleDict(
            {name.replace(".", "_"): _build_embedding(name, shapes) for name in shapes.visual}
        )
        width = _FILTERS * (2 if shapes.visual else 1)
        self.grus = nn.ModuleList(
            nn.GRU(width, _HIDDEN, batch_first=True, bidirectional=True) for _ in range(len(shapes.visual) or 1)
        )
        self.head = Head(2 * _HIDDEN, shapes)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        encoded = self.encoder(inputs["audio"])  # (batch, filter, frame / 16, bin / 32)
        # Unlike mean(), a pool keeps the gradient channels-last, without which the layers below are twice as slow.
        audio = F.avg_pool2d(encoded, (1, encoded.shape[3])).flatten(2).mT  # (batch, frame / 16, filter)
        visual = [
            embed(inputs[name][:, 0].flatten(1))[:, None].expand_as(audio)
            for name, embed in zip(self.visual, self.embeddings.values(), strict=True)
        ]
        branches = [torch.cat([audio, embedding], 2) for embedding in visual] or [audio]
        summed = torch.stack([gru(branch)[0] for gru, branch in zip(self.grus, branches, strict=True)]).sum(0)
        return self.head(summed).repeat_interleave(16, 1)  # (batch, frame, track, axis, class)
