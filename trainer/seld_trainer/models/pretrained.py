"""Assembles the `SeldModel` of `seld detect` from the tagger's weights, a class list and any examples."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seld_data.features import make_variant
from seld_data.tagger.classes import TaggerClass
from seld_data.tagger.network import AudioTagger
from seld_data.tagger.spectrogram import SEGMENT_FRAMES
from seld_data.units import FORMATS
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.detector import PretrainedDetector
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.recipes.sections import InferenceSettings

_SEGMENTS_PER_WINDOW = 3
_MAX_SEGMENTS_PER_CLIP = 4
_MIN_SEGMENT_ENERGY = 0.05  # relative to the clip's most energetic segment


def build_pretrained_model(
    weights: Path,
    microphone: str,
    class_names: list[str],
    tagger_classes: Sequence[TaggerClass],
    examples: Iterable[tuple[int, np.ndarray]],
) -> SeldModel:
    """Return the model in eval mode.

    Args:
        weights: The file of the tagger's released weights.
        microphone: A name from `seld_data.microphones`.
        class_names: The names of all classes, in index order.
        tagger_classes: The definitions of the first classes in terms of AudioSet's.
        examples: The class index and the (frame, band) power spectrogram of each example clip.
    """
    with torch.random.fork_rng([]), torch.no_grad():  # initializing layers must not advance the caller's generator
        tagger = AudioTagger()
        tagger.load_released_weights(weights)
        embeddings, labels = [], []
        for class_index, power in examples:
            embeddings.append(tagger(_cut_non_silent_segments(torch.from_numpy(power))))
            labels += [class_index] * len(embeddings[-1])

        model = SeldModel(make_detector_config(microphone, class_names, len(labels)))
        assert isinstance(model.network, PretrainedDetector)
        model.network.tagger = tagger
        model.network.head.set_tagger_classes(tagger_classes)
        if labels:
            stacked = torch.cat(embeddings)
            model.network.head.fit_examples(stacked, tagger.classifier(stacked).sigmoid(), torch.tensor(labels))
    return model.requires_grad_(False).eval()


def _cut_non_silent_segments(power: Tensor) -> Tensor:
    """Return (segment, band, frame): half-overlapping segments of a (frame, band) clip, without its quiet parts."""
    hop = SEGMENT_FRAMES // 2
    segments = F.pad(power.T, (hop // 2, hop // 2 + hop + -len(power) % hop)).unfold(1, SEGMENT_FRAMES, hop)
    energy = segments.sum((0, 2))
    active = torch.nonzero(energy >= _MIN_SEGMENT_ENERGY * energy.max())[:, 0]
    spread = torch.linspace(0, len(active) - 1, min(len(active), _MAX_SEGMENTS_PER_CLIP)).round().long()
    return segments[:, active[spread]].transpose(0, 1)


def make_detector_config(microphone: str, classes: list[str], example_count: int) -> ModelConfig:
    settings = {} if microphone in ("foa", "mic") else {"audio.array": microphone}
    return ModelConfig(
        network="pretrained-detector",
        options={"microphone": microphone, "example_count": example_count},
        output="look-wise",
        output_options={},
        format=microphone if microphone in FORMATS else "mic",
        classes=classes,
        distance=False,
        features=["covariance"],
        variants={"covariance": make_variant("covariance", settings)},
        clip=_SEGMENTS_PER_WINDOW * SEGMENT_FRAMES,
        visual_frames="first",
        standardize=False,
        relative_level=False,
        activity_weight=0.0,
        inference=InferenceSettings(),
    )
