"""A small network on a frozen pretrained encoder. The embeddings give the class, and mel and iv the direction.

The encoder runs once, when features are cached, and needs the `encoder` extra. From this directory:

    seld features CORPUS --cache CACHE --model frozen_encoder.toml
    seld train --model frozen_encoder.toml --cache CACHE --out RUN
"""

import torch
from torch import nn

from seldkit import Shapes


class FrozenEncoder(nn.Module):
    def __init__(self, shapes: Shapes, width: int = 64):
        super().__init__()
        self.shapes = shapes
        self.spatial = nn.Sequential(
            nn.Conv2d(shapes.channels, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.AvgPool2d((shapes.rows_per_label, 8)),  # to one step for each label frame
        )
        self.project = nn.Linear(shapes.inputs["encoder"][-1], width)
        self.gru = nn.GRU(16 * (shapes.bins // 8) + width, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, shapes.tracks * shapes.axes * shapes.classes)

    def forward(self, inputs):
        """From "audio", (batch, channel, frame, bin), and "encoder", (batch, row, embedding), to multi-ACCDOA."""
        spatial_features = self.spatial(inputs["audio"]).transpose(1, 2).flatten(2)  # (batch, step, feature)
        embeddings = self.project(inputs["encoder"]).relu()  # (batch, row, width)
        embeddings = nn.functional.adaptive_avg_pool1d(
            embeddings.mT, spatial_features.shape[1]
        ).mT  # (batch, step, width)
        x = self.head(self.gru(torch.cat([spatial_features, embeddings], 2))[0])
        return x.unflatten(2, (self.shapes.tracks, self.shapes.axes, self.shapes.classes))
