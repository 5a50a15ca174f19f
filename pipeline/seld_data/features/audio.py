"""The built-in audio features. docs/features.md defines them, and `seld_pipeline.audio` computes them."""

import itertools
import math
from typing import Any, ClassVar

import numpy as np

from seld_data.features import swaps
from seld_data.features.base import Feature
from seld_data.features.moves import Moves, Tensor
from seld_data.geometry import FOA_AXES, Symmetry, get_symmetries
from seld_data.settings import Settings
from seld_data.tagger import spectrogram

_SPECTRAL = "seld_pipeline.audio.spectral"


class LinearSwap(Feature):
    """Rows of (channel, bin), which a channel swap changes by a linear rule."""

    bins = 64

    @property
    def kinds(self) -> tuple[str, ...]:
        """By default, each audio channel gives one channel of levels."""
        return ("db",) * self.channels

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.kinds), self.settings.get("bands", self.bins)

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        """The rule for one signed permutation of the audio channels."""
        return swaps.SwapRule(np.abs(channels))

    def swapped(self, rows: Tensor, moves: Moves) -> Tensor:
        def get_rule_table(field: str) -> Tensor:
            def get_field(symmetry: Symmetry) -> Any:
                return getattr(self.get_channel_swap_rule(symmetry.get_channel_matrix(moves.microphone)), field)

            return moves.table((self.name, field), get_field)

        index = moves.index
        rows = get_rule_table("matrix")[index, None] @ rows
        if "lags" in self.kinds:  # Lag -32 would need +32, which is not cached, so it stays. Real lags are shorter.
            rows[..., 1:] = rows[..., 1:].lerp(rows[..., 1:].flip(-1), get_rule_table("reverse")[index, None, :, None])
        if "phase" in self.kinds:
            phases = rows[:, :, self.kinds.index("phase") :]
            low, period = get_rule_table("low")[0], get_rule_table("period")[0]
            phases += get_rule_table("offset")[index].view(len(rows), 1, -1, 1)
            phases -= ((phases - low) / period).floor_() * period
        return rows


class MelBands(LinearSwap):
    """A feature whose bins are mel bands."""

    frequency_scale = "mel"
    defaults: ClassVar[Settings] = {"bands": 64}
    choices: ClassVar[Settings] = {"bands": range(16, 257)}


class Mel(MelBands):
    extractor = f"{_SPECTRAL}:Mel"


class Intensity(MelBands):
    extractor = f"{_SPECTRAL}:Intensity"
    formats = ("foa",)
    kinds = ("vector",) * 3

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        return swaps.SwapRule(channels[1:, 1:])


class PseudoIntensity(MelBands):
    extractor = f"{_SPECTRAL}:Piv"
    formats = ("mic",)
    kinds = ("vector",) * 3
    defaults: ClassVar[Settings] = MelBands.defaults | {"shadow": False}
    later_settings = ("shadow",)

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        if array := self.settings.get("array"):  # the vectors (y, z, x) are transformed like the scene
            symmetry = next(s for s in get_symmetries(array) if np.array_equal(s.get_channel_matrix(array), channels))
            return swaps.SwapRule(symmetry.matrix[np.ix_(FOA_AXES, FOA_AXES)])
        return swaps.SwapRule(swaps.get_capsule_dipole_weights() @ channels @ swaps.get_capsule_dipole_weights().T)


class StereoCues(MelBands):
    extractor = "seld_pipeline.audio.cues:StereoCues"
    formats = ("stereo",)
    kinds = ("vector",) * 3

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        """Swapping left and right negates the level difference and the phase."""
        sign = np.linalg.det(channels)
        return swaps.SwapRule(np.diag([sign, sign, 1]))


class Gcc(LinearSwap):
    extractor = f"{_SPECTRAL}:Gcc"
    formats = ("mic", "stereo")

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("lags",) * math.comb(self.channels, 2)

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        source, original_pairs = np.abs(channels).argmax(1), list(itertools.combinations(range(len(channels)), 2))
        pairs = [(source[m], source[n]) for m, n in original_pairs]
        matrix = np.eye(len(original_pairs))[[original_pairs.index((min(pair), max(pair))) for pair in pairs]]
        return swaps.SwapRule(matrix, reverse=np.array([m > n for m, n in pairs]))


class Vqt(LinearSwap):
    extractor = "seld_pipeline.audio.vqt:Vqt"
    frequency_scale = "vqt"
    defaults: ClassVar[Settings] = {"hop": 480}
    choices: ClassVar[Settings] = {"hop": (480, 512)}


class Magnitude(LinearSwap):
    extractor = f"{_SPECTRAL}:Magnitude"
    frequency_scale = "linear"
    hop, bins = 240, 257

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("magnitude",) * self.channels


class Ipd(LinearSwap):
    extractor = f"{_SPECTRAL}:Ipd"
    frequency_scale = "linear"
    hop, bins = 240, 257

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("phase",) * (self.channels - 1)

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        return swaps.build_phase_difference_swap(channels)


class SalsaLite(LinearSwap):
    extractor = f"{_SPECTRAL}:SalsaLite"
    formats = ("mic",)
    frequency_scale = "linear"
    bins = 382
    unstandardized_kinds = ("phase",)

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("db",) * self.channels + ("phase",) * (self.channels - 1)

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        phase_matrix = swaps.build_phase_difference_swap(channels).matrix
        return swaps.build_salsa_swap(channels, phase_matrix, swaps.get_salsa_wavelengths())


class Salsa(LinearSwap):
    extractor = "seld_pipeline.audio.salsa:Salsa"
    formats = ("foa",)
    kinds: Any = ("db",) * 4 + ("vector",) * 3
    frequency_scale = "linear"
    hop, bins = 300, 200
    unstandardized_kinds = ("vector", "phase")  # zero means that the bin has no cue
    piece, context = 2.0, 0.05  # a covariance reaches three hops and half a window to each side

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        return swaps.build_salsa_swap(channels, channels[1:, 1:])


class SalsaMic(Salsa):
    extractor = "seld_pipeline.audio.salsa:SalsaMic"
    formats = ("mic",)
    kinds = SalsaLite.kinds

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        phase_matrix = swaps.build_phase_difference_swap(channels).matrix
        return swaps.build_salsa_swap(channels, phase_matrix, swaps.get_full_salsa_wavelengths())


class Waveform(LinearSwap):
    """The samples themselves, split into rows of (channel, sample). Single precision holds 24-bit audio exactly."""

    extractor = f"{_SPECTRAL}:Waveform"
    bins = Feature.hop
    dtype = "float32"
    standardise, separate = False, True

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("samples",) * self.channels

    def get_channel_swap_rule(self, channels: np.ndarray) -> swaps.SwapRule:
        return swaps.SwapRule(channels)

    def inputs(self, rows: Tensor) -> dict[str, Tensor]:
        """(clip, channel, sample)."""
        return {self.name: rows.transpose(1, 2).flatten(2)}


class Covariance(Feature):
    """The spatial covariance in each band of the pretrained tagger, from which any beam's power can be computed."""

    extractor = f"{_SPECTRAL}:Covariance"
    hop, dtype = spectrogram.HOP, "float32"
    standardise, separate, is_zero_in_silence = False, True, True

    @property
    def shape(self) -> tuple[int, ...]:
        channels = spectrogram.select_covariance_channels(self.settings.get("array", "foa"))
        return len(channels) ** 2, spectrogram.BAND_COUNT
