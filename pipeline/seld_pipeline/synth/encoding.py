"""Encodes plane waves as four FOA channels (ACN, SN3D) and as four capsules on a rigid sphere."""

import numpy as np

from seld_data.geometry import get_capsule_axes
from seld_data.steering import SPHERE_ORDERS, SPHERE_TAPS, compute_foa_gains, compute_sphere_mode_filters

LEAD_SAMPLES = SPHERE_TAPS // 2  # samples before the first arrival in every response


def encode_impulse_response(
    delays: np.ndarray, gains: np.ndarray, directions: np.ndarray, formats: tuple[str, ...] = ("foa", "mic")
) -> np.ndarray:
    """An impulse response from arrivals: delays in whole samples, and unit vectors to their origins.

    It is (channel, sample), with four channels for each of `formats`, FOA first.
    """
    length, channels = delays.max() + SPHERE_TAPS, []
    if "foa" in formats:
        channels += [np.bincount(delays + LEAD_SAMPLES, row, length) for row in gains * compute_foa_gains(directions)]
    if "mic" in formats:
        from scipy import fft

        size = fft.next_fast_len(int(length), real=True)
        modes = fft.rfft(compute_sphere_mode_filters(), size)
        for axis in get_capsule_axes():
            terms = np.polynomial.legendre.legvander(directions @ axis, SPHERE_ORDERS - 1).T
            impulse_trains = np.array([np.bincount(delays, gains * term, size) for term in terms])
            channels.append(fft.irfft((fft.rfft(impulse_trains) * modes).sum(0), size)[:length])
    return np.array(channels, np.float32)
