"""Microphone array geometry.

A microphone is named by a short text, which caches and runs store: "foa", "mic" for STARSS's tetrahedron, "stereo",
or the positions of an array in metres, such as "0 0.03 0 / 0 -0.03 0". x is front, y left and z up.
"""

from functools import cache

import numpy as np

from seld_data.units import CHANNELS

_FLATNESS_RATIO = 0.05  # an array that is thinner than this fraction of its width has no extent along that axis
_STEREO = "0 0.01 0 / 0 -0.01 0"  # any stereo microphone has the symmetry and the ambiguity of this pair


@cache
def get_capsule_positions(microphone: str) -> np.ndarray:
    """(channel, xyz) in metres from the array's centre. FOA and STARSS's sphere have none: (0, 3)."""
    if microphone in ("foa", "mic"):
        return np.zeros((0, 3))
    points = np.array([row.split() for row in (_STEREO if microphone == "stereo" else microphone).split("/")], float)
    return points - points.mean(0)


def get_channel_count(microphone: str) -> int:
    return len(get_capsule_positions(microphone)) or CHANNELS


@cache
def get_unobservable_axes(microphone: str) -> np.ndarray:
    """(axis, xyz): unit vectors along which the microphone has no extent. A flat array has one, and a line two."""
    if not len(points := get_capsule_positions(microphone)):
        return np.zeros((0, 3))
    _, extents, axes = np.linalg.svd(points)
    return axes[(extents > _FLATNESS_RATIO * extents[0]).sum() :]


def get_assumed_side(microphone: str) -> np.ndarray:
    """The unit vector to which an unobservable component is assigned: front for a line, and up for a flat array."""
    unobservable = get_unobservable_axes(microphone)
    side = np.array([1, 1e-3, 1e-6] if len(unobservable) == 2 else [1e-3, 1e-6, 1]) @ unobservable.T @ unobservable
    return side / np.linalg.norm(side)


def describe_direction_ambiguity(microphone: str) -> str:
    """A sentence on the directions that the microphone cannot tell apart, or "" if there are none."""
    unobservable = get_unobservable_axes(microphone)
    if microphone == "stereo":
        return "Stereo cannot tell front from back or up from down, so azimuths are folded to the front."
    if len(unobservable) == 1:
        pairs = ("front from back", "left from right", "up from down")
        axis = int(np.abs(unobservable[0]).argmax())
        sides = pairs[axis] if abs(unobservable[0, axis]) > 0.99 else "one side of its plane from the other"
        return f"The array is flat, so it cannot tell {sides}."
    if len(unobservable) == 2:
        return (
            "The array is a line, so it cannot tell apart directions at the same angle to it, such as front and back."
        )
    return ""
