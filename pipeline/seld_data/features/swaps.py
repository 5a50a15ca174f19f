"""How audio features change when the audio channels are swapped, for the rules that several features share.

Each rule takes the signed permutation of the audio channels from `Symmetry.get_channel_matrix`.
"""

from dataclasses import dataclass

import numpy as np

from seld_data.geometry import FOA_AXES, get_capsule_axes
from seld_data.units import SAMPLE_RATE, SPEED_OF_SOUND

SALSA_BINS = slice(2, 384)
SALSA_PHASE_BINS = 85
FULL_SALSA_SIZE = 512  # of the window and the FFT


@dataclass(frozen=True)
class SwapRule:
    """The result is `matrix @ channels + offset`. Lags are then reversed where stated, and phases wrapped."""

    matrix: np.ndarray
    offset: np.ndarray | float = 0.0
    reverse: np.ndarray | bool = False
    low: np.ndarray | float = 0.0  # phases wrap into [low, low + period), per bin
    period: np.ndarray | float = 1.0


def get_capsule_dipole_weights() -> np.ndarray:
    """(3, capsule) weights whose sums of capsules approximate figure-of-eight microphones along y, z and x."""
    return np.sign(get_capsule_axes().T[list(FOA_AXES)]) / 2


def build_phase_difference_swap(permutation: np.ndarray) -> SwapRule:
    """Phases are relative to channel 0, which a MIC swap may replace. A negated channel gains half a turn."""
    order = np.abs(permutation)
    return SwapRule((order[1:] - order[0])[:, 1:], offset=np.pi * (permutation[1:].sum(1) < 0), period=2 * np.pi)


def get_salsa_wavelengths() -> np.ndarray:
    return SPEED_OF_SOUND / (np.arange(513)[SALSA_BINS] * SAMPLE_RATE / 1024)


def get_full_salsa_wavelengths() -> np.ndarray:
    """Metres, for each of full SALSA's 200 bins. The last eight are wider bands, which hold no phases."""
    return SPEED_OF_SOUND / (np.arange(1, 201) * SAMPLE_RATE / FULL_SALSA_SIZE)


def build_salsa_swap(
    permutation: np.ndarray, cue_matrix: np.ndarray, wavelengths: np.ndarray | float = 1.0
) -> SwapRule:
    """Levels, then cues. A cue that is a path difference wraps at the wavelength of its bin."""
    corner = np.zeros((len(permutation), len(cue_matrix)))
    matrix = np.block([[np.abs(permutation), corner], [corner.T, cue_matrix]])
    return SwapRule(matrix, low=-wavelengths / 2, period=wavelengths)
