"""Each microphone's response to plane waves. Directions are unit vectors: x front, y left, z up."""

from functools import cache

import numpy as np

from seld_data.geometry import FOA_AXES, SPHERE_RADIUS, get_capsule_axes
from seld_data.microphones import get_assumed_side, get_capsule_positions, get_unobservable_axes
from seld_data.units import SAMPLE_RATE, SPEED_OF_SOUND

SPHERE_ORDERS = 16  # the series converges by kr + 6, and kr is 9.2 at 12 kHz
SPHERE_TAPS = 128


def build_fibonacci_sphere(point_count: int) -> np.ndarray:
    """Return (count, xyz) directions that are spread evenly."""
    height, angle = 1 - (2 * np.arange(point_count) + 1) / point_count, np.pi * (3 - 5**0.5) * np.arange(point_count)
    radius = np.sqrt(1 - height**2)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle), height]).astype(np.float32)


def fold_ambiguous_directions(microphone: str, directions: np.ndarray) -> np.ndarray:
    """Map each set of (..., xyz) directions that the microphone cannot distinguish to one representative.

    A planar array's directions map to its upper side, and each cone around a linear array maps to its front.
    """
    if not len(unobservable := get_unobservable_axes(microphone)):
        return directions
    observable = directions - directions @ (unobservable.T @ unobservable)
    return observable + np.sqrt(1 - (observable**2).sum(-1, keepdims=True).clip(max=1)) * get_assumed_side(microphone)


@cache
def compute_sphere_mode_filters() -> np.ndarray:
    """(order, tap): the filter that the MIC format's rigid sphere applies to each Legendre term of a plane wave."""
    from scipy import special

    kr = 2 * np.pi * np.fft.rfftfreq(SPHERE_TAPS, 1 / SAMPLE_RATE).clip(1) * SPHERE_RADIUS / SPEED_OF_SOUND
    order = np.arange(SPHERE_ORDERS)[:, None]
    outgoing = special.spherical_jn(order, kr, derivative=True) - 1j * special.spherical_yn(order, kr, derivative=True)
    strengths = (2 * order + 1) * 1j**order * -1j / (kr**2 * outgoing)
    return np.fft.fftshift(np.fft.irfft(strengths), -1) * np.hanning(SPHERE_TAPS + 1)[:-1]


def compute_foa_gains(directions: np.ndarray) -> np.ndarray:
    """The (channel, direction) gains of plane waves from (direction, xyz) unit vectors."""
    return np.vstack([np.ones(len(directions)), directions.T[list(FOA_AXES)]])


def compute_plane_wave_responses(microphone: str, directions: np.ndarray, fft_size: int) -> np.ndarray:
    """Return (bin, channel, direction) responses. Microphones with stated positions are omnidirectional."""
    frequencies = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)[:, None, None]
    if microphone == "foa":
        return np.ones_like(frequencies) * compute_foa_gains(directions)
    if microphone == "mic":
        terms = np.polynomial.legendre.legvander(get_capsule_axes() @ directions.T, SPHERE_ORDERS - 1)
        return np.moveaxis(terms @ np.fft.rfft(compute_sphere_mode_filters(), fft_size), -1, 0)
    return np.exp(2j * np.pi * frequencies * (get_capsule_positions(microphone) @ directions.T) / SPEED_OF_SOUND)
