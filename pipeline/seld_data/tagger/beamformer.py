"""Finds the strongest source directions ("looks") of an audio segment, and separates the sound from each.

It has no trainable parameters. The microphone enters only through its plane-wave responses, so one algorithm serves
every format. A Hermitian matrix is stored as the flattened sum of its real (symmetric) and imaginary (antisymmetric)
parts. In that packed form the trace of a product is a dot product.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seld_data.steering import build_fibonacci_sphere, compute_plane_wave_responses, fold_ambiguous_directions
from seld_data.tagger.spectrogram import FFT_SIZE, HOP, build_tagger_filters, select_covariance_channels
from seld_data.units import LABEL_HOP

FRAMES_PER_STEP = LABEL_HOP // HOP

_GRID_POINTS = 256  # about 13 degrees apart
_FOA_TO_STEREO = np.array([[1, 1, 0, 0], [1, -1, 0, 0]])  # coincident cardioids that face left and right
_SENSOR_NOISE = 3e-3  # relative to the diffuse field. It limits the gain of whitening for small arrays
_BANDS_PER_CELL = 2
_DIRECTNESS_EXPONENT = 2.5
_ONSET_FRAMES, _ONSET_EXPONENT = 4, 8
_NOISE_VOTES = 14  # per step, spread over the grid: an upper bound on the chance votes of noise
_DIAGONAL_LOADING = 0.15  # of the MVDR beamformer, relative to the mean eigenvalue
# The arguments of `compute_angular_kernel`.
_VOTE_CONCENTRATION, _SUPPRESSION_CONCENTRATION, _LOOK_CONCENTRATION = 9, 7, 10
_SMOOTHING_STEPS = 5  # of a look's direction
_SEGMENT_DIRECTION_WEIGHT = 0.3


class Beams(NamedTuple):
    """The looks of each segment, in decreasing order of strength. A step is one label frame."""

    power: Tensor  # (segment, look, band, frame): the tagger's input, at an arbitrary level
    directions: Tensor  # (segment, look, step, xyz), unit vectors
    strength: Tensor  # (segment, look, step): the votes near the look beyond those of noise, from 0 to 59


class Beamformer(nn.Module):
    """Maps the `covariance` feature, (segment, frame, channel pair, band), to `Beams`.

    Args:
        microphone: A name from `seld_data.microphones`.
        look_count: The number of looks per segment.
    """

    whitening: Tensor  # (band, pair, pair): the linear map that makes a diffuse field's covariance the identity
    plane_waves: Tensor  # (point, band, pair): whitened covariances, scaled to unit trace
    array_gain: Tensor  # (point, band): their traces before that scaling
    noise_fit: Tensor  # (cell band,): the best fit of a plane wave to diffuse or uncorrelated noise
    grid: Tensor  # (point, xyz), folded where the microphone is ambiguous

    def __init__(self, microphone: str, look_count: int = 3) -> None:
        super().__init__()
        self.look_count, self.channel_count = look_count, len(select_covariance_channels(microphone))
        for name, values in _compute_beamformer_buffers(microphone).items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, covariance: Tensor) -> Beams:
        covariance = self._whiten_covariance(covariance)
        power = self._compute_trace(covariance)[..., 0].clamp(min=1e-12)
        votes = self._compute_direction_votes(covariance, power)
        look_indices = self._select_look_directions(votes)
        nearby = compute_angular_kernel(self.grid[look_indices], self.grid, _LOOK_CONCENTRATION)
        vectors = (nearby[:, :, None] * votes.square()[:, None]) @ self.grid  # (segment, look, step, xyz)
        smoothed = F.avg_pool2d(vectors, (_SMOOTHING_STEPS, 1), 1, (_SMOOTHING_STEPS // 2, 0))
        directions = F.normalize(smoothed + _SEGMENT_DIRECTION_WEIGHT * vectors.mean(2, keepdim=True), dim=3)
        strength = (nearby @ votes.mT - _NOISE_VOTES * nearby.mean(2, keepdim=True)).clamp(min=0)
        return Beams(self._compute_beam_power(covariance, power, look_indices), directions, strength)

    def _whiten_covariance(self, covariance: Tensor) -> Tensor:
        """Return (band, segment, frame, pair), scaled so that each segment has a mean trace of 1."""
        by_band = covariance.flatten(0, 2).T.contiguous()  # torch transposes a matrix faster than it permutes axes
        whitened = (by_band.unflatten(1, (-1, covariance.shape[2])) @ self.whitening).view(-1, *covariance.shape[:3])
        return whitened / self._compute_trace(whitened.mean(0).mean(1, keepdim=True)).clamp(min=1e-20)

    def _compute_trace(self, packed: Tensor) -> Tensor:
        return packed[..., :: self.channel_count + 1].sum(-1, keepdim=True)

    def _compute_direction_votes(self, covariance: Tensor, power: Tensor) -> Tensor:
        """Return (segment, step, point). Each time-frequency cell casts up to one vote, and a diffuse cell none.

        Within a cell, frames whose power rises dominate, because the direct sound arrives before its reflections.
        """
        padded = F.pad(power, (_ONSET_FRAMES, 0), "replicate")
        previous_sum = sum(padded[..., offset : offset - _ONSET_FRAMES] for offset in range(_ONSET_FRAMES))
        rise = power / (power + previous_sum / _ONSET_FRAMES)
        weights = rise.clamp(min=0.01) ** _ONSET_EXPONENT / power
        steps = (weights[..., None] * covariance).unflatten(2, (-1, FRAMES_PER_STEP)).sum(3)
        cells = steps.flatten(1, 2).unflatten(0, (-1, _BANDS_PER_CELL))  # (cell band, band, segment * step, pair)
        cells = cells / self._compute_trace(cells.sum(1, keepdim=True)).clamp(min=1e-12)
        # The fraction of a cell's power that a plane wave from each point explains.
        fit = torch.einsum("cbtp,gcbp->ctg", cells, self.plane_waves.unflatten(1, (-1, _BANDS_PER_CELL)))
        best_fit, noise_fit = fit.amax(2, keepdim=True), self.noise_fit[:, None, None]
        directness = ((best_fit - noise_fit) / (1 - noise_fit).clamp(min=0.3)).clamp(min=0)
        contrast = (best_fit - fit.mean(2, keepdim=True)).clamp(min=0.2)
        distribution = (fit * (_VOTE_CONCENTRATION / contrast)).softmax(2)
        return (directness**_DIRECTNESS_EXPONENT * distribution).sum(0).unflatten(0, steps.shape[1:3])

    def _select_look_directions(self, votes: Tensor) -> Tensor:
        """Return (segment, look) grid indices. Each peak suppresses the votes around it before the next is picked."""
        remaining, indices = votes.mean(1), []
        for _ in range(self.look_count):
            indices.append(remaining.argmax(1))
            nearby = compute_angular_kernel(self.grid[indices[-1]], self.grid, _SUPPRESSION_CONCENTRATION)
            remaining = remaining * (1 - nearby).square()
        return torch.stack(indices, 1)

    def _compute_beam_power(self, covariance: Tensor, power: Tensor, look_indices: Tensor) -> Tensor:
        """Return the power of an MVDR beam per look, masked by each bin's fit to a plane wave from that look."""
        plane_waves = self.plane_waves[look_indices].permute(2, 0, 1, 3)  # (band, segment, look, pair)
        mean = covariance.mean(2, keepdim=True)
        mean = mean * (self.channel_count / self._compute_trace(mean).clamp(min=1e-12))
        identity = torch.eye(2 * self.channel_count, device=covariance.device)
        inverse = _invert_matrices(self._unpack_hermitian(mean) + _DIAGONAL_LOADING * identity)
        steered = inverse @ self._unpack_hermitian(plane_waves)
        weights = self._pack_hermitian(steered @ inverse) / self._compute_trace(self._pack_hermitian(steered)).square()
        weights = weights / self.array_gain[look_indices].permute(2, 0, 1)[..., None]
        fit, beams = (torch.cat([plane_waves, weights], 2) @ covariance.mT).chunk(2, 2)
        # The mask is the fit to the power 0.75: a higher exponent separates better, and a lower distorts timbre less.
        root = (fit / power[:, :, None]).clamp(0, 1).sqrt()
        return (beams.clamp(min=0) * root * root.sqrt()).permute(1, 2, 0, 3)

    def _unpack_hermitian(self, packed: Tensor) -> Tensor:
        """Return the real form [[re, -im], [im, re]] of each matrix, because ONNX has no complex numbers."""
        square = packed.unflatten(-1, (self.channel_count, self.channel_count))
        real, imaginary = (square + square.mT) / 2, (square - square.mT) / 2
        return torch.cat([torch.cat([real, -imaginary], -1), torch.cat([imaginary, real], -1)], -2)

    def _pack_hermitian(self, matrices: Tensor) -> Tensor:
        real, imaginary = matrices[..., : self.channel_count].chunk(2, -2)
        return (real + imaginary).flatten(-2)


def compute_angular_kernel(directions: Tensor, others: Tensor, concentration: float) -> Tensor:
    """Return exp(concentration * (cos(angle) - 1)) for every pair of unit vectors."""
    return ((directions @ others.mT - 1) * concentration).exp()


def _invert_matrices(matrices: Tensor) -> Tensor:
    """Invert positive definite matrices by Gauss-Jordan elimination, because ONNX has no matrix inverse."""
    size = matrices.shape[-1]
    identity = torch.eye(size, device=matrices.device)
    augmented = torch.cat([matrices, identity.expand_as(matrices)], -1)
    for index in range(size):
        row, column = augmented[..., index : index + 1, :], augmented[..., index : index + 1]
        augmented = augmented - (column - identity[:, index : index + 1]) * (row / row[..., index : index + 1])
    return augmented[..., size:]


def _compute_beamformer_buffers(microphone: str) -> dict[str, np.ndarray]:
    """Return the buffers of `Beamformer`."""

    def pack_matrices(matrices: np.ndarray) -> np.ndarray:
        return (matrices.real + matrices.imag).reshape(*matrices.shape[:-2], -1)

    grid, filters = build_fibonacci_sphere(_GRID_POINTS), build_tagger_filters()
    if microphone == "stereo":
        responses = _FOA_TO_STEREO @ compute_plane_wave_responses("foa", grid, FFT_SIZE)
    else:
        responses = compute_plane_wave_responses(microphone, grid, FFT_SIZE)[:, select_covariance_channels(microphone)]
    size = responses.shape[1]
    products = pack_matrices(np.einsum("fig,fjg->fgij", responses, responses.conj()))
    plane_waves = np.tensordot(filters / filters.sum(0), products, (0, 0))  # (band, point, pair)

    units = np.eye(size * size).reshape(-1, size, size)
    basis = (units + units.mT + 1j * (units - units.mT)) / 2  # the matrix that each packed value stands for
    diffuse = np.tensordot(plane_waves.mean(1), basis, 1)
    values, vectors = np.linalg.eigh(diffuse + _SENSOR_NOISE * np.eye(size))
    inverse_root = ((vectors / np.sqrt(values)[:, None]) @ vectors.conj().mT)[:, None]
    whitening = pack_matrices(inverse_root @ basis @ inverse_root)

    plane_waves = plane_waves @ whitening
    gain = plane_waves[..., :: size + 1].sum(2, keepdims=True)
    noises = np.stack([plane_waves.mean(1), np.eye(size).ravel() @ whitening], 2)  # diffuse, and uncorrelated
    noise_fit = (plane_waves / gain @ (noises / noises[:, :: size + 1].sum(1, keepdims=True))).max((1, 2))
    return {
        "whitening": whitening,
        "plane_waves": np.ascontiguousarray((plane_waves / gain).swapaxes(0, 1)),
        "array_gain": gain[..., 0].T,
        "noise_fit": noise_fit.reshape(-1, _BANDS_PER_CELL).mean(1),
        "grid": fold_ambiguous_directions(microphone, grid),
    }
