"""A ResNet that pools only over frequency, then Conformer layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seld_trainer.models.layers import MULTI_ACCDOA_HEAD, Head, make_conv_norm, make_mlp
from seld_trainer.shapes import Shapes

_STAGE_WIDTHS = (32, 64, 128, 256)
_HEAD_COUNT, _KERNEL_SIZE = 8, 31


class Residual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            make_conv_norm(in_channels, out_channels), make_conv_norm(out_channels, out_channels, relu=False)
        )
        self.skip = (
            nn.Identity() if in_channels == out_channels else make_conv_norm(in_channels, out_channels, 1, relu=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


class ConformerLayer(nn.Module):
    """Feed-forward, self-attention, convolution and feed-forward modules, on (batch, step, width).

    There is no positional encoding, since the convolution supplies position.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(5))
        self.ffn1, self.ffn2 = make_mlp(width, 4 * width, dropout), make_mlp(width, 4 * width, dropout)
        self.self_attn = nn.MultiheadAttention(width, _HEAD_COUNT, dropout, batch_first=True)
        self.conv_module = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(1),
            nn.Conv1d(width, width, _KERNEL_SIZE, padding="same", groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.ffn1(self.norms[0](x))) / 2
        query = self.norms[1](x)
        x = x + self.dropout(self.self_attn(query, query, query, need_weights=False)[0])
        x = x + self.dropout(self.conv_module(self.norms[2](x).mT).mT)
        return self.norms[4](x + self.dropout(self.ffn2(self.norms[3](x))) / 2)


class ResNetConformer(nn.Module):
    classifier_head = MULTI_ACCDOA_HEAD
    cpu_bfloat16 = True

    def __init__(self, shapes: Shapes, layers: int = 8, width: int = 256, dropout: float = 0.1) -> None:
        super().__init__()
        self.resnet = make_conv_norm(shapes.channels, _STAGE_WIDTHS[0])
        for in_channels, out_channels in zip((_STAGE_WIDTHS[0], *_STAGE_WIDTHS), _STAGE_WIDTHS, strict=False):
            self.resnet.extend(
                [Residual(in_channels, out_channels), Residual(out_channels, out_channels), nn.MaxPool2d((1, 2))]
            )
        self.projection = nn.Linear(_STAGE_WIDTHS[-1] * (shapes.bins // 16), width)
        self.layers = nn.Sequential(*(ConformerLayer(width, dropout) for _ in range(layers)))
        self.head = Head(width, shapes)
        self.rows_per_label = shapes.rows_per_label

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        maps = self.resnet(inputs["audio"])  # (batch, filter, frame, bin / 16)
        x = self.layers(self.projection(maps.transpose(1, 2).flatten(2)))  # (batch, frame, width)
        output = self.head(F.avg_pool1d(x.mT, self.rows_per_label).mT)  # (batch, step, track, axis, class)
        return torch.cat([output[:, :, :, :3].tanh(), output[:, :, :, 3:]], 3)
