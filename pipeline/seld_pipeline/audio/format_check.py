"""Detects audio that is not in its declared format, from the low-frequency spectra of a few short snippets.

Below 1.6 kHz, recorders have their nominal patterns, and some power ratios between channels do not depend on the source
directions. Standing waves can imitate a mismatch at a few frequencies, and noise in quiet cells, so neither may decide.
"""

import itertools
from functools import cache

import numpy as np

from seld_data.geometry import SPHERE_RADIUS, get_capsule_axes
from seld_data.units import CHANNELS, SAMPLE_RATE, SPEED_OF_SOUND

SNIPPET_SAMPLES = 480
DEAD_POWER_RATIO = 1e-5  # of the loudest channel's power

_FREQUENCIES = np.arange(200, 1_601, 100)
_IN_PHASE_BINS = slice(0, 6)  # up to 700 Hz, where spaced capsules are nearly in phase
_SPACING_BINS = slice(2, 8)  # up to 900 Hz, where the differences between capsules grow with their spacing
_SHADOW_BINS = slice(9, None)  # from 1,100 Hz, where the sphere gives its capsules unequal levels
_MIN_SNIPPETS, _MIN_EVIDENCE_SNIPPETS, _MIN_EVIDENCE_FREQUENCIES = 9, 3, 5
# X, Y and Z together have the power of W in SN3D, twice that in FuMa, and three times in N3D. The limits between them
# are the geometric means.
_MAX_SN3D_RATIO, _MAX_FUMA_RATIO = 2**0.5, 6**0.5
_MIN_W_FRACTION, _DEAD_W_FRACTION = 1 / (1 + _MAX_SN3D_RATIO), 0.02  # of the power
_MIN_STANDARD_ERRORS = 3.5  # between the measured fraction of W and SN3D's half
# Noise raises the ratio. It counts only in cells this far above the noise floor, which is subtracted, and in snippets
# this coherent, where noise can raise it only to 1 / coherence**2.
_MIN_SIGNAL_TO_NOISE, _PLANE_WAVE_COHERENCE = 7, 0.9
_NOISE_TO_FLOOR = 1.7  # the mean power of noise in three channels, over its lower quartile
_DIRECTIONAL_COHERENCE = 0.4  # independent noise, such as wind, exceeds it in about 1 of 500 snippets
_ANECHOIC_COHERENCE = 0.95
_LEAKAGE = 1e-4  # of a loud frequency's power, into the others
_CAPSULE_AXES = get_capsule_axes()
_OPEN_SPACING = SPHERE_RADIUS * (8 / 3) ** 0.5
_SPHERE_SPACING = 1.5 * _OPEN_SPACING  # at low frequencies, the rigid sphere delays as a larger open array does
# The fraction of the power that is not in the mean of the capsules. Simulations may omit the sphere.
_OPEN_SPREAD, _SPHERE_SPREAD = (
    0.75 * (1 - np.sinc(2 * _FREQUENCIES * spacing / SPEED_OF_SOUND)) for spacing in (_OPEN_SPACING, _SPHERE_SPACING)
)
_SPREAD_TOLERANCE = 1.25
_MIN_SHADOW = 1.12  # of the loudest capsule's power to the quietest's; a plane wave on the sphere gives 1.16 or more
_MAX_FLAT_FRACTION = 0.025  # of the squared intensity, along its weakest axis
_MAX_FLAT_RATIO = 0.1  # of that fraction to the diffuseness; a tetrahedron gives 0.2 or more
_MIN_DIFFUSENESS, _MIN_RANK_FRACTION = 0.02, 0.003
_LAGS = np.arange(-32, 33) / SAMPLE_RATE
_MAX_TETRAHEDRON_LAG = 1.4 * _SPHERE_SPACING / SPEED_OF_SOUND
_MIN_LAG_PEAK = 0.75  # of a normalized cross-correlation; four standard deviations of independent noise

_CAPSULES = (
    "sounds like four capsules (MIC or A-format), not like FOA: its channels are in phase and about equally loud. "
    'For MIC, use {mic}. For A-format, use `settings={{"audio.order": "a-format"}}`. A single source in FuMa or N3D '
    "can sound the same: then give fuma or n3d in its place."
)
_QUIET_W = (
    "sounds like {name}, not like ACN/SN3D: its other channels have {ratio:.1f} times the power of the first. State "
    'the recorder\'s convention with `settings={{"audio.order": "{order}"}}`, or with {other} or acn in its place.'
)
_HORIZONTAL = (
    "is horizontal-only ambisonics: its Z channel is silent, so it has no elevations. State that with "
    '`settings={"audio.order": "horizontal"}`, or with fuma-horizontal in its place for FuMa.'
)
_FOA = "sounds like FOA, not like MIC: its first channel is as loud as the other three together. Use {foa}."
_ARRAY = (
    "does not sound like STARSS's tetrahedron: its microphones seem {evidence}. Give their positions with "
    '`settings={{"audio.array": "positions.csv"}}`, or confirm the tetrahedron with mic in place of the file name.'
)


@cache
def _build_dft_matrix() -> np.ndarray:
    """(sample, frequency * real or imaginary part), with a Hann window."""
    waves = np.exp(-2j * np.pi / SAMPLE_RATE * np.outer(np.arange(SNIPPET_SAMPLES), _FREQUENCIES))
    return (waves * np.hanning(SNIPPET_SAMPLES)[:, None]).astype(np.complex64).view(np.float32)


def diagnose_format_mismatch(
    snippets: np.ndarray, format: str, format_advice: str, allow_horizontal: bool = False
) -> str:
    """The evidence that (snippet, sample, 4) `snippets` are not in `format`, to follow a file's name, or ""."""
    samples = np.ascontiguousarray(snippets.transpose(2, 0, 1), np.float32).reshape(-1, SNIPPET_SAMPLES)
    spectra = (samples @ _build_dft_matrix()).view(np.complex64).reshape(CHANNELS, len(snippets), -1)
    power = np.abs(spectra) ** 2  # (channel, snippet, frequency)
    levels = power.sum((0, 2))
    if not levels.all():
        spectra, power, levels = spectra[:, levels > 0], power[:, levels > 0], levels[levels > 0]
    if len(levels) < _MIN_SNIPPETS:
        return ""
    weights = levels**-0.75  # so that no loud snippet dominates
    band_power = weights @ power + 1e-30  # (channel, frequency)
    fractions = band_power / band_power.sum(0)
    channel_fractions = (fractions.sum(1) / len(_FREQUENCIES)).tolist()
    dead_channels = [index for index, fraction in enumerate(channel_fractions) if fraction <= DEAD_POWER_RATIO / 2]
    has_silent_z = dead_channels == [2] and not allow_horizontal
    if format == "foa" and not (_DEAD_W_FRACTION < channel_fractions[0] < _MIN_W_FRACTION or has_silent_z):
        return ""
    # W has half of the power. Capsules have a quarter each, and their mean has 75% for cardioids, and more for MIC.
    first_fraction = fractions[0, _IN_PHASE_BINS]
    mean_fraction = (weights @ np.abs(spectra.sum(0)) ** 2 / band_power.sum(0) / CHANNELS)[_IN_PHASE_BINS]
    if format == "foa":
        if _is_mostly_true((first_fraction < 1 / 3) & (mean_fraction > 2 / 3)):
            return _CAPSULES.format(mic=format_advice.format("mic"))
        return _describe_foa_mismatch(spectra * band_power.sum(0) ** -0.5, has_silent_z)
    if _is_mostly_true((first_fraction > 0.3) & (mean_fraction < 0.75)) and 0.39 < first_fraction.mean() < 0.7:
        return _FOA.format(foa=format_advice.format("foa"))
    if dead_channels or mean_fraction[:2].max() < 0.4:  # or independent noise
        return ""
    loudest = levels.argsort()[-max(_MIN_SNIPPETS, len(levels) // 2) :]  # noise would hide a small or flat array
    evidence = _describe_tetrahedron_mismatch(spectra[:, loudest], power[:, loudest], levels[loudest] ** -0.5)
    return evidence and _ARRAY.format(evidence=evidence)


def _is_mostly_true(conditions: np.ndarray) -> bool:
    return bool(np.count_nonzero(conditions) >= 0.75 * len(conditions))


def _describe_foa_mismatch(spectra: np.ndarray, has_silent_z: bool) -> str:
    """The message for FuMa, N3D or horizontal-only audio, or "". `spectra` is (channel, snippet, frequency)."""
    power = np.abs(spectra) ** 2
    pressure_power, velocity_power = power[0], power[1:].sum(0)
    intensity = np.linalg.norm(np.vecdot(spectra[0], spectra[1:]).real, axis=0)
    coherence = (intensity / np.sqrt(pressure_power.sum(1) * velocity_power.sum(1) + 1e-30))[:, None]
    total_power = pressure_power + velocity_power
    total_floor, velocity_floor = np.sort([total_power, velocity_power], 1)[:, len(total_power) // 4]
    is_plane_wave = coherence > _PLANE_WAVE_COHERENCE
    is_signal = (total_power > _MIN_SIGNAL_TO_NOISE * total_floor) & (coherence > _DIRECTIONAL_COHERENCE)
    is_signal |= is_plane_wave
    weights = is_signal * coherence**2 * total_power.sum(1, keepdims=True) ** -0.75
    totals = (weights * (total_power - np.where(is_plane_wave, 0, _NOISE_TO_FLOOR * velocity_floor))).sum(0)
    fractions, counts = (weights * pressure_power).sum(0) / (totals + 1e-30), is_signal.sum(0)  # of W, by frequency
    frequency_count = np.count_nonzero(counts)
    if frequency_count >= _MIN_EVIDENCE_FREQUENCIES and is_signal.any(1).sum() >= _MIN_EVIDENCE_SNIPPETS:
        fraction = np.average(fractions, weights=counts)
        error = np.sqrt(np.average((fractions - fraction) ** 2, weights=counts) / (frequency_count - 1))
        if fraction < min(_MIN_W_FRACTION, 0.5 - _MIN_STANDARD_ERRORS * error):
            ratio = 1 / fraction - 1
            name, other = ("FuMa", "n3d") if ratio < _MAX_FUMA_RATIO else ("N3D", "fuma")
            return _QUIET_W.format(name=name, ratio=ratio, order=name.lower(), other=other)
    # Z is rightly silent in a simulation of anechoic sources on the horizon.
    return _HORIZONTAL if has_silent_z and np.median(coherence) < _ANECHOIC_COHERENCE else ""


def _is_other_open_array(spectra: np.ndarray, power: np.ndarray) -> bool:
    """Whether dry sounds reach all microphones at one level, with other delays than an open tetrahedron has."""
    shadow_power = power[..., _SHADOW_BINS].sum(2)
    is_unshadowed = shadow_power.max(0) < _MIN_SHADOW * shadow_power.min(0)
    if np.count_nonzero(is_unshadowed) < max(_MIN_EVIDENCE_SNIPPETS, len(is_unshadowed) / 4):
        return False
    totals = power[:, is_unshadowed].sum(0)
    differences = CHANNELS * spectra[:, is_unshadowed, _SHADOW_BINS].var(0).sum(1)
    ratios = differences / (totals[:, _SHADOW_BINS] @ _OPEN_SPREAD[_SHADOW_BINS])
    is_audible = totals[:, _SHADOW_BINS].sum(1) > _LEAKAGE * totals.sum(1)
    return (is_audible & ((ratios > _SPREAD_TOLERANCE) | (ratios < 1 / _SPREAD_TOLERANCE))).mean() > 0.5


def _describe_tetrahedron_mismatch(spectra: np.ndarray, power: np.ndarray, weights: np.ndarray) -> str:
    """How the four microphones differ from the tetrahedron, or "".

    No audio reveals a permutation of its channels, which equals a rotated or mirrored scene.
    """
    band_power = weights @ power
    band_power += _LEAKAGE * band_power.max()
    low_band = spectra[..., _SPACING_BINS] * band_power[:, None, _SPACING_BINS] ** -0.5  # removes differences in gain
    pressure = low_band.sum(0) / CHANNELS
    pressure_power = np.abs(pressure) ** 2
    spread = 1 - weights @ pressure_power
    if _is_mostly_true(spread < _OPEN_SPREAD[_SPACING_BINS] / _SPREAD_TOLERANCE):
        return "closer together"
    if _is_other_open_array(spectra, power):
        return "to be spaced differently, and not on a sphere"
    scales = (weights[:, None] / (pressure_power[:, :4] + 1e-30)) ** 0.5
    intensity = _CAPSULE_AXES.T @ (low_band[..., :4] * (pressure[:, :4].conj() * scales)).imag.reshape(CHANNELS, -1)
    extents, axes = np.linalg.eigh(intensity @ intensity.T)
    extents /= extents.sum() + 1e-30
    # Outdoors, all sound may arrive along the horizon. A flat array that imitates this gives right azimuths too.
    is_flat = extents[0] < _MAX_FLAT_FRACTION and (extents[1] < _MAX_FLAT_FRACTION or abs(axes[2, 0]) < 0.9)
    if not is_flat and not _is_mostly_true(spread > 1.5 * _SPHERE_SPREAD[_SPACING_BINS]):
        return ""
    phases = spectra / (np.abs(spectra) + 1e-30)
    pairs = np.stack([phases[a] * phases[b].conj() for a, b in itertools.combinations(range(CHANNELS), 2)], 1)
    correlation = (pairs @ np.exp(2j * np.pi * np.outer(_FREQUENCIES, _LAGS))).real / len(_FREQUENCIES)
    peaks, lags = correlation.max(2), np.abs(_LAGS[correlation.argmax(2)])  # (snippet, pair)
    distant_count = ((peaks > _MIN_LAG_PEAK) & (lags > _MAX_TETRAHEDRON_LAG)).any(1).sum()
    if distant_count >= max(_MIN_EVIDENCE_SNIPPETS, 0.2 * (peaks > _MIN_LAG_PEAK).any(1).sum()):
        return "farther apart"
    # A few sources span only a plane, but a tetrahedron measures their reverberation along all three axes.
    diffuseness = 1 - np.percentile(peaks.mean(1), 75)
    is_flat = is_flat and diffuseness > _MIN_DIFFUSENESS and extents[0] < _MAX_FLAT_RATIO * diffuseness
    # Two simultaneous anechoic sources also seem diffuse, but their covariance has rank 2.
    eigenvalues = np.linalg.eigvalsh(spectra[..., -1] @ spectra[..., -1].conj().T)
    return "to lie in one plane" if is_flat and eigenvalues[1] > _MIN_RANK_FRACTION * eigenvalues.sum() else ""
