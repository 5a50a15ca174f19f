"""The pretrained tagger's outputs for each look direction. `seld_pipeline.audio.tagger` computes them."""

from pathlib import Path

from seld_data.features.base import Feature
from seld_data.features.moves import Tensor
from seld_data.tagger.weights import find_tagger_weights
from seld_data.units import LABEL_HOP

LOOK_COUNT = 3

# The values of one look in one label frame, in order, with their sizes.
LOOK_FIELDS = {
    "direction": 3,  # a unit vector
    "strength": 1,  # as in `Beams`
    "spectrum": 30,  # the natural logarithm of the beam's power, relative to the mean power of the 2 s segment
    "embedding": 808,  # the channels of `EMBEDDING_LAYERS`, averaged over frequency
    "logits": 527,  # of AudioSet's classes, for the whole segment
}
# Indices in `AudioTagger.features`. Together these classify unseen sounds better than the last layer does.
EMBEDDING_LAYERS = (3, 5, 6, 7, 10, 11, 12, 13, 15)


class BeamTags(Feature):
    """Rows of (look, value), which do not depend on the audio's level. The looks are chosen anew every 2 s.

    Values of a whole segment are repeated in each of its rows, so that a clip can start at any label frame.
    """

    extractor = "seld_pipeline.audio.tagger:BeamTags"
    formats: tuple[str, ...] = ("foa", "stereo")  # the first is the microphone, unless `audio.array` states another
    weights_option, version = "tagger_weights", 2
    hop, shape = LABEL_HOP, (LOOK_COUNT, sum(LOOK_FIELDS.values()))
    standardise, separate, can_blend = False, True, False
    is_zero_in_silence = True  # only the direction is, but that marks a row as padding for the network

    def find_weights(self, given: Path | None) -> list[Path]:
        return [find_tagger_weights(given)]

    def inputs(self, rows: Tensor) -> dict[str, Tensor]:
        """The rows mean the same for every microphone, so they have one input name."""
        return {"tagger": rows}


class MicBeamTags(BeamTags):
    formats = ("mic",)
