"""Renders one scene: static and moving sources in a room, over diffuse noise."""

import math

import numpy as np

from seld_data.events import Events
from seld_data.geometry import to_angles
from seld_data.units import LABEL_HOP, LABEL_RATE
from seld_pipeline.synth.config import SynthesisConfig
from seld_pipeline.synth.convolution import add_convolved
from seld_pipeline.synth.rooms import Room
from seld_pipeline.synth.sounds import SoundBank, sample_dry_sound

_DRY_RMS = 0.03  # before distance attenuation
_MAX_EVENT_FRAMES = 10 * LABEL_RATE
_RESPONSE_STRIDE = 2  # label frames between the responses of a moving source
_SPEED_RANGE = 0.2, 1.0  # meters per second
_NOISE_FILTER = 0.9 ** np.arange(128, dtype=np.float32)  # a one-pole low-pass filter


def _find_audible_frames(dry: np.ndarray) -> np.ndarray:
    """The indices of label frames within 30 dB of the loudest, and of short gaps between them."""
    frames = dry.reshape(-1, LABEL_HOP)
    power = np.vecdot(frames, frames)
    is_audible = np.pad(power > 1e-3 * power.max(), 2)
    dilated = is_audible[:-2] | is_audible[1:-1] | is_audible[2:]
    return np.flatnonzero(dilated[:-2] & dilated[1:-1] & dilated[2:])


def _compute_rms(samples: np.ndarray) -> float:
    return math.sqrt(samples @ samples / len(samples))


def _sample_trajectory(rng: np.random.Generator, room: Room, frame_count: int, moving: bool) -> np.ndarray:
    """The source's position in each label frame. It moves at walking speed to a destination, then stops."""
    start = room.sample_position(rng)
    displacement = room.sample_position(rng) - start if moving else np.zeros(3)
    traveled = np.arange(frame_count) / LABEL_RATE * rng.uniform(*_SPEED_RANGE)
    return room.snap_positions(
        start + (traveled / (np.linalg.norm(displacement) + 1e-9)).clip(max=1)[:, None] * displacement
    )


def _render_event_into(mixture: np.ndarray, start: int, dry: np.ndarray, points: np.ndarray, room: Room) -> None:
    if (points == points[0]).all():
        room.add_source(mixture, start, dry, points[0])
        return
    step = _RESPONSE_STRIDE * LABEL_HOP
    crossfade = 1 - np.abs(np.arange(-step, step, dtype=np.float32)) / step  # overlapping copies sum to one
    for frame in range(-_RESPONSE_STRIDE, len(points) + _RESPONSE_STRIDE, _RESPONSE_STRIDE):
        fade_start = frame * LABEL_HOP + LABEL_HOP // 2 - step
        first, last = max(0, fade_start), min(len(dry), fade_start + len(crossfade))
        if first < last:
            faded = dry[first:last] * crossfade[first - fade_start : last - fade_start]
            room.add_source(mixture, start + first, faded, points[min(max(frame, 0), len(points) - 1)])


def _add_diffuse_sound(out: np.ndarray, rng: np.random.Generator, room: Room, dry_sum: np.ndarray, snr: float) -> None:
    """Add the late reverberation of `dry_sum`, and low-pass noise `snr` dB below the first channel's total.

    Where a room has a late reverberation, it is also the response of the noise, so one convolution serves both.
    """
    tail, sample_count = room.get_late_reverberation(), len(dry_sum)
    responses = room.sample_noise_responses(rng)
    signal_power = _compute_rms(out[0]) ** 2
    if tail is not None:
        signal_power += _compute_rms(dry_sum) ** 2 * (tail[0] @ tail[0])
    noise_power = sum(np.square(np.convolve(response[0], _NOISE_FILTER)).sum() for response in responses)
    gain = math.sqrt(signal_power / noise_power * 10 ** (-snr / 10) * 12)  # uniform noise has a variance of 1/12
    for response in responses:
        tap_count = response.shape[1]
        excitation = np.zeros(tap_count + room.lead_samples + sample_count, np.float32)
        if tail is not None:
            excitation[tap_count:][:sample_count] = dry_sum
        add_convolved(excitation[None], 0, rng.random(len(excitation), np.float32) - 0.5, gain * _NOISE_FILTER[None])
        add_convolved(out, -tap_count - room.lead_samples, excitation, response)


def render_scene(
    rng: np.random.Generator, room: Room, bank: SoundBank, config: SynthesisConfig
) -> tuple[np.ndarray, Events]:
    """(channel, sample) audio, with four channels for each of the room's formats, and its labels."""
    frame_count, snr = round(config.seconds * LABEL_RATE), rng.uniform(min(config.snr), max(config.snr))
    audio = np.zeros((4 * len(room.formats), frame_count * LABEL_HOP), np.float32)
    dry_sum, rows = np.zeros(audio.shape[1], np.float32), []
    for source in range(config.overlap):
        mean_gap = 10 * 3**source  # each additional source is active less often
        frame = int(rng.exponential(mean_gap)) if source else int(rng.integers(min(mean_gap, frame_count)))
        while frame < frame_count:
            label = int(rng.choice(list(bank.files)))
            dry = sample_dry_sound(rng, bank.files[label], config.vary or 0)
            length = min(math.ceil(len(dry) / LABEL_HOP), _MAX_EVENT_FRAMES, frame_count - frame)
            peak_index = int(np.abs(dry).argmax())  # included in every excerpt, so that none is only background
            offset = int(
                np.clip(peak_index - rng.integers(length * LABEL_HOP), 0, max(0, len(dry) - length * LABEL_HOP))
            )
            dry = np.pad(dry[offset:], (0, LABEL_HOP))[: length * LABEL_HOP]
            audible = _find_audible_frames(dry)
            dry *= _DRY_RMS * 10 ** (rng.uniform(-5, 5) / 20) / _compute_rms(dry.reshape(length, -1)[audible].ravel())
            points = _sample_trajectory(rng, room, length, rng.random() < config.moving)
            _render_event_into(audio, frame * LABEL_HOP, dry, points, room)
            dry_sum[frame * LABEL_HOP :][: len(dry)] += dry
            distances = np.linalg.norm(points, axis=1) if room.has_distance else np.full(length, np.nan)
            columns = frame + np.arange(length), [label] * length, [source] * length, *to_angles(points), distances
            rows.append(np.column_stack(columns)[audible])
            frame += length + 1 + int(rng.exponential(mean_gap))
    _add_diffuse_sound(audio, rng, room, dry_sum, snr)
    if (peak := max(audio.max(), -audio.min())) > 0.9:
        audio *= 0.9 / peak
    return audio, Events.of(*np.concatenate(rows).T)
