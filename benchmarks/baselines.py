"""Baseline implementations in librosa and eager torch. Benchmarks are measured, and tests checked, against these.

As a script, it is the serial feature extraction: baselines.py AUDIO_DIR OUT mel,iv
"""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import soundfile

RATE = 24_000


def features(samples: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """(frame, channel, bin) arrays from (sample, channel) float32."""
    audio, arrays = np.ascontiguousarray(samples.T), {}
    if {"mel", "iv", "gcc"} & {*names}:
        spectra = librosa.stft(audio, n_fft=1024, hop_length=480, win_length=960)[..., : len(samples) // 480]
        filters, power = librosa.filters.mel(sr=RATE, n_fft=1024, n_mels=64), np.abs(spectra) ** 2
    if "mel" in names:
        arrays["mel"] = np.stack([librosa.power_to_db(filters @ channel) for channel in power])
    if "iv" in names:
        arrays["iv"] = filters @ ((spectra[0].conj() * spectra[1:]).real / (1e-8 + power[0] + power[1:].mean(0)))
    if "gcc" in names:
        pairs = (spectra[m].conj() * spectra[n] + 0 for m, n in itertools.combinations(range(4), 2))
        arrays["gcc"] = np.stack([np.fft.irfft(np.exp(1j * np.angle(p)), axis=0)[np.arange(-32, 32)] for p in pairs])
    if "vqt" in names:
        levels = np.abs(librosa.vqt(audio, sr=RATE, hop_length=480, n_bins=64, bins_per_octave=8))
        arrays["vqt"] = librosa.amplitude_to_db(levels[..., : len(samples) // 480], top_db=None)
    if {"magnitude", "ipd"} & {*names}:
        spectra = librosa.stft(audio, n_fft=512, hop_length=240)[..., : len(samples) // 240]
        phase = np.angle(spectra)
        arrays |= {"magnitude": np.abs(spectra), "ipd": (phase[1:] - phase[0]) % (2 * np.pi)}
    return {name: arrays[name].transpose(2, 0, 1) for name in names}


def adpit_loss(output: Any, target: Any) -> Any:
    import torch

    sources = (target[..., :3, :].norm(dim=-2) > 0.5).sum(-2).clamp(min=1)
    costs = [
        (output - target[:, :, way, :3]).square().mean((2, 3)).masked_fill(sources != count, torch.inf)
        for count in (1, 2, 3)
        for way in map(list, itertools.product(range(count), repeat=3))
        if len(set(way)) == count
    ]
    return torch.stack(costs).min(0).values.mean()


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).rglob("*.wav")):
        arrays = features(soundfile.read(path, dtype="float32")[0], sys.argv[3].split(","))
        np.save(Path(sys.argv[2], path.stem), np.concatenate(list(arrays.values()), 1))
