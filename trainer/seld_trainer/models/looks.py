"""Look directions, in the beamforming sense: a clip's dominant directions of arrival. It has no parameters."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_GRID_SIZE = 96  # candidate directions, about 20 degrees apart
_CONCENTRATION = 15  # a cell's vote halves 17 degrees from its direction
_SUPPRESSION = 5  # a selected look suppresses the votes within about 35 degrees of it


def _make_sphere_grid(count: int, device: torch.device) -> Tensor:
    """Evenly spread unit vectors, along a spiral."""
    index = torch.arange(count, device=device) + 0.5
    height, azimuth = 1 - 2 * index / count, index * math.pi * (3 - 5**0.5)
    radius = (1 - height.square()).sqrt()
    return torch.stack([radius * azimuth.cos(), radius * azimuth.sin(), height], 1)


def compute_norm(vectors: Tensor, axis: int) -> Tensor:
    """The Euclidean norm along an axis, which is kept. Its gradient is finite at zero."""
    return (vectors.square().sum(axis, keepdim=True) + 1e-12).sqrt()


@torch.no_grad()
def find_look_directions(intensity: Tensor, level: Tensor, cell: tuple[int, int], look_count: int) -> Tensor:
    """The `look_count` strongest directions of each clip, as (batch, look, xyz) unit vectors.

    `intensity` is (batch, xyz, frame, bin), of up to unit length, and `level` is (batch, 1, frame, bin) in dB. Both are
    pooled into time-frequency cells of `cell` frames and bins. Each cell votes for its direction, with more weight the
    louder and the less diffuse it is. Peaks are then selected by non-maximum suppression.
    """
    prominence = ((level - level.mean(2, keepdim=True)) / 8).clamp_(-3, 2).exp_()  # above the bin's mean level
    flux = F.avg_pool2d(intensity * (intensity.square().sum(1, keepdim=True) * prominence), cell).flatten(2)
    strength = compute_norm(flux, 1)  # (batch, 1, cell), like the weights
    directions = flux / strength  # (batch, xyz, cell)
    weights = strength.sqrt() * F.avg_pool2d(intensity, cell).flatten(2).square().sum(1, keepdim=True)
    grid = _make_sphere_grid(_GRID_SIZE, intensity.device)
    kernel = (directions.mT.contiguous() @ (grid.T * _CONCENTRATION)).sub_(_CONCENTRATION).exp_()
    votes = (weights @ kernel)[:, 0]  # (batch, grid)
    looks = []
    for _ in range(look_count):
        proximity = ((grid[votes.argmax(1), None] @ directions - 1) * _CONCENTRATION).exp_()
        looks.append(F.normalize((directions * (proximity * weights)).sum(2)))
        votes = votes * (1 - ((looks[-1] @ grid.T - 1) * _SUPPRESSION).exp_()).square_()
    return torch.stack(looks, 1)
