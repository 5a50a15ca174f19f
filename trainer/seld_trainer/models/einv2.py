"""The event-independent network, version 2 (EINV2), of Cao et al. It goes with the output `TrackWise`.

One branch detects events (SED) from the spectrograms. Another estimates directions of arrival (DOA) from all
channels. Cross-stitch units mix the branches, and every track has separate Conformer layers in both.
"""

import torch
from torch import Tensor, nn

from seld_trainer.models.conformer import ConformerLayer
from seld_trainer.models.layers import make_conv_norm
from seld_trainer.shapes import Shapes


class CrossStitch(nn.Module):
    """Each channel of each branch becomes a learned weighted sum of that channel in the two branches."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[0.9, 0.1], [0.1, 0.9]])[..., None].repeat(1, 1, channels))

    def forward(self, sed: Tensor, doa: Tensor) -> tuple[Tensor, Tensor]:
        """Both are (batch, channel, ...)."""
        weight = self.weight.view(2, 2, -1, *[1] * (sed.ndim - 2))
        return sed * weight[0, 0] + doa * weight[0, 1], sed * weight[1, 0] + doa * weight[1, 1]


def _build_encoder(channels: int, widths: list[int], rows_per_label: int) -> nn.ModuleList:
    """Blocks of two convolutions. Each halves the bins, and the first also pools to one step per label frame."""
    return nn.ModuleList(
        nn.Sequential(make_conv_norm(a, b), make_conv_norm(b, b), nn.AvgPool2d((1 if index else rows_per_label, 2)))
        for index, (a, b) in enumerate(zip([channels, *widths], widths, strict=False))
    )


class Track(nn.Module):
    """From the two branches' (batch, step, width) to one track's class logits and its direction."""

    def __init__(self, shapes: Shapes, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.sed, self.doa = (nn.Sequential(*(ConformerLayer(width, dropout) for _ in range(layers))) for _ in range(2))
        self.stitch = CrossStitch(width)
        self.sed_head, self.doa_head = nn.Linear(width, shapes.classes), nn.Linear(width, shapes.axes)
        nn.init.constant_(self.sed_head.bias, -3.0)  # a class is usually silent

    def forward(self, sed: Tensor, doa: Tensor) -> tuple[Tensor, Tensor]:
        sed, doa = self.stitch(self.sed(sed).mT, self.doa(doa).mT)
        position = self.doa_head(doa.mT)  # (batch, step, axis)
        return self.sed_head(sed.mT), torch.cat([position[..., :3].tanh(), position[..., 3:]], 2)


class Einv2(nn.Module):
    """`width` is the number of filters in the first of four blocks. It doubles in each of the others."""

    cpu_bfloat16 = True

    def __init__(self, shapes: Shapes, width: int = 32, layers: int = 1, dropout: float = 0.1) -> None:
        super().__init__()
        if shapes.bins < 16:
            raise ValueError("it needs at least 16 bins")
        widths = [width * 2**index for index in range(4)]
        levels = [index for index, kind in enumerate(shapes.kinds) if kind in ("db", "magnitude")]
        self.sed_channels: Tensor
        self.register_buffer("sed_channels", torch.tensor(levels or range(shapes.channels)), persistent=False)
        self.sed_blocks = _build_encoder(len(self.sed_channels), widths, shapes.rows_per_label)
        self.doa_blocks = _build_encoder(shapes.channels, widths, shapes.rows_per_label)
        self.stitches = nn.ModuleList(CrossStitch(channels) for channels in widths[:-1])
        self.tracks = nn.ModuleList(Track(shapes, widths[-1], layers, dropout) for _ in range(shapes.tracks))
        self.classifier_head = {
            f"tracks.{track}.{name}": axes
            for track in range(shapes.tracks)
            for name, axes in (("sed_head", ("class",)), ("doa_head", ("axis",)))
        }

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        doa = inputs["audio"]  # (batch, channel, frame, bin)
        sed = doa[:, self.sed_channels].contiguous(memory_format=torch.channels_last)
        for index, stitch in enumerate(self.stitches):
            sed, doa = stitch(self.sed_blocks[index](sed), self.doa_blocks[index](doa))
        sed, doa = self.sed_blocks[-1](sed).mean(3).mT, self.doa_blocks[-1](doa).mean(3).mT  # (batch, step, width)
        logits, positions = zip(*(track(sed, doa) for track in self.tracks), strict=True)
        return {"sed": torch.stack(logits, 2), "doa": torch.stack(positions, 2)}  # (batch, step, track, class or axis)
