"""Compares labeled and measured directions, and identifies the convention error that explains a difference."""

import itertools
from dataclasses import dataclass

import numpy as np

from seld_data.geometry import compute_angle, to_angles, to_vectors
from seld_pipeline.locate.steering import Microphone

MIN_FRAMES = 20
_MAX_AGREEMENT_DEGREES = 30.0  # of the median error; reverberation alone stays well below it
_MIN_GAIN_DEGREES = 12.0
_MIN_OFFSET_DEGREES = 20.0  # the tolerance of the metrics
_OFFSETS = np.array([*itertools.product(range(-45, 46, 3), range(-30, 31, 3))])  # of azimuth and elevation
_MAX_FRAMES = 500
_ARRAY_ADVICE = (
    "the audio may not fit the array, which is STARSS's tetrahedron unless audio.array gives its microphones' "
    "positions. Check them, and the order of the channels."
)
_FUMA = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])  # W X Y Z read as W Y Z X turns (x, y, z) into (z, x, y)
_CAUSES = {
    (1, 0, 0, 0, -1, 0, 0, 0, 1): "the azimuth is mirrored: it should grow to the left",
    (1, 0, 0, 0, 1, 0, 0, 0, -1): "the elevation is upside down: it should grow upwards",
    (-1, 0, 0, 0, 1, 0, 0, 0, 1): "front and back are swapped",
    (-1, 0, 0, 0, -1, 0, 0, 0, 1): "the azimuth is off by 180 degrees",
    (0, 1, 0, 1, 0, 0, 0, 0, 1): "the x and y axes are swapped",
    (0, 0, 1, 0, 1, 0, 1, 0, 0): "the x and z axes are swapped",
    (1, 0, 0, 0, 0, 1, 0, 1, 0): "the y and z axes are swapped",
    (0, 1, 0, -1, 0, 0, 0, 0, 1): "the azimuth is off by 90 degrees",
    (0, -1, 0, 1, 0, 0, 0, 0, 1): "the azimuth is off by 90 degrees",
    tuple(_FUMA.ravel()): 'the audio is in FuMa order: use `settings={"audio.order": "fuma"}`',
    tuple(_FUMA.T.ravel()): "the audio is already in ACN order: omit audio.order=fuma",
}


def _list_axis_transforms() -> list[np.ndarray]:
    """Every reordering and negation of axes, the common ones first."""
    orders, signs = itertools.permutations(np.eye(3, dtype=int)), list(itertools.product((1, -1), repeat=3))
    transforms = [np.array(order) * np.array(sign)[:, None] for order in orders for sign in signs]
    return [np.reshape(cause, (3, 3)) for cause in _CAUSES] + transforms


@dataclass(frozen=True)
class DirectionDiagnosis:
    error: float  # the median angle between labels and measurements, in degrees
    cause: str = ""  # empty if they agree
    is_swap: bool = False  # whether the cause is a swap of axes, which even one recording shows reliably


def diagnose_direction_error(measured: np.ndarray, labeled: np.ndarray, microphone: Microphone) -> DirectionDiagnosis:
    """Compare the measured and the labeled (frame, xyz) unit vectors of isolated events."""
    step = -(-len(measured) // _MAX_FRAMES)
    measured, labeled = microphone.fold_ambiguous_directions(measured[::step]), labeled[::step]

    def compute_median_errors(corrected: np.ndarray) -> np.ndarray:
        return np.median(compute_angle(measured, microphone.fold_ambiguous_directions(corrected)), -1)

    error = float(compute_median_errors(labeled))
    if error < _MIN_GAIN_DEGREES:
        return DirectionDiagnosis(error)
    transforms, (azimuth, elevation) = _list_axis_transforms(), to_angles(labeled)
    swap_errors = compute_median_errors(labeled @ np.array(transforms))
    offset_errors = compute_median_errors(to_vectors(azimuth + _OFFSETS[:, :1], elevation + _OFFSETS[:, 1:]))
    best = int((swap_errors < swap_errors.min() + 1).argmax())
    max_error = min(_MAX_AGREEMENT_DEGREES, error / 2, error - _MIN_GAIN_DEGREES)
    advice = f" Or {_ARRAY_ADVICE}" if microphone.format == "mic" else ""
    # With few distinct directions, one of the 48 swaps often imitates an offset, so a swap must fit clearly better.
    if swap_errors[best] < min(max_error, offset_errors.min() - _MIN_GAIN_DEGREES / 2):
        names = [f"{'-' if row.sum() < 0 else ''}{'xyz'[np.abs(row).argmax()]}" for row in transforms[best]]
        cause = f"axes are swapped: the labels' x, y, z are the audio's {', '.join(names)}"
        cause = _CAUSES.get(tuple(transforms[best].ravel()), cause)
        if microphone.format == "mic" and ("order" in cause or cause.startswith("axes")):
            return DirectionDiagnosis(error, _ARRAY_ADVICE, True)  # far likelier than an odd swap in the labels
        return DirectionDiagnosis(error, f"most likely {cause}.{advice}", True)
    if offset_errors.min() < max_error and error >= _MIN_OFFSET_DEGREES:
        left, up = _OFFSETS[offset_errors.argmin()]
        cause = f"the sound lies a constant {left} degrees of azimuth and {up} of elevation from its labels"
        return DirectionDiagnosis(error, f"{cause}. Was the recorder turned or tilted?{advice}")
    if error < _MAX_AGREEMENT_DEGREES:
        return DirectionDiagnosis(error)
    foa_advice = "no swap of axes explains it. Are these the labels of this FOA audio?"
    return DirectionDiagnosis(error, _ARRAY_ADVICE if microphone.format == "mic" else foa_advice)
