import numpy as np
import pytest
import soundfile

from seld_data.errors import SeldError
from seld_data.units import SAMPLE_RATE, SPEED_OF_SOUND
from seld_pipeline.audio.arrays import ArrayBackend, get_array_backend
from seld_pipeline.synth import convolution
from seld_pipeline.synth.config import SynthesisConfig
from seld_pipeline.synth.encoding import LEAD_SAMPLES, encode_impulse_response
from seld_pipeline.synth.rooms import Shoebox
from seld_pipeline.synth.scenes import render_scene
from seld_pipeline.synth.sounds import SoundBank, read_sound_start, sample_dry_sound
from support import make_noise, write_wav


@pytest.mark.parametrize("backend", [ArrayBackend(), get_array_backend("cpu")], ids=["numpy", "default"])
def test_convolution_equals_the_direct_sum(backend, monkeypatch):
    monkeypatch.setattr(convolution, "get_array_backend", lambda device: backend)
    monkeypatch.setattr(convolution, "_FFT_BATCH_SAMPLES", 20_000)
    rng = np.random.default_rng(0)
    for length, tap_count, start in rng.integers((1, 1, -6_000), (15_000, 2_000, 12_000), (12, 3)).tolist():
        dry, response = rng.standard_normal(length, np.float32), rng.standard_normal((2, tap_count), np.float32)
        expected, actual = np.ones((2, 40_000)), np.ones((2, 10_000), np.float32)
        expected[:, 6_000 + start :][:, : length + tap_count - 1] += [np.convolve(dry, taps) for taps in response]
        convolution.add_convolved(actual, start, dry, response)
        np.testing.assert_allclose(actual, expected[:, 6_000:16_000], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_shoebox_matches_pyroomacoustics(seed):
    pyroomacoustics = pytest.importorskip("pyroomacoustics")
    room, rng = Shoebox((seed,), 0.2, ("foa", "mic")), np.random.default_rng(seed)
    point, dry = room.sample_position(rng), rng.standard_normal(13_000, np.float32)
    absorption, _ = pyroomacoustics.inverse_sabine(0.2, room.size, SPEED_OF_SOUND)
    oracle = pyroomacoustics.ShoeBox(room.size, materials=pyroomacoustics.Material(absorption), max_order=2)
    oracle.add_source(room.recorder + point).add_microphone(room.recorder).image_source_model()
    paths = oracle.sources[0].images.T - room.recorder
    distances = np.linalg.norm(paths, axis=1)
    delays = np.rint((distances - distances.min()) * SAMPLE_RATE / SPEED_OF_SOUND).astype(int)
    response = encode_impulse_response(delays, oracle.sources[0].damping[0] / distances, paths / distances[:, None])
    actual = np.zeros((8, len(dry)), np.float32)
    room.add_source(actual, 0, dry, point)
    np.testing.assert_allclose(actual, [np.convolve(dry, h)[LEAD_SAMPLES:][: len(dry)] for h in response], atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_noise_has_the_requested_snr(tmp_path, seed):
    bank = SoundBank(("hiss",), {0: [str(write_wav(tmp_path / "hiss.wav", make_noise(1)[:, :1]))]})
    room = Shoebox((seed,), 0.4, ("foa",))
    clean, noisy = (
        render_scene(np.random.default_rng(seed), room, bank, SynthesisConfig(seconds=4, snr=(snr, snr)))[0][0]
        for snr in (200, 20)
    )
    assert 20 * np.log10(clean.std() / (noisy - clean).std()) == pytest.approx(20, abs=0.5)


def test_lossy_sound_is_rejected_only_if_it_is_silent_throughout(tmp_path):
    path = str(tmp_path / "sound.ogg")
    soundfile.write(path, np.r_[np.zeros(2 * SAMPLE_RATE), make_noise(0.2)[:, 0]], SAMPLE_RATE)
    read_sound_start(path)
    soundfile.write(path, np.zeros(2 * SAMPLE_RATE), SAMPLE_RATE)
    with pytest.raises(SeldError, match="is silent"):
        read_sound_start(path)


def test_changed_sound_is_loaded_again(tmp_path):
    for seconds in (1, 2):
        path = str(write_wav(tmp_path / "sound.wav", make_noise(seconds)[:, :1]))
        assert len(sample_dry_sound(np.random.default_rng(0), [path], 0)) == seconds * SAMPLE_RATE
