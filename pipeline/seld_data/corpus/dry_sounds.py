"""Identifies the dry sounds of synthetic scenes, also after resampling, re-encoding or a change of level.

A sound's id is its file's digest, a colon and a 256-bit sketch. Folds of earlier releases list only digests. Dry sounds
are often too short, or too quiet near 280 Hz, for the fingerprints of recordings.
"""

from collections.abc import Collection

import numpy as np

SKETCH_SECONDS = 0.5  # from the start of a sound, since decoding is slow
_FFT_SIZE = 4_096
_BIT_COUNT = 256
_BINS = slice(32, 32 + 2 * _BIT_COUNT)  # 190 to 3,200 Hz, where lossy codecs preserve the waveform
_MIN_CHANGE_FRACTION = 0.3  # of neighboring bits; the smooth spectra of clicks have fewer, and resemble each other
_MIN_CORRELATION = 0.65  # of two sketches; that of two recordings of one machine can reach 0.6
_BATCH_SIZE = 1_024


def make_sound_id(samples: np.ndarray, digest: str) -> str:
    """Each bit of the sketch compares two magnitudes in the spectrum of `samples`: `SKETCH_SECONDS` at 24 kHz."""
    folded = np.pad(samples, (0, -len(samples) % _FFT_SIZE)).reshape(-1, _FFT_SIZE).sum(0)
    magnitudes = np.abs(np.fft.rfft(folded))[_BINS]
    bits = magnitudes[::2] > magnitudes[1::2]
    return f"{digest}:{np.packbits(bits).tobytes().hex()}" if np.diff(bits).mean() > _MIN_CHANGE_FRACTION else digest


def get_sound_digest(sound_id: str) -> str:
    return sound_id.partition(":")[0]


def find_shared_sounds(queries: Collection[str], targets: Collection[str]) -> list[str]:
    """The ids in `queries` of the sounds that `targets` also has."""
    digests = {get_sound_digest(sound) for sound in targets}
    shared = {sound for sound in queries if get_sound_digest(sound) in digests}
    sketched = [sound for sound in queries if ":" in sound]
    target_signs = _parse_sound_sketches([sound for sound in targets if ":" in sound])
    for start in range(0, len(sketched), _BATCH_SIZE):
        batch = sketched[start : start + _BATCH_SIZE]
        correlations = (_parse_sound_sketches(batch) @ target_signs.T).max(1, initial=0) / _BIT_COUNT
        shared.update(batch[index] for index in np.flatnonzero(correlations > _MIN_CORRELATION))
    return sorted(shared)


def _parse_sound_sketches(sounds: list[str]) -> np.ndarray:
    """(sound, bit), as -1 and 1."""
    content = np.frombuffer(bytes.fromhex("".join(sound.partition(":")[2] for sound in sounds)), np.uint8)
    return np.unpackbits(content).reshape(-1, _BIT_COUNT).astype(np.float32) * 2 - 1
