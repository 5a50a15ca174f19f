"""Events drawn over a 360-degree video."""

import colorsys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from seld_data.events import Events
from seld_data.geometry import to_panorama_position
from seld_data.units import LABEL_RATE
from seld_pipeline.audio.files import AudioFile, to_float
from seld_pipeline.visual.video import iter_frames, write_video

_WIDTH, _HEIGHT, _RADIUS = 960, 480, 22


def _render_frames(video: str, events: Events, classes: Sequence[str]) -> Iterator[np.ndarray]:
    font, frames, frame = ImageFont.load_default(16), events.frame, 0
    for pixels, count in iter_frames(video, LABEL_RATE, _WIDTH, _HEIGHT):
        for _ in range(count):
            image = Image.fromarray(pixels)
            draw = ImageDraw.Draw(image)
            for _, label, _, azimuth, elevation, _ in events.table[slice(*frames.searchsorted([frame, frame + 1]))]:
                column, row = to_panorama_position(azimuth, elevation)
                color = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.382 % 1, 0.7, 1))
                for wrap in (-1, 0, 1):  # a marker on the seam shows at both edges
                    x, y = (column + wrap) * _WIDTH, row * _HEIGHT
                    draw.ellipse((x - _RADIUS, y - _RADIUS, x + _RADIUS, y + _RADIUS), outline=color, width=4)
                    name = classes[int(label)]
                    draw.text((x, y + _RADIUS + 4), name, color, font, "ma", stroke_width=2, stroke_fill=0)
            frame += 1
            yield np.asarray(image)


def write_overlay(path: Path, video: str, audio: AudioFile, events: Events, classes: Sequence[str]) -> None:
    """Write one video frame per label frame, with the first audio channel as the soundtrack."""
    mono = (np.ascontiguousarray(to_float(chunk)[:, 0]) for chunk in audio.iter_chunks() if len(chunk))
    write_video(path, _render_frames(video, events, classes), LABEL_RATE, mono)
