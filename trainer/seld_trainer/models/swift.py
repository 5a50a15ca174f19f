"""swift: a small CRNN that classifies the sound arriving from each of a few look directions.

An ordinary CRNN has to learn, for every class and direction, to separate overlapping sources and to copy a direction
from its input to its output. Here the intensity vectors give a few look directions. One small CRNN, shared by all the
looks, takes the spectrogram weighted towards each. It gives class logits and attention weights over time-frequency
cells. The weighted sum of the cells' intensity vectors is the direction at each step, so a source may move.

In the shapes below, a step is one label frame, w is the option `width`, and "batch * look" is the two axes merged.
"""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seld_data.errors import SeldError
from seld_data.features.boxes import compute_centers_and_sizes
from seld_data.microphones import get_unobservable_axes
from seld_data.units import TRACKS
from seld_trainer.accdoa import find_active_tracks
from seld_trainer.models.layers import make_conv_norm
from seld_trainer.models.looks import compute_norm, find_look_directions
from seld_trainer.shapes import Shapes

_SMOOTHING_FRAMES = 7  # label frames over which a direction is averaged
_INTENSITY_SCALE = 31.25  # brings a plane wave's mel-filtered intensity to unit length
_BEAM_SHARPNESS = 3  # a cell 40 degrees from a look has half the weight
_BAND_COUNT = 4  # frequency ranges of the readout
_DISTANCE_GRADIENT_SCALE = 0.1  # the factor on the distance's gradient


class Swift(nn.Module):
    raw_inputs = ["mel", "iv"], ["mel", "piv"], ["mel", "stereo_cues"]
    classifier_head: ClassVar = {"head": ("axis", "class"), "person_attention": ("class",)}
    optional_modules = ("person_attention",)  # swift-av may be initialized from swift
    cpu_bfloat16 = True

    def __init__(
        self,
        shapes: Shapes,
        width: int = 24,
        looks: int = 3,
        dropout: float = 0.2,
        look_weight: float = 1.0,
        pool: bool = True,
    ) -> None:
        """`look_weight` is the weight of `compute_look_loss` in training.

        With `pool`, the last maps are pooled over frequency rather than flattened, which makes them invariant
        to pitch. A learned embedding of each bin gives the convolutions its position.
        """
        super().__init__()
        self.look_weight, self.takes_labels = look_weight, look_weight > 0
        if shapes.bins % 16 or shapes.frames % shapes.rows_per_label or looks < TRACKS:
            raise SeldError("swift takes a multiple of 16 bands, clips of whole label frames, and 3 or more looks.")
        if shapes.kinds.count("vector") != 3:
            raise SeldError("swift needs as many bands in its intensity vectors as in mel. Set both features' bands.")
        self.shapes, self.looks, self.cell = shapes, looks, (shapes.rows_per_label, 2)
        self.norm = nn.BatchNorm1d(shapes.bins, affine=False)
        self.scene_conv = nn.Conv2d(2, width, (self.cell[0] + 2, 4), self.cell, 1, bias=False)
        self.look_conv = nn.Conv2d(2, width, (self.cell[0] + 2, 4), self.cell, 1, bias=False)
        self.fine = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        self.middle = make_conv_norm(width, 2 * width, 3, (1, 2))
        self.coarse = nn.Sequential(
            make_conv_norm(2 * width, 3 * width, 3, (1, 2)), make_conv_norm(3 * width, 4 * width, 3, (1, 2))
        )
        self.bin_embedding = nn.Parameter(torch.zeros(width, 1, shapes.bins // 2)) if pool else None
        self.projection = nn.Linear(4 * width * (2 if pool else shapes.bins // 16), 6 * width)
        self.cross_look = nn.Linear(6 * width, 6 * width)
        self.gru = nn.GRU(6 * width, 3 * width, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(6 * width, (shapes.axes - 1) * shapes.classes)
        nn.init.constant_(self.head.bias[: 2 * shapes.classes], -3.5)  # a class is usually silent
        self.fine_attention, self.middle_attention = nn.Linear(width, 1), nn.Linear(2 * width, 2)
        self.log_look_weight = nn.Parameter(torch.tensor(-1.2))  # the look's weight in a direction
        self.person_attention = PersonAttention(shapes.classes) if "yolox" in shapes.visual else None
        self.readout = (
            DirectionCorrection(shapes.array) if shapes.array and len(get_unobservable_axes(shapes.array)) else None
        )

    def forward(self, inputs: dict[str, Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        """From "audio", (batch, channel, frame, bin), to multi-ACCDOA, (batch, step, track, axis, class).

        If it is given "labels", it also returns an auxiliary loss.
        """
        with torch.autocast(inputs["audio"].device.type, enabled=False):
            intensity, looks, scene, views = self.compute_look_features(inputs["audio"].contiguous())
        look_shape = looks.shape[0], self.looks

        # Convolutions. Sums and linear layers work on permuted maps, which keeps their memory channels-last.
        shared = self.scene_conv(scene).permute(0, 2, 3, 1)[:, None]  # (batch, 1, step, bin / 2, w)
        fine = self.look_conv(views).permute(0, 2, 3, 1).unflatten(0, look_shape) + shared
        fine = self.fine(fine.flatten(0, 1).permute(0, 3, 1, 2))  # (batch * look, w, step, bin / 2)
        embedded = fine if self.bin_embedding is None else fine + self.bin_embedding.to(fine.dtype)
        middle = self.middle(embedded)  # (batch * look, 2w, step, bin / 4)
        coarse = self.coarse(middle).permute(0, 2, 3, 1)  # (batch * look, step, bin / 16, 4w)
        if self.bin_embedding is not None:
            coarse = torch.stack([coarse.amax(2), coarse.mean(2)], 2)

        # Classification. The cross-look layer adds the mean over all looks to each.
        steps = self.projection(coarse.flatten(2)).unflatten(0, look_shape)  # (batch, look, step, 6w)
        steps = self.dropout((steps + self.cross_look(steps.relu().mean(1, keepdim=True))).relu()).flatten(0, 1)
        logits = self.head(self.dropout(steps + self.gru(steps)[0]))  # (batch * look, step, 2 or 3 * class)

        # Attention over frequency, as logarithms: (batch * look, step, bin / 2).
        weights = self.fine_attention(fine.permute(0, 2, 3, 1))[..., 0]
        weights = weights + self.middle_attention(middle.permute(0, 2, 3, 1)).flatten(2)

        with torch.autocast(looks.device.type, enabled=False):
            logits, weights = (x.float().unflatten(0, look_shape).transpose(1, 2) for x in (logits, weights))
            directions = self._estimate_directions(weights, intensity, looks)
            tracks = self._assign_looks_to_tracks(logits, directions, inputs)
            if "labels" not in inputs:
                return tracks
            return tracks, self.look_weight * compute_look_loss(logits, directions + looks[:, None], inputs["labels"])

    def compute_look_features(self, audio: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The look directions, and the CRNN's two inputs, which are rotation-invariant.

        Returns:
            intensity: (batch, xyz, frame, bin).
            looks: (batch, look, xyz), unit vectors.
            scene: (batch, 2, frame, bin), the loudness and the directness, which all looks share.
            views: (batch * look, 2, frame, bin), the intensity along each look and the loudness within its beam.
        """
        level = (audio[:, :-3] * (math.log(10) / 10)).exp_().mean(1, keepdim=True).log10_().mul_(10)  # dB
        intensity = audio[:, -3:].roll(1, 1).mul_(_INTENSITY_SCALE)  # the features are in the order y, z, x
        looks = find_look_directions(intensity, level, self.cell, self.looks)
        loudness = self.norm(level.flatten(0, 2)).view_as(level)  # (batch, 1, frame, bin), like the directness
        directness = compute_norm(intensity, 1)  # 1 for a plane wave, and 0 in a diffuse field
        along = (looks @ intensity.flatten(2)).unflatten(2, level.shape[2:])  # (batch, look, frame, bin)
        in_beam = (along - directness).mul_(_BEAM_SHARPNESS).exp_().mul_(loudness + 1.5)
        scene, views = (
            torch.stack(pair, -1).mul_(2).flatten(0, 1).permute(0, 3, 1, 2)
            for pair in ((loudness, directness), (along, in_beam))
        )
        return intensity, looks, scene, views

    def _estimate_directions(self, weights: Tensor, intensity: Tensor, looks: Tensor) -> Tensor:
        """Unit vectors, (batch, step, look, xyz), from attention weights that are (batch, step, look, bin / 2)."""
        cells = F.avg_pool2d(intensity, self.cell).permute(0, 2, 3, 1)  # (batch, step, bin / 2, xyz)
        weights = weights.clamp(max=15).exp()
        directions = _normalize_vectors(
            _normalize_vectors(_smooth_over_time(weights @ cells), 3) + self.log_look_weight.exp() * looks[:, None], 3
        )
        return self.readout(directions, weights, cells) if self.readout else directions

    def _assign_looks_to_tracks(self, logits: Tensor, directions: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """Multi-ACCDOA, from each look's logits and direction.

        Every track of a class takes the look where that class is likeliest, unless track k finds a further source of
        the class in look k. Training makes both choices softly, so that they have gradients. A blend of two directions
        is neither of them, so evaluation makes hard choices.
        """
        tracks = self.shapes.tracks
        presence, further, *distance = logits.split(self.shapes.classes, 3)  # each (batch, step, look, class)
        best = (2 * presence).softmax(2)
        use_track_look = (further + presence)[:, :, :tracks, None].sigmoid()  # (batch, step, track, 1, class)
        if not self.training:
            best = torch.zeros_like(best).scatter_(2, best.argmax(2, keepdim=True), 1.0)
            use_track_look = use_track_look.round()

        def select_by_track(values: Tensor) -> Tensor:
            """From (batch, step, look, axis, class or 1) to (batch, step, track, axis, class)."""
            return torch.lerp(
                (values * best[:, :, :, None]).sum(2, keepdim=True), values[:, :, :tracks], use_track_look
            )

        vectors = _normalize_vectors(select_by_track(directions[..., None]))
        if self.person_attention:
            vectors = self.person_attention(vectors, inputs["boxes"])
        activity = presence.logsumexp(2).sigmoid()[:, :, None, None]  # (batch, step, 1, 1, class)
        best, use_track_look = best.detach(), use_track_look.detach()
        # Distance errors are in metres and would outweigh the rest of the loss, so their gradient is scaled down.
        distances = [F.softplus(d.detach().lerp(d, _DISTANCE_GRADIENT_SCALE) + 1.5)[:, :, :, None] for d in distance]
        return torch.cat([activity * vectors, *(select_by_track(m) * (activity > 0.1) for m in distances)], 3)


def compute_look_loss(logits: Tensor, directions: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of each look's classes, where every source is assigned to the nearest look.

    The loss on the tracks requires only that some look detects a class. This one specifies which, so the CRNN learns
    to ignore other directions. `logits` and `directions` are (batch, step, look, ...).
    """
    similarity = torch.einsum("bslx,bstxc->bsltc", directions.detach(), labels[:, :, :, :3])  # t is the label's track
    assigned = (similarity == similarity.amax(2, keepdim=True)) & find_active_tracks(labels)[:, :, None]
    presence = logits[..., : labels.shape[-1]]
    return F.binary_cross_entropy_with_logits(presence, assigned.any(3).float()) * presence.shape[2]


def _normalize_vectors(vectors: Tensor, axis: int = -2) -> Tensor:
    return vectors / compute_norm(vectors, axis)


def _smooth_over_time(values: Tensor) -> Tensor:
    """A running mean over the steps of (batch, step, ...)."""
    return F.avg_pool2d(values.flatten(2), (_SMOOTHING_FRAMES, 1), 1, (_SMOOTHING_FRAMES // 2, 0)).view_as(values)


class DirectionCorrection(nn.Module):
    """A learned correction of each direction, for microphones whose cues are not a direction in themselves.

    Stereo cues depend on the recorder's design, and a flat or linear array measures only part of a direction. The
    correction sees the mean cue in each of a few frequency ranges, since a delay shows as a phase that grows with them.
    For an array it adds only the part that is not measured. Otherwise it would bend a flat array's azimuths towards
    those of the training data.
    """

    correction_basis: Tensor  # (xyz, xyz): the projection onto the axes along which a direction may be corrected

    def __init__(self, microphone: str) -> None:
        super().__init__()
        self.stereo = microphone == "stereo"
        axes = torch.eye(3) if self.stereo else torch.tensor(get_unobservable_axes(microphone)).float()
        self.register_buffer("correction_basis", axes.T @ axes, persistent=False)
        self.hidden, self.correction = nn.Linear(3 + 3 * _BAND_COUNT, 32), nn.Linear(32, 3)
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)

    def forward(self, directions: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
        """`directions` and the result are (batch, step, look, xyz). See `Swift._estimate_directions` for the rest."""
        weights = weights.unflatten(3, (_BAND_COUNT, -1))  # (batch, step, look, range, bin)
        sums = torch.einsum("bslrf,bsrfx->bslrx", weights, cells.unflatten(2, (_BAND_COUNT, -1)))
        means = _smooth_over_time(sums) / (_smooth_over_time(weights.sum(4, keepdim=True)) + 1e-6)
        correction = self.correction(self.hidden(torch.cat([directions, means.flatten(3)], 3)).tanh())
        corrected = directions + correction @ self.correction_basis
        if self.stereo:  # its labels lie in the front half of the horizontal plane
            x, y, z = corrected.unbind(3)
            corrected = torch.stack([x.abs(), y, torch.zeros_like(z)], 3)
        return _normalize_vectors(corrected, 3)


class PersonAttention(nn.Module):
    """Shifts each direction towards nearby detected people, with a learned gain for each class."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(classes))
        self.height = nn.Parameter(torch.zeros(classes))  # of the sound within a box: a mouth, hands or feet

    def forward(self, directions: Tensor, boxes: Tensor) -> Tensor:
        """`directions` and the result are (batch, step, track, xyz, class); `boxes` is (batch, step, person, 5)."""
        (column, _), (row, size) = (compute_centers_and_sizes(boxes[..., None, :], axis) for axis in (0, 1))
        azimuth, elevation = math.pi * (1 - 2 * column), math.pi * (0.5 - row + size * self.height)
        people = torch.stack([azimuth.cos() * elevation.cos(), azimuth.sin() * elevation.cos(), elevation.sin()], -2)
        # `people` is (batch, step, person, xyz, class), and `similarity` is (batch, step, track, person, 1, class).
        similarity = (8 * ((directions[:, :, :, None] * people[:, :, None]).sum(-2, keepdim=True) - 1)).exp()
        shift = (similarity * (boxes[..., 4, None, None] * people)[:, :, None]).sum(3)
        return _normalize_vectors(directions + (4 * self.log_gain).exp() * shift)
