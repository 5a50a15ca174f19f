"""The network of `seld detect`: a pretrained tagger on one beam per look direction. It needs no training.

A window is cut into segments of 2 s. Each look of a segment gets one class, and each of its steps (label frames) gets
a direction and a confidence. The constants were chosen on scenes made of training sounds.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seld_data.errors import SeldError
from seld_data.tagger.beamformer import FRAMES_PER_STEP, Beamformer, Beams, compute_angular_kernel
from seld_data.tagger.network import AudioTagger
from seld_data.tagger.spectrogram import SEGMENT_FRAMES
from seld_trainer.models.detector_head import DetectorHead
from seld_trainer.shapes import Shapes

_DC_BANDS = 4  # zeroed, because the DC offsets of the channels would form a plane wave in them
_TAGGED_LOOKS_PER_SEGMENT = 2  # on average over a window. Tagging all three adds 0.01 to F and half to its time
_TRACK_CONCENTRATION = 35  # a look 11 degrees away counts half in another look's embedding
_OVERLAP_CONCENTRATION = 10  # a look 15 degrees from a stronger one is half redundant
_MIN_TRACK_WEIGHT = 0.3  # of the tagged looks near a look, below which its confidence falls
_SMOOTHING_STEPS = 5
_HALF_PRESENCE_STRENGTH = 1.3
_SPECTROGRAM_FLOOR = 0.01  # of the mean power, when two beams are compared


class PretrainedDetector(nn.Module):
    """Maps the `covariance` feature to (batch, step, look, 5): x, y, z, confidence and class index.

    Args:
        shapes: The input and output sizes.
        microphone: A name from `seld_data.microphones`.
        example_count: The number of stored example segments. See `DetectorHead`.
    """

    raw_inputs = (["covariance"],)

    def __init__(self, shapes: Shapes, microphone: str = "foa", example_count: int = 0) -> None:
        super().__init__()
        self.segment_count, remainder = divmod(shapes.inputs["covariance"][0], SEGMENT_FRAMES)
        if remainder:
            raise SeldError(f"The detector needs a clip that is a multiple of {SEGMENT_FRAMES} frames.")
        self.beamformer, self.tagger = Beamformer(microphone), AudioTagger()
        self.head = DetectorHead(shapes.classes, example_count)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        covariance = F.pad(inputs["covariance"][..., _DC_BANDS:], (_DC_BANDS, 0))
        beams = self.beamformer(covariance.unflatten(1, (self.segment_count, -1)).flatten(0, 1))
        strength = F.avg_pool1d(beams.strength, _SMOOTHING_STEPS, 1, _SMOOTHING_STEPS // 2, count_include_pad=False)
        strength = strength * min(1, self.beamformer.channel_count / 4)  # fewer channels fit a plane wave more easily
        correlation = _correlate_spectrograms(beams.power)
        priority = _compute_source_presence(beams, strength, correlation).mean(2)
        embeddings, coverage = self._compute_look_embeddings(beams, priority)
        probabilities = self.tagger.classifier(embeddings).sigmoid()
        class_index, class_score = self.head(embeddings, probabilities)

        tag_vectors = self.head.compute_tag_vectors(probabilities)
        presence = _compute_source_presence(beams, strength, correlation * (tag_vectors @ tag_vectors.mT).square())
        confidence = (presence * (class_score * coverage)[..., None]).sqrt()  # (segment, look, step)
        values = torch.stack([confidence, class_index[..., None].expand_as(confidence).to(confidence.dtype)], 3)
        return self._merge_segments(torch.cat([beams.directions, values], 3).transpose(1, 2))

    def _compute_look_embeddings(self, beams: Beams, priority: Tensor) -> tuple[Tensor, Tensor]:
        """Tag the looks of each window that have the highest `priority`, and average them by direction for every look.

        Returns the (segment, look, 960) embeddings, and (segment, look) values that are 0 far from every tagged look.
        """
        directions = self._merge_segments(F.normalize((beams.directions * beams.strength[..., None]).sum(2), dim=2))
        tagged_priority, tagged = self._merge_segments(priority).topk(_TAGGED_LOOKS_PER_SEGMENT * self.segment_count)
        rows = torch.arange(tagged.shape[0], device=tagged.device)[:, None]
        embeddings = self.tagger(self._merge_segments(beams.power)[rows, tagged].flatten(0, 1))
        nearby = compute_angular_kernel(directions, directions[rows, tagged], _TRACK_CONCENTRATION)
        weights = F.normalize(nearby * tagged_priority[:, None], 1, 2, eps=1e-6)
        averaged = weights @ embeddings.unflatten(0, (-1, tagged.shape[1]))
        coverage = (nearby.sum(2) / _MIN_TRACK_WEIGHT).clamp(max=1)
        return averaged.reshape(*priority.shape, -1), coverage.reshape(priority.shape)

    def _merge_segments(self, values: Tensor) -> Tensor:
        """Reshape (window * segment, n, ...) to (window, segment * n, ...)."""
        return values.unflatten(0, (-1, self.segment_count)).flatten(1, 2)


def _correlate_spectrograms(power: Tensor) -> Tensor:
    """Return (segment, look, other look) values from 0 to 1: the correlation of the beams' level changes."""
    power = F.avg_pool2d(power, (2, FRAMES_PER_STEP))
    levels = (power + _SPECTROGRAM_FLOOR * power.mean((2, 3), keepdim=True) + 1e-20).log()
    changes = F.normalize((levels - levels.mean(3, keepdim=True)).flatten(2), dim=2, eps=1.0)
    return (changes @ changes.mT).clamp(min=0)


def _compute_source_presence(beams: Beams, strength: Tensor, similarity: Tensor) -> Tensor:
    """Return (segment, look, step) values from 0 to 1: whether a look has a separate source at each step.

    A look that resembles a stronger look, or points almost the same way, holds only that look's source or its echo.
    """
    is_stronger = strength[:, None] > strength[:, :, None]  # (segment, look, other look, step)
    by_step = beams.directions.transpose(1, 2)
    overlap = compute_angular_kernel(by_step, by_step, _OVERLAP_CONCENTRATION).permute(0, 2, 3, 1)
    redundancy = (torch.maximum(similarity[..., None], overlap).square() * is_stronger).amax(2)
    return strength / (strength + _HALF_PRESENCE_STRENGTH) * (1 - redundancy).square()
