"""Directions. x is front, y left, z up; azimuth grows to the left; angles are in degrees."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from seld_data.microphones import get_capsule_positions, get_unobservable_axes

CAPSULES = ((45, 35), (-45, -35), (135, -35), (-135, 35))
SPHERE_RADIUS = 0.042
_POSITION_TOLERANCE = 0.03  # of an array's radius
FOA_AXES = (1, 2, 0)  # ACN channels 1 to 3 hold y, z, x


def to_vectors(azimuth: ArrayLike, elevation: ArrayLike) -> np.ndarray:
    """Unit vectors, with (x, y, z) along a new last axis."""
    a, e = np.radians(azimuth), np.radians(elevation)
    return np.stack([np.cos(a) * np.cos(e), np.sin(a) * np.cos(e), np.sin(e)], -1)


def to_angles(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The azimuth and elevation of (..., 3) vectors of any length."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))


def compute_angle(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The angle between vectors of any length along the last axis."""
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b), axis=-1), (a * b).sum(-1)))


def to_panorama_position(azimuth: float, elevation: float) -> tuple[float, float]:
    """Column and row in an equirectangular picture, as fractions of its width and height."""
    return (180 - azimuth) % 360 / 360, (90 - elevation) / 180


def get_capsule_axes() -> np.ndarray:
    """(capsule, 3): unit vectors towards the capsules of the MIC format's tetrahedron."""
    return to_vectors(*np.transpose(CAPSULES))


@dataclass(frozen=True)
class Symmetry:
    """A transform of the scene: a left-right mirror, then `turns` quarter turns to the left, then a vertical flip."""

    mirror: bool
    turns: int
    flip: bool

    @property
    def matrix(self) -> np.ndarray:
        """The 3x3 matrix that transforms a direction."""
        turn = np.linalg.matrix_power(np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]]), self.turns)
        return turn @ np.diag([1.0, -1 if self.mirror else 1, -1 if self.flip else 1])

    def get_channel_matrix(self, microphone: str) -> np.ndarray:
        """The signed permutation matrix that transforms the audio channels.

        `microphone` is a name from `seld_data.microphones`. If it lacks this symmetry, some rows are zero.
        """
        if microphone == "foa":
            matrix = np.eye(4)
            matrix[1:, 1:] = self.matrix[np.ix_(FOA_AXES, FOA_AXES)]
            return matrix
        points = get_capsule_axes() if microphone == "mic" else get_capsule_positions(microphone)
        distances = np.linalg.norm((points @ self.matrix)[:, None] - points, axis=2)
        return (distances < _POSITION_TOLERANCE * np.linalg.norm(points, axis=1).max()).astype(float)


@cache
def get_symmetries(microphone: str) -> tuple[Symmetry, ...]:
    """The transforms that only reorder or negate channels, identity first: 16 for FOA, 8 for MIC and 2 for stereo.

    A transform that changes an unobservable axis would change the labels but not the audio, and is omitted.
    """
    candidates = itertools.product((False, True), range(4), (False, True))
    unobservable = get_unobservable_axes(microphone)
    return tuple(
        symmetry
        for symmetry in itertools.starmap(Symmetry, candidates)
        if (np.abs(symmetry.get_channel_matrix(microphone)).sum(1) == 1).all()
        and np.allclose(unobservable @ symmetry.matrix, unobservable, atol=0.05)
    )
