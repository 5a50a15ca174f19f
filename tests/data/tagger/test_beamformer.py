"""The covariance feature and the beamformer, on plane waves that are encoded independently of their steering model."""

import numpy as np
import pytest
import torch
from scipy import signal

from seld_data.geometry import compute_angle, to_vectors
from seld_data.microphones import get_capsule_positions
from seld_data.tagger.beamformer import Beamformer
from seld_data.tagger.spectrogram import build_tagger_filters, select_covariance_channels
from seld_pipeline.audio.extract import extract
from seld_pipeline.synth.encoding import encode_impulse_response
from support import format_array_name

SAMPLE_COUNT = 48_000
RING = format_array_name(0.05 * to_vectors(np.arange(8) * 45, np.zeros(8)).round(4))
LINE = format_array_name([(0, y, 0) for y in (0.06, 0.02, -0.02, -0.06)])
WIDE = format_array_name([(0.15, 0.15, 0.1), (0.15, -0.15, -0.1), (-0.15, 0.15, -0.1), (-0.15, -0.15, 0.1)])
MICROPHONES = pytest.mark.parametrize(
    "microphone", ["foa", "mic", "stereo", RING, LINE, WIDE], ids=["foa", "mic", "stereo", "ring", "line", "wide"]
)


def encode_plane_wave(source, microphone, azimuth, elevation=0):
    x, y, z = direction = to_vectors(azimuth, elevation)
    if microphone in ("foa", "stereo"):
        return np.outer(source, [1, y, z, x] if microphone == "foa" else [1 + y, 1 - y])
    if microphone == "mic":
        response = encode_impulse_response(np.zeros(1, int), np.ones(1), direction[None], ("mic",))
        return signal.fftconvolve(source[:, None], response.T, axes=0)[: len(source)]
    phases = (
        2
        * np.pi
        * np.outer(np.fft.rfftfreq(len(source), 1 / 24_000), get_capsule_positions(microphone) @ direction)
        / 343
    )
    return np.fft.irfft(np.fft.rfft(source)[:, None] * np.exp(1j * phases), axis=0)


def compute_covariance(samples, microphone):
    settings = {} if microphone in ("foa", "mic") else {"audio.array": microphone}
    format = microphone if microphone in ("foa", "stereo") else "mic"
    return extract(samples, ["covariance"], settings, sample_rate=24_000, format=format)["covariance"]


def compute_beams(samples, microphone):
    return Beamformer(microphone)(torch.from_numpy(compute_covariance(samples, microphone))[None])


def make_source(seed):
    return np.random.default_rng(seed).standard_normal(SAMPLE_COUNT) / 50


def test_covariance_is_the_packed_outer_product_in_each_band():
    samples = np.random.default_rng(0).standard_normal((4_800, 4)).astype(np.float32) / 20
    window = torch.hann_window(600)
    spectra = torch.stft(torch.from_numpy(samples.T), 768, 240, 600, window, pad_mode="constant", return_complex=True)
    products = np.einsum("ift,jft,fb->tijb", spectra.numpy(), spectra.numpy().conj(), build_tagger_filters())
    expected = (products.real + products.imag).reshape(21, 16, 118)[:20]
    np.testing.assert_allclose(compute_covariance(samples, "foa"), expected, atol=1e-5 * expected.max())


def test_large_array_is_reduced_to_six_separate_channels():
    assert len(set(select_covariance_channels(RING))) == 6
    assert select_covariance_channels(LINE) == [0, 1, 2, 3]


@MICROPHONES
def test_first_look_points_at_a_plane_wave(microphone):
    elevation = {"stereo": 0, LINE: 0}.get(microphone, 30)
    beams = compute_beams(encode_plane_wave(make_source(0), microphone, -50, elevation), microphone)
    assert compute_angle(beams.directions[0, 0].numpy(), to_vectors(-50, elevation)).max() < 8
    assert beams.strength[0, 0].min() > 5


@pytest.mark.parametrize("microphone", ["foa", "mic"])
def test_each_beam_holds_the_source_in_its_direction(microphone):
    is_first = np.arange(SAMPLE_COUNT) // 4_800 % 2 == 0  # the sources alternate every 20 frames
    samples = encode_plane_wave(make_source(0) * is_first, microphone, 100, 10)
    samples = samples + encode_plane_wave(make_source(1) * ~is_first, microphone, -20, -20)
    beams = compute_beams(samples, microphone)
    for direction, active_index in ((to_vectors(100, 10), 0), (to_vectors(-20, -20), 1)):
        errors = compute_angle(beams.directions[0].mean(1).numpy(), direction)
        assert errors.min() < 8
        power = beams.power[0, errors.argmin()].sum(0).view(5, 2, 20)[..., 3:-3].mean((0, 2))
        assert power[active_index] > 30 * power[1 - active_index]


@MICROPHONES
@pytest.mark.slow
def test_noise_and_silence_have_almost_no_strength(microphone):
    rng = np.random.default_rng(0)
    angles = zip(rng.uniform(-180, 180, 40), np.degrees(np.arcsin(rng.uniform(-1, 1, 40))), strict=True)
    diffuse = sum(encode_plane_wave(make_source(seed), microphone, *pair) for seed, pair in enumerate(angles)) / 10
    for samples in (diffuse, rng.standard_normal(diffuse.shape) / 50, 0 * diffuse):
        beams = compute_beams(samples, microphone)
        assert beams.strength.mean(2).max() < 0.3
        assert all(values.isfinite().all() for values in beams)
