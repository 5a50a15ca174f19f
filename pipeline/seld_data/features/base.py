"""The base class of every feature, built-in or custom.

A feature turns a recording into rows: one for every `hop` samples of 24 kHz audio, or one for every video frame.
The rows are cached, and reach the trainer in batches shaped (clip, row, *shape).

`compute` works on NumPy arrays. The hooks for training receive torch tensors and use only their methods, so that
nothing here imports torch.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from seld_data.features.moves import Moves, Tensor
from seld_data.microphones import get_channel_count
from seld_data.settings import Settings
from seld_data.units import FORMATS

# The kinds of audio feature channel. The last axis is frequency for the first four, and time for the last two.
KINDS = ("db", "magnitude", "vector", "phase", "lags", "samples")
_DB = math.log(10) / 10  # the natural logarithm of the power ratio in one decibel

# During mixing: for each grid of (rows, bins), the second clip's fraction of the power, (clip, row, 1, bin).
Shares = dict[tuple[int, int], Tensor]


class Feature:
    """Subclass this, set `shape`, write `compute`, and name the class as `module:Class`. The rest is optional."""

    # Caching.
    source = "audio"  # or "video"
    formats: tuple[str, ...] = FORMATS
    shape: Any = ()  # of one row. Make it a property if it depends on `self.settings`
    dtype = "float16"  # or "float32"
    hop = 480  # audio samples per row. It must divide 2400, the samples in a label frame
    piece = 10.0  # seconds of audio per call of `compute`
    context = 0.1  # additional seconds on each side of that chunk
    defaults: ClassVar[Settings] = {}  # the feature's settings, which the key NAME.KEY overrides
    choices: ClassVar[dict[str, Collection[Any]]] = {}  # for some of the settings, the values allowed
    version = 1  # raise it when the values change although the class's code does not

    # Training.
    kinds: Any = ()  # for rows of (channel, bin): one of KINDS for each channel
    frequency_scale = ""  # "mel", "vqt" or "linear". `mix` compares bins only within a scale, and "" matches any
    standardise = True  # whether audio rows may be scaled to zero mean and unit deviation
    separate = False  # whether audio rows are a separate input, even if they could be stacked with others
    can_blend = True  # whether mixup may take a weighted mean of two clips' rows

    # For built-in features.
    unstandardized_kinds: tuple[str, ...] = ()  # the kinds of channel to which `standardise` does not apply
    extractor = ""  # `module:Class` of a faster replacement for `compute`, in seld_pipeline
    companions: tuple[str, ...] = ()  # the features that are always cached together with this one
    later_settings: tuple[str, ...] = ()  # added after release, so omitted from the cache key at their defaults
    settings_from = ""  # the feature whose settings this one follows
    made_from = ""  # the companion whose rows the trainer reads in place of this feature's
    weights_option = ""  # the parameter that supplies custom weights, such as "detector_weights"

    def __init__(self, name: str = "", settings: Settings | None = None, weights: str = "") -> None:
        """Keep this cheap: it also runs in training. Load a model in `compute`, behind `functools.cache`."""
        self.name = name or f"{type(self).__module__}:{type(self).__name__}"
        self.settings = self.defaults | (settings or {})
        self.weights = weights  # while features are computed, the first path that `find_weights` returned

    @property
    def channels(self) -> int:
        """The audio channel count: 4, or 2 for stereo, or as many as `audio.array` has microphones."""
        return get_channel_count(self.settings.get("array", "foa"))

    @property
    def is_zero_in_silence(self) -> bool:
        """Whether a window beyond the recording is padded with zeros, rather than with the nearest row."""
        return "samples" in self.kinds

    def compute(self, data: np.ndarray) -> np.ndarray:
        """The rows for one chunk of a recording.

        Audio: `data` is float32 (sample, channel) at 24 kHz, and a whole number of hops long. Return
        (len(data) // hop, *shape), with row k describing the audio at sample k * hop. One row more, as a centred
        STFT gives, is allowed. The rows of the context are discarded, and context beyond the recording is silence.

        Video: `data` is uint8 (picture, 180, 360, RGB). Return (picture, *shape). A row must depend on one
        picture only, because repeated pictures are passed only once.
        """
        raise NotImplementedError

    def check(self) -> None:
        """Raise a SeldError if `self.settings` cannot be used, for a reason that `choices` does not express."""

    def find_weights(self, given: Path | None) -> list[Path]:
        """The files, such as a model's weights, on which the values depend. Their content enters the cache key.

        `given` is the file that the user passed for the parameter `weights_option`, if any.
        """
        return []

    def list_code_files(self) -> list[str]:
        """The Python files that the settings name, and that computing the feature would run."""
        return []

    @property
    def cached_name(self) -> str:
        """The name of the cached feature that the trainer reads, and to whose rows the hooks below apply."""
        return self.made_from or self.name

    def settings_for_swaps(self) -> Settings:
        """The values, such as {"views": 16}, that the feature must be cached with for `swapped` to work."""
        return {}

    @property
    def can_swap(self) -> bool:
        return type(self).swapped is not Feature.swapped

    def swapped(self, rows: Tensor, moves: Moves) -> Tensor:
        """The rows, (clip, row, *shape), after each clip's scene is mirrored, rotated or flipped by `moves`.

        Leave `rows` unchanged. Without this method, `swap` and `rotations` raise SeldError.
        """
        raise NotImplementedError

    @property
    def can_mix(self) -> bool:
        return bool(self.kinds) or type(self).mix is not Feature.mix

    def mix(self, rows: Tensor, others: Tensor, shares: Shares) -> None:
        """Change `rows` in place, to the features of the sum of their audio and that of `others`.

        Both are (clip, row, *shape), and `others` may be overwritten. By default the rule follows from `kinds`:
        powers add, and spatial channels follow the louder clip in each bin. Level channels write to `shares` which
        clip that is, for the spatial features after them. With neither kinds nor an override, `mix` is an error.
        """
        grid = rows.shape[1], rows.shape[-1]
        pairs = zip(self.split_by_channel_kind(rows), self.split_by_channel_kind(others), strict=True)
        for (kind, x), (_, y) in pairs:
            if kind == "db":
                ratio = ((y - x) * _DB).clamp_(max=80)
                shares[grid] = ratio.mean(2, keepdim=True).sigmoid()
                x.add_(ratio.exp_().add_(1).log_(), alpha=1 / _DB)
            elif kind == "magnitude":
                power = x.square().add_(y.square_())
                shares[grid] = y.sum(2, keepdim=True) / (power.sum(2, keepdim=True) + 1e-20)
                x.copy_(power.sqrt_())
            elif kind == "samples":
                x.add_(y)
            else:
                weight = shares[grid] if grid in shares else x.new_full((1, 1, 1, 1), 0.5)
                x.lerp_(y, weight.round() if kind == "phase" else weight.mean(3, True) if kind == "lags" else weight)

    def split_by_channel_kind(self, rows: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each run of consecutive channels of one kind, as that kind and a view of (clip, row, channel, bin) rows."""
        runs = [(kind, len(list(run))) for kind, run in itertools.groupby(self.kinds)]
        if runs:
            yield from zip((kind for kind, _ in runs), rows.split([size for _, size in runs], 2), strict=True)

    def inputs(self, rows: Tensor) -> dict[str, Tensor]:
        """The network's inputs, by name, for (clip, row, *shape) rows that are not stacked into "audio"."""
        return {self.name: rows}
