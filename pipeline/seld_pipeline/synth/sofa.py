"""Reads measured room responses from a SOFA file (AES69), which is HDF5.

SOFA files rarely declare their channel layout, and SpatialScaper's neither place their receivers nor keep their sources
in room coordinates. Each known layout and origin is tested on the direct sound, and the best match is used.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from seld_data.errors import SeldError
from seld_data.geometry import FOA_AXES, SPHERE_RADIUS, compute_angle, get_capsule_axes, to_vectors
from seld_data.steering import SPHERE_TAPS, build_fibonacci_sphere, compute_plane_wave_responses
from seld_data.units import CHANNELS, SAMPLE_RATE
from seld_pipeline.audio.files import FROM_FUMA, FROM_N3D
from seld_pipeline.synth.rooms import MeasuredRoom

# From ACN/SN3D, ACN/N3D and FuMa to ACN/SN3D.
_LAYOUTS = (np.eye(4), FROM_N3D, FROM_FUMA)
_MAX_GAIN_ERROR = 0.45  # the median distance from the direct sound's ambisonic gains to its unit vector
_MAX_ANGLE_DEGREES = 12.0  # the median angle from the direct sound to its source
_GRID_POINTS = 2_000  # about 5 degrees apart
_STEERING_BINS = slice(2, 22)  # 400 Hz to 4 kHz
_MAX_PROBE_RESPONSES = 50
_DIRECT_HALF_WIDTH = 24  # samples on each side of the first arrival


@dataclass
class SofaRoom(MeasuredRoom):
    """All responses are in `files[0][0]`. `mixing_matrix` converts their first four channels to the format."""

    mixing_matrix: np.ndarray = field(default_factory=lambda: np.eye(CHANNELS))

    def _load_impulse_response(self, index: int) -> np.ndarray:
        import h5py

        with h5py.File(self.files[0][0], locking=False) as file:
            samples = file["Data.IR"][index, :CHANNELS].reshape(CHANNELS, -1)
            rates = np.ravel(file["Data.SamplingRate"])
        if not samples.any() or not np.isfinite(samples).all():
            raise SeldError(f"Response {index + 1} of {self.files[0][0]} is silent or contains NaN. Remove it.")
        return soxr.resample(
            (samples.T @ self.mixing_matrix).astype(np.float32), rates[index % len(rates)], SAMPLE_RATE
        ).T


def _read_cartesian(file: Any, name: str, default: tuple[float, ...] | None = None) -> np.ndarray:
    """The variable `name` as (row, xyz). SOFA stores it in Cartesian or spherical coordinates."""
    if default and name not in file:
        return np.array([default], float)
    values = np.asarray(file[name], float)
    if values.ndim == 3:  # (receiver or emitter, xyz, response)
        values = values[0].T if name == "EmitterPosition" else values[..., 0]
    values = values.reshape(-1, 3)
    typed_variable = file.get(name.replace("Up", "View"), file[name])
    if np.asarray(typed_variable.attrs.get("Type", "")).astype(str).item().lower() == "spherical":
        return to_vectors(values[:, 0], values[:, 1]) * values[:, 2:]
    return values


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def _read_orientation_axes(file: Any, name: str) -> np.ndarray:
    """(row, front or left or up, xyz): the axes of the "Listener" or the "Source" in room coordinates."""
    front = _normalize_vectors(_read_cartesian(file, f"{name}View", (1, 0, 0)))
    left = _normalize_vectors(np.cross(_read_cartesian(file, f"{name}Up", (0, 0, 1)), front))
    return np.stack(np.broadcast_arrays(front, left, np.cross(front, left)), 1)


def _read_source_positions(file: Any) -> list[np.ndarray]:
    """Two candidates for (response, xyz) in meters along the listener's axes: the standard's, then SpatialScaper's."""
    offsets = _read_cartesian(file, "EmitterPosition", (0, 0, 0))
    emitters = (offsets[..., None] * _read_orientation_axes(file, "Source")).sum(1)
    sources = np.broadcast_to(_read_cartesian(file, "SourcePosition") + emitters, (len(file["Data.IR"]), 3))
    origins = _read_cartesian(file, "ListenerPosition", (0, 0, 0)), 0
    return [np.vecdot(_read_orientation_axes(file, "Listener"), (sources - origin)[:, None]) for origin in origins]


def _is_tetrahedron(receivers: np.ndarray) -> bool:
    radii = np.linalg.norm(receivers, axis=1) / SPHERE_RADIUS
    if len(receivers) != CHANNELS or np.abs(radii - 1).max() > 0.1:
        return False
    return bool(compute_angle(receivers, get_capsule_axes()).max() < 5)


def _extract_direct_sound(response: np.ndarray) -> np.ndarray:
    """The (channel, sample) window around the first arrival."""
    envelope = np.abs(response).max(0)
    arrival = int((envelope > envelope.max() / 2).argmax())
    return np.pad(response, [(0, 0), (_DIRECT_HALF_WIDTH,) * 2])[:, arrival : arrival + 2 * _DIRECT_HALF_WIDTH]


def _fit_ambisonic_layout(direct: np.ndarray, points: np.ndarray) -> tuple[float, np.ndarray]:
    """The median angle from (response, channel, sample) `direct` sounds to `points`, and the best of `_LAYOUTS`."""
    expected = _normalize_vectors(points)[:, list(FOA_AXES)]
    gains = np.vecdot(direct, direct[:, :1]) @ np.array(_LAYOUTS)  # (layout, response, channel)
    errors = np.median(np.linalg.norm(gains[..., 1:] / gains[..., :1].clip(1e-20) - expected, axis=2), 1)
    angle = np.median(compute_angle(gains[errors.argmin(), :, 1:], expected))
    return float(angle if errors.min() <= _MAX_GAIN_ERROR else np.inf), _LAYOUTS[errors.argmin()]


def _measure_tetrahedron_direction_error(direct: np.ndarray, points: np.ndarray) -> float:
    """The median angle from the peaks of the steered response power of `direct` sounds to `points`."""
    grid = build_fibonacci_sphere(_GRID_POINTS)
    steering = np.exp(-1j * np.angle(compute_plane_wave_responses("mic", grid, SPHERE_TAPS)[_STEERING_BINS]))
    spectra = np.fft.rfft(direct, SPHERE_TAPS).transpose(2, 0, 1)[_STEERING_BINS]
    return float(np.median(compute_angle(grid[np.abs(spectra @ steering).sum(0).argmax(1)], points)))


def _infer_room_layout(path: Path, candidates: list[np.ndarray], formats: tuple[str, ...]) -> SofaRoom:
    """The room with the one of the `candidates` for the positions, and of the `formats`, that fits the direct sound."""
    unmixed = SofaRoom(candidates[0], [(str(path.absolute()),)], formats, has_distance=True)
    indices = range(0, len(unmixed.points), -(-len(unmixed.points) // _MAX_PROBE_RESPONSES))
    direct = np.array([_extract_direct_sound(unmixed._load_impulse_response(index)) for index in indices])
    matches = []
    for points in candidates:
        if "foa" in formats:
            angle, layout = _fit_ambisonic_layout(direct, points[indices])
            matches.append((angle, replace(unmixed, points=points, formats=("foa",), mixing_matrix=layout)))
        if "mic" in formats:
            angle = _measure_tetrahedron_direction_error(direct, points[indices])
            matches.append((angle, replace(unmixed, points=points, formats=("mic",))))
    angle, room = min(matches, key=lambda match: match[0])
    if angle > _MAX_ANGLE_DEGREES:
        raise SeldError(
            f"The responses in {path} do not point at its source positions within {_MAX_ANGLE_DEGREES:g} degrees, as "
            "ambisonics or STARSS's tetrahedron would. Correct SourcePosition and ListenerView, convert the responses "
            "to FOA, or list them as WAV files in a table."
        )
    return room


def read_sofa(path: Path) -> SofaRoom:
    """One room, from a file of ambisonic responses of any order or of responses of STARSS's MIC array."""
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            shape, rate = file["Data.IR"].shape, np.min(file["Data.SamplingRate"])
            candidates, receivers = _read_source_positions(file), _read_cartesian(file, "ReceiverPosition", (0, 0, 0))
            delays = np.atleast_2d(file.get("Data.Delay", 0))
    except (OSError, KeyError, ValueError) as error:
        raise SeldError(f"{path} is not a SOFA file of impulse responses ({error}). Check `responses=...`.") from None
    if len(shape) < 3 or shape[1] < CHANNELS or np.prod(shape[3:]) != 1 or np.ptp(delays, 1).any() or not rate > 0:
        raise SeldError(
            f"{path} has responses of shape {shape}. They need four or more receivers with no delay between them, "
            "one emitter and a sampling rate. Choose a file of ambisonic room responses."
        )
    if not (candidates := [points for points in candidates if len(points) and (np.vecdot(points, points) > 0).all()]):
        raise SeldError(f"{path} has a source with no position, or at the listener's. Correct its SourcePosition.")
    if shape[1] == CHANNELS and not receivers.any():
        return _infer_room_layout(path, candidates, ("foa", "mic"))
    return _infer_room_layout(path, candidates, ("mic",) if _is_tetrahedron(receivers) else ("foa",))
