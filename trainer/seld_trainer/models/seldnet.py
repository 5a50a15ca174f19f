"""The official baselines of 2022 to 2025, and Wu et al.'s MLP-Mixer CRNN, which adds layers to the first."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from seld_trainer.models.layers import MULTI_ACCDOA_HEAD, ConvPool, Head, make_mlp
from seld_trainer.shapes import Shapes

_FILTERS, _WIDTH, _HEAD_COUNT = 64, 128, 8


class MixerLayer(nn.Module):
    def __init__(self, token_count: int, width: int, hidden_width: int) -> None:
        """`hidden_width` is that of the channel MLP. The token MLP has a quarter of it."""
        super().__init__()
        self.token_norm, self.token_mlp = nn.LayerNorm(width), make_mlp(token_count, hidden_width // 4)
        self.channel_norm, self.channel_mlp = nn.LayerNorm(width), make_mlp(width, hidden_width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.token_mlp(self.token_norm(x).mT.contiguous()).mT
        return x + self.channel_mlp(self.channel_norm(x))


class BypassedMixer(nn.Module):
    """A Mixer whose output is added to its input, (batch, step, width). That output starts at zero, as do the MLPs'.

    The network is therefore initialized to the baseline, and the GRU always receives the CNN's feature maps.
    """

    def __init__(self, token_count: int, width: int, hidden_width: int, layer_count: int) -> None:
        super().__init__()
        layers, norm = [MixerLayer(token_count, width, hidden_width) for _ in range(layer_count)], nn.LayerNorm(width)
        self.body = nn.Sequential(nn.Linear(width, width), *layers, norm)
        for last in (norm, *(part[-1] for layer in layers for part in (layer.token_mlp, layer.channel_mlp))):
            for parameter in last.parameters():
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class AttentionLayer(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(_WIDTH, _HEAD_COUNT, dropout, batch_first=True)
        self.norm = nn.LayerNorm(_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.self_attn(x, x, x, need_weights=False)[0])


class SeldNet(nn.Module):
    classifier_head = MULTI_ACCDOA_HEAD
    cpu_bfloat16 = True

    def __init__(
        self,
        shapes: Shapes,
        mixer_layers: int = 0,
        attention_layers: int = 0,
        dropout: float = 0.05,
        mixer_bypass: bool = True,
        mixer_width: int = 256,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            ConvPool(_FILTERS if index else shapes.channels, _FILTERS, pool)
            for index, pool in enumerate([(shapes.rows_per_label, 4), (1, 4), (1, 2)])
        )
        self.dropout = nn.Dropout2d(dropout)
        width = _FILTERS * (shapes.bins // 32)
        self.mixer: nn.Module = nn.Sequential()
        token_count = shapes.frames // shapes.rows_per_label  # a token is one step's filters and remaining bins
        if mixer_layers and mixer_bypass:
            self.mixer = BypassedMixer(token_count, width, mixer_width, mixer_layers)
        elif mixer_layers:
            layers = [MixerLayer(token_count, _WIDTH, mixer_width) for _ in range(mixer_layers)]
            self.mixer, width = nn.Sequential(nn.Linear(width, _WIDTH), *layers, nn.LayerNorm(_WIDTH)), _WIDTH
        self.gru = nn.GRU(width, _WIDTH, 2, batch_first=True, dropout=dropout, bidirectional=True)
        self.attention = nn.Sequential(*(AttentionLayer(dropout) for _ in range(attention_layers)))
        self.hidden = nn.Linear(_WIDTH, _WIDTH)
        self.head = Head(_WIDTH, shapes)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        x = inputs["audio"]  # (batch, channel, frame, bin)
        for block in self.blocks:
            x = self.dropout(block(x))  # at the end, (batch, filter, label frame, bin / 32)
        forward, backward = self.gru(self.mixer(x.transpose(1, 2).flatten(2)))[0].tanh().chunk(2, -1)
        return self.apply_output_activation(self.head(self.hidden(self.attention(forward * backward))))

    def apply_output_activation(self, output: Tensor) -> Tensor:
        """The output is (batch, step, track, axis, class). The 2024 form, with distance, has no tanh."""
        return output.tanh() if output.shape[3] == 3 else output


class StereoSeldNet(SeldNet):
    """The 2025 baseline. It predicts x and y through a tanh, and the distance through a ReLU, but no z."""

    def __init__(self, shapes: Shapes, attention_layers: int = 2, dropout: float = 0.05) -> None:
        super().__init__(replace(shapes, axes=shapes.axes - 1), 0, attention_layers, dropout)

    def apply_output_activation(self, output: Tensor) -> Tensor:
        """From (batch, step, track, x y distance, class) to multi-ACCDOA with z = 0."""
        plane, distance = output[:, :, :, :2].tanh(), output[:, :, :, 2:].relu()
        return torch.cat([plane, torch.zeros_like(plane[:, :, :, :1]), distance], 3)
