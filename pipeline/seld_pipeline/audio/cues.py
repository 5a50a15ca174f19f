"""Direction cues for stereo and for arrays of any geometry, in the channel order and scale of FOA intensity."""

import itertools
from functools import cache

import numpy as np

from seld_data.geometry import FOA_AXES
from seld_data.microphones import get_assumed_side, get_capsule_positions, get_unobservable_axes
from seld_data.units import SAMPLE_RATE, SPEED_OF_SOUND
from seld_pipeline.audio.arrays import Array
from seld_pipeline.audio.blocks import LONG, Block, compute_phase
from seld_pipeline.audio.filters import to_mel
from seld_pipeline.extractor import Extractor

PLANE_WAVE_NORM = 0.75  # the length of a plane wave's normalized intensity in FOA


class StereoCues(Extractor):
    """The pair's Stokes parameters: the level difference, and the imaginary and real parts of the cross-spectrum.

    The vector has unit length for one source, and is shorter for diffuse sound.
    """

    def __call__(self, block: Block) -> Array:
        arrays, spectrum = block.arrays, block.get_spectrum(LONG)
        (left, right), cross = spectrum.power, spectrum.values[0] * spectrum.values[1].conj()
        parts = arrays.xp.stack([(left - right) / 2, cross.imag, cross.real])
        parts *= 2 * PLANE_WAVE_NORM / (left + right + 1e-12)
        return to_mel(parts, self.settings["bands"], arrays)


@cache
def _build_phase_to_direction_weights(microphone: str) -> tuple[list[tuple[int, int]], np.ndarray]:
    """Channel pairs, and (xyz, pair, bin) weights that map their phase differences to a direction.

    A pair is used only in bins where its spacing is under half a wavelength, so that its phase cannot wrap.
    """
    points = get_capsule_positions(microphone)
    pairs = sorted(itertools.combinations(range(len(points)), 2))
    baselines = np.array([points[n] - points[m] for m, n in pairs])
    radians_per_meter = 2 * np.pi * np.fft.rfftfreq(LONG.size, 1 / SAMPLE_RATE) / SPEED_OF_SOUND  # for each bin
    usable = radians_per_meter[:, None] * np.linalg.norm(baselines, axis=1) < np.pi
    designs = radians_per_meter[:, None, None] * baselines * usable[..., None]  # (bin, pair, xyz)
    rank = 3 - len(get_unobservable_axes(microphone))
    weights = np.linalg.pinv(designs, rtol=0.05) * (np.linalg.matrix_rank(designs, rtol=0.05) >= rank)[:, None, None]
    return pairs, weights.transpose(1, 2, 0)[..., : 1 + np.flatnonzero(weights.any((1, 2))).max()]


def compute_bin_directions(block: Block, microphone: str) -> Array:
    """(yzx, frame, bin): the direction of the plane wave that best fits each bin's phase differences.

    Only components along the array's axes are observable. For a linear array, the remainder is assigned to the front.
    Bins above the aliasing frequency are zero.
    """
    arrays, xp, values = block.arrays, block.arrays.xp, block.get_spectrum(LONG).values
    pairs, weights = _build_phase_to_direction_weights(microphone)
    directions = xp.zeros((3, *values.shape[1:]), dtype=xp.float32, device=arrays.device)
    low, valid = directions[..., : weights.shape[2]], values[..., : weights.shape[2]]
    for (m, n), weight in zip(pairs, arrays.to_device(weights[list(FOA_AXES)].swapaxes(0, 1)), strict=True):
        low += weight[:, None] * compute_phase(valid[n] * valid[m].conj(), arrays)
    norm, unobservable = (low * low).sum(0) ** 0.5, get_unobservable_axes(microphone)
    low /= norm.clip(min=1) if len(unobservable) else norm.clip(min=1e-6)
    if len(unobservable) == 2:
        front = arrays.to_device(get_assumed_side(microphone)[list(FOA_AXES), None, None])
        low += front * (1 - norm**2).clip(min=0) ** 0.5
    return directions * PLANE_WAVE_NORM
