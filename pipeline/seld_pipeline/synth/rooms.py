"""Rooms for scene synthesis: simulated shoeboxes, and sets of measured impulse responses.

Points are in meters from the recorder. Responses are (channel, sample), with four channels per format, and have
`lead_samples` before the direct sound. The late reverberation is the position-independent rest of a response.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from seld_data.errors import SeldError
from seld_data.events.columns import infer_distance_column_unit, parse_column_names
from seld_data.geometry import to_vectors
from seld_data.steering import compute_foa_gains
from seld_data.storage.tables import normalize_name, parse_number, read_table
from seld_data.units import SAMPLE_RATE, SPEED_OF_SOUND
from seld_pipeline.synth.config import SCENE_FORMATS
from seld_pipeline.synth.convolution import add_convolved, add_delayed_copies
from seld_pipeline.synth.encoding import LEAD_SAMPLES, encode_impulse_response
from seld_pipeline.synth.sounds import load_sound

_EARLY_ORDER = 2  # reflections up to this order follow a moving source; later ones are position-independent
_MAX_ORDER = 30
_MIN_DISTANCE, _MAX_DISTANCE = 0.8, 4.0


@cache
def _list_image_indices(order: int) -> tuple[np.ndarray, np.ndarray]:
    """The (image, xyz) signed reflection counts of the mirrored rooms up to `order`, and each image's total."""
    indices = np.indices((2 * order + 1,) * 3)[::-1] - order
    orders = np.abs(indices).sum(0)
    return indices[:, orders <= order].T, orders[orders <= order]


class Shoebox:
    """A rectangular room with equally absorbent walls, simulated by the image source method.

    The tests compare it with pyroomacoustics, whose import takes as long as rendering several scenes.
    """

    lead_samples, has_distance = LEAD_SAMPLES, True

    def __init__(self, seed: tuple[int, ...], longest_decay: float, formats: tuple[str, ...]) -> None:
        self.formats = formats
        rng = np.random.default_rng(seed)
        self.size = rng.uniform((4, 4, 2.5), (12, 9, 4.5))
        self.recorder = self.size * rng.uniform(0.3, 0.7, 3)
        self.recorder[2] = rng.uniform(1.0, 1.7)
        decay = rng.uniform(0.2, longest_decay)
        sides, next_sides = self.size, np.roll(self.size, 1)
        surface = 2 * sides @ next_sides
        self._absorption = 24 * math.log(10) * sides.prod() / (SPEED_OF_SOUND * surface * decay)  # Sabine's formula
        meters_per_order = (sides * next_sides / np.hypot(sides, next_sides)).min()
        order = math.ceil(SPEED_OF_SOUND * decay / meters_per_order - 1)
        delays, gains, directions, orders = self._compute_arrivals(self.sample_position(rng), min(order, _MAX_ORDER))
        late = (orders > _EARLY_ORDER) & (delays < decay * SAMPLE_RATE)
        signs = rng.choice((-1, 1), late.sum())  # otherwise the dense tail sums coherently at low frequencies
        self._late_reverberation = encode_impulse_response(delays[late], gains[late] * signs, directions[late], formats)

    def _compute_arrivals(self, point: np.ndarray, order: int) -> tuple[np.ndarray, ...]:
        """The delay in samples, gain, direction and reflection count of each image of `point`, up to `order`."""
        indices, orders = _list_image_indices(order)
        source = self.recorder + point
        paths = indices * self.size + np.where(indices & 1, self.size - source, source) - self.recorder
        distances = np.sqrt(np.vecdot(paths, paths))
        delays = np.rint((distances - distances.min()) * SAMPLE_RATE / SPEED_OF_SOUND).astype(int)
        return delays, (1 - self._absorption) ** (orders / 2) / distances, paths / distances[:, None], orders

    def sample_position(self, rng: np.random.Generator) -> np.ndarray:
        while True:
            point = rng.uniform(0.3, self.size - 0.3) - self.recorder
            if _MIN_DISTANCE < np.linalg.norm(point) < _MAX_DISTANCE:
                return point

    def snap_positions(self, points: np.ndarray) -> np.ndarray:
        """Keep trajectories at a minimum distance from the recorder."""
        distances = np.linalg.norm(points, axis=1, keepdims=True)
        return points * np.maximum(1, _MIN_DISTANCE / 2 / distances)

    def add_source(self, out: np.ndarray, start: int, dry: np.ndarray, point: np.ndarray) -> None:
        """Add the direct sound and early reflections of `dry` at `point` to `out`, from sample `start` on."""
        delays, gains, directions, _ = self._compute_arrivals(point, _EARLY_ORDER)
        if "foa" in self.formats:  # its response has one tap per arrival, so it needs no FFT
            add_delayed_copies(out[:4], start, dry, delays, gains * compute_foa_gains(directions))
        if "mic" in self.formats:
            add_convolved(
                out[-4:], start - LEAD_SAMPLES, dry, encode_impulse_response(delays, gains, directions, ("mic",))
            )

    def sample_noise_responses(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [self._late_reverberation]

    def get_late_reverberation(self) -> np.ndarray:
        return self._late_reverberation


get_shoebox = lru_cache(64)(Shoebox)


@dataclass
class MeasuredRoom:
    """A room with responses at fixed points, with separate files for each point."""

    points: np.ndarray
    files: list[tuple[str, ...]]  # for each point, one for each format
    formats: tuple[str, ...]
    has_distance: bool
    lead_samples: int = 0

    def sample_position(self, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.points)

    def _find_nearest_index(self, points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points[..., None, :] - self.points, axis=-1).argmin(-1)

    def snap_positions(self, points: np.ndarray) -> np.ndarray:
        return self.points[self._find_nearest_index(points)]

    def _load_impulse_response(self, index: int) -> np.ndarray:
        parts = [load_sound(file, channels=4) for file in self.files[index]]
        return np.concatenate([part[: min(map(len, parts))] for part in parts], 1).T

    def get_impulse_response(self, point: np.ndarray) -> np.ndarray:
        """The response, trimmed to just before the direct sound so that it aligns with the labels."""
        response = self._load_impulse_response(int(self._find_nearest_index(point)))
        envelope = np.abs(response).max(0)
        return response[:, max(0, int((envelope > envelope.max() / 4).argmax()) - LEAD_SAMPLES) :]

    def add_source(self, out: np.ndarray, start: int, dry: np.ndarray, point: np.ndarray) -> None:
        add_convolved(out, start - self.lead_samples, dry, self.get_impulse_response(point))

    def sample_noise_responses(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [self.get_impulse_response(self.sample_position(rng)) for _ in range(6)]

    def get_late_reverberation(self) -> None:
        return None


type Room = Shoebox | MeasuredRoom


def read_impulse_response_table(path: Path) -> list[MeasuredRoom]:
    """A table with azimuth, elevation, and foa or mic or both; room and distance_m are optional."""
    rows = read_table(path, 3)
    while rows and not {"azimuth", "elevation"} <= {*parse_column_names(rows[0].cells)}:
        rows = rows[1:]  # titles above the header
    names = [parse_column_names([cell])[0] or normalize_name(cell) for cell in rows[0].cells] if rows else []
    formats = tuple(format for format in SCENE_FORMATS if format in names)
    if not formats or len(rows) < 2:
        raise SeldError(f"{path} needs a header with azimuth, elevation, and foa or mic, and a row for each response.")
    numeric = ("azimuth", "elevation", *(name for name in names if name.startswith("distance")))
    coordinates, files, rooms = [], [], []
    for row in rows[1:]:
        cells = dict(zip(names, row.cells + [""] * len(names), strict=False))
        numbers = np.array([parse_number(cells[name]) for name in numeric], float)
        if not np.isfinite(numbers).all() or abs(numbers[1]) > 90 or (numbers[2:] <= 0).any():
            raise SeldError(f"{path}, line {row.line}: {', '.join(numeric)} must be numbers that define a position.")
        if not all(cells[format] for format in formats):
            raise SeldError(f"{path}, line {row.line}: {' and '.join(formats)} must name the response's audio file.")
        coordinates.append(numbers)
        files.append(tuple(str((path.parent / cells[format]).absolute()) for format in formats))
        rooms.append(normalize_name(cells.get("room", "")))
        for file in files[-1]:
            load_sound(file, channels=4)
    values = np.array(coordinates, float)
    unit = 0.01 if "distance_cm" in infer_distance_column_unit(numeric, values, path) else 1
    points = to_vectors(values[:, 0], values[:, 1]) * (values[:, 2:3] * unit if len(numeric) > 2 else 1)
    groups = [np.flatnonzero(np.array(rooms) == room) for room in dict.fromkeys(rooms)]
    return [MeasuredRoom(points[group], [files[i] for i in group], formats, len(numeric) > 2) for group in groups]
