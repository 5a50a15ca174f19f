"""Figures, drawn without pyplot, so no display is needed. Text is never parsed as mathtext."""

import base64
import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from seld_data.cache import Cache
from seld_data.events import Events
from seld_data.events.spans import Span, build_spans
from seld_data.features import FEATURES
from seld_data.provenance import Provenance
from seld_data.spectrograms import MAX_COLUMNS, Spectrogram, TimeRange, compute_bin_frequencies, resolve_time_range
from seld_data.storage.protected_writer import ProtectedWriter
from seld_data.units import LABEL_RATE
from seld_trainer.report.analysis import AZIMUTH_EDGES, ELEVATION_EDGES

_MAX_CLASS_TICKS = 25
_MAX_ID_LABELS = 60
_FREQUENCY_TICK_COUNT = 5
_PALETTE = matplotlib.colormaps["tab10"].colors + matplotlib.colormaps["Dark2"].colors[3:]  # type: ignore[attr-defined]
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
apply_style = matplotlib.rc_context(_STYLE)


@apply_style
def _render_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def save_figure(figure: Figure, path: Path, force: bool = False, provenance: Provenance | None = None) -> None:
    """Write a PNG file. Replacing an edited or foreign file requires `force`."""
    with ProtectedWriter("picture", force).write_file(path, provenance) as temporary_path:
        temporary_path.write_bytes(_render_png(figure))


def to_data_url(figure: Figure) -> str:
    return f"data:image/png;base64,{base64.b64encode(_render_png(figure)).decode()}"


def _convert_to_db(rows: np.ndarray, kind: str) -> np.ndarray:
    """Convert the rows of a "db", "magnitude" or "samples" channel to (row, bin) decibels."""
    if kind == "samples":
        rows = np.abs(np.fft.rfft(rows * np.hanning(rows.shape[-1])))
    return rows if kind == "db" else 20 * np.log10(rows + 1e-5)


def read_spectrogram(
    cache: Cache, recording: str, names: Sequence[str], time_range: TimeRange | None = None
) -> Spectrogram | None:
    """The spectrogram of the first channel, from the first of the named features that holds levels or samples.

    Returns None if there is none. Only built-in features are considered, so that no custom code is imported.
    """
    for name in names:
        if name in FEATURES and (kind := next(iter(FEATURES[name].kinds), "")) in ("db", "magnitude", "samples"):
            rate = cache.get_variant(name).rate
            time_range = resolve_time_range(time_range, cache.rows(recording, name) / rate)
            start, stop = (round(seconds * rate) for seconds in time_range)
            edges = np.linspace(start, stop, min(MAX_COLUMNS, stop - start) + 1).round().astype(int).tolist()
            blocks = (cache.read(recording, name, *rows)[:, 0] for rows in itertools.pairwise(edges))
            levels = np.array([_convert_to_db(block, kind).max(0) for block in blocks]).T
            return Spectrogram(levels, compute_bin_frequencies(name, len(levels)), time_range)
    return None


@apply_style
def plot_timeline(
    title: str,
    background: Spectrogram | None,
    reference: Events | None,
    prediction: Events,
    classes: Sequence[str],
    time_range: TimeRange | None = None,
) -> Figure:
    """Draw one recording's classes, azimuths and elevations over time, below its spectrogram if there is one.

    References are broad and pale. Predictions are thin and dark, and joined into tracks that show their ids.
    """
    all_events = [prediction] if reference is None else [reference, prediction]
    whole_range = 0, max(1, *(events.end for events in all_events)) / LABEL_RATE
    start, end = background.time_range if background else resolve_time_range(time_range or whole_range)
    visible = [
        events[(events.frame + 1 > start * LABEL_RATE) & (events.frame < end * LABEL_RATE)] for events in all_events
    ]
    present = np.unique(np.concatenate([events.label for events in visible]))
    heights = (2, 3, 3, 2) if background else (3, 3, 2)
    figure = Figure((11, 0.75 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    axes[0].set_title(title if reference is None else f"{title} (pale: reference, dark: prediction)")
    panels = axes[-3:]
    if background:
        _draw_spectrogram(axes[0], background)
    # The whole recording is tracked, so that the ids do not depend on the time range.
    spans = [s for s in build_spans(prediction, np.ones(len(prediction)), classes) if s.end > start and s.start < end]
    for row, label in enumerate(present):
        color = np.array(_PALETTE[label % len(_PALETTE)])
        if reference is not None:
            _draw_event_markers(panels, visible[0][visible[0].label == label], row, 0.7 + 0.3 * color, 7)
        _draw_event_markers(panels, visible[-1][visible[-1].label == label], row, color, 2)
        class_spans = [span for span in spans if span.label == classes[label]]
        _draw_tracks(panels, class_spans, row, color)
        for span in class_spans if len(spans) <= _MAX_ID_LABELS else ():
            time, azimuth = next(point for point in span.trajectory[:, :2] if point[0] + 1 / LABEL_RATE > start - 1e-9)
            panels[1].annotate(
                str(span.id), (max(time, start), azimuth), (0, 4), textcoords="offset points", color=color
            )
    tick_rows = range(0, len(present), len(present) // (_MAX_CLASS_TICKS + 1) + 1)
    panels[0].set_yticks(tick_rows, [classes[present[row]] for row in tick_rows])
    panels[0].set_ylim(max(1, len(present)) - 0.4, -0.6)
    panels[1].set(ylabel="azimuth (°)", ylim=(-190, 190), yticks=range(-180, 181, 90))
    panels[2].set(ylabel="elevation (°)", ylim=(-95, 95), yticks=range(-90, 91, 45))
    panels[2].set(xlabel="seconds", xlim=(start, end))
    for panel in panels:
        panel.grid(alpha=0.25)
    return figure


def _draw_spectrogram(panel: Axes, spectrogram: Spectrogram) -> None:
    levels, frequencies, time_range = spectrogram
    extent = (*time_range, -0.5, len(levels) - 0.5)
    panel.imshow(levels, "magma", aspect="auto", origin="lower", extent=extent, vmin=levels.max() - 70)
    evenly_spaced = frequencies[(np.linspace(0.1, 0.9, _FREQUENCY_TICK_COUNT) * len(levels)).astype(int)]
    ticks = sorted({int(float(f"{hertz:.1g}")) for hertz in evenly_spaced})  # one significant digit
    panel.set_yticks(np.interp(ticks, frequencies, range(len(levels))), [f"{hertz:,}" for hertz in ticks])
    panel.set_ylabel("frequency (Hz)")


def _draw_event_markers(panels: Sequence[Axes], events: Events, class_row: int, color: np.ndarray, size: int) -> None:
    times, depth = (events.frame + 0.5) / LABEL_RATE, 2 + 1 / size  # smaller markers are drawn over larger ones
    for panel, values in zip(panels, (np.full(len(events), class_row), events.azimuth, events.elevation), strict=True):
        panel.plot(times, values, "s", color=color, markersize=size, markeredgewidth=0, zorder=depth)


def _draw_tracks(panels: Sequence[Axes], spans: Sequence[Span], class_row: int, color: np.ndarray) -> None:
    """Join the points of each span. NaN interrupts the line between spans, and where the azimuth wraps around."""
    separator = np.full((1, 3), np.nan)
    points = np.concatenate([separator, *(part for span in spans for part in (span.trajectory[:, :3], separator))])
    times, azimuths, elevations = points.T + [[0.5 / LABEL_RATE], [0], [0]]
    azimuths[1:][np.abs(np.diff(azimuths)) > 180] = np.nan
    for panel, values in zip(panels, (np.full(len(times), class_row), azimuths, elevations), strict=True):
        panel.plot(times, values, color=color, linewidth=0.7, zorder=3)


@apply_style
def plot_error_by_direction(errors: np.ndarray) -> Figure:
    """Draw (elevation, azimuth) mean errors in degrees. As in the video, positive azimuths are on the left."""
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    mesh = axes.pcolormesh(AZIMUTH_EDGES, ELEVATION_EDGES, errors, cmap="viridis", vmin=0)
    figure.colorbar(mesh, label="mean error (°)")
    axes.set(xlabel="azimuth (°)", xticks=AZIMUTH_EDGES[::2], xlim=(180, -180))
    axes.set(ylabel="elevation (°)", yticks=ELEVATION_EDGES)
    return figure
