"""Unstated ambisonic conventions and arrays, as the commands report them."""

import numpy as np
import pytest
import soundfile

import seldkit
from model_factory import build_test_model
from seld_data.errors import SeldError
from seld_data.geometry import get_capsule_axes, to_vectors
from seld_data.steering import build_fibonacci_sphere, compute_plane_wave_responses
from seld_pipeline.audio.files import SilentZFiller, open_audio
from seld_pipeline.audio.fingerprinting import AudioFingerprinter
from support import build_cache, format_array_name, make_noise, write_wav

SQUARE = np.array([[1, 1, 0], [1, -1, 0], [-1, -1, 0], [-1, 1, 0]])
ARRAYS = {
    "small tetrahedron": (0.015 * get_capsule_axes(), "closer together"),
    "small square": (0.023 * SQUARE, "does not sound like STARSS's"),
    "square": (0.04 * SQUARE, "in one plane"),
    "line": (np.outer(range(4), [0, 0.06, 0]), "in one plane"),
    "large tetrahedron": (0.15 * get_capsule_axes(), "farther apart"),
}


def simulate_room(microphone, reverberation=0.6, source_count=5):
    """Six seconds of consecutive noise bursts, in a diffuse field with `reverberation` times their amplitude."""
    rng, directions = np.random.default_rng(0), build_fibonacci_sphere(24)
    gains = np.full((24, 30), reverberation / 24**0.5)
    gains[rng.choice(range(6, 18), source_count).repeat(30 // source_count), range(30)] += 1
    gains[:, ::3] /= 20
    sources = gains * rng.standard_normal((241, 24, 60)).view(complex)
    segments = np.fft.irfft(compute_plane_wave_responses(microphone, directions, 480) @ sources, axis=0)
    return np.tile(segments.transpose(2, 0, 1), (1, 10, 1)).reshape(-1, 4).astype(np.float32)


def describe_mismatch(audio, format="foa"):
    fingerprinter = AudioFingerprinter(format)
    list(fingerprinter.process_chunks([audio]))
    return fingerprinter.describe_format_mismatch()


def convert_to_fuma(audio):
    return audio[:, [0, 3, 1, 2]] * [2**-0.5, 1, 1, 1]


FOA = simulate_room("foa")
CONVENTIONS = {"fuma": convert_to_fuma(FOA), "n3d": FOA * [1, *[3**0.5] * 3], "horizontal": FOA * [1, 1, 0, 1]}


@pytest.mark.slow
@pytest.mark.parametrize("order", CONVENTIONS)
def test_unstated_convention_raises_and_the_advice_works(tmp_path, order):
    path, advice = write_wav(tmp_path / "data/eval/a.wav", CONVENTIONS[order]), f'"audio.order": "{order}"'
    model, settings = build_test_model("swift", **{"options.width": 4}), {"audio.order": order}
    with pytest.raises(SeldError, match=advice):
        seldkit.cache_features(tmp_path / "data", tmp_path / "cache", features=["mel"], workers=0)
    with pytest.raises(SeldError, match=advice):
        seldkit.Predictor(model)(path)
    assert build_cache(tmp_path / "data", tmp_path / "cache", settings=settings).counts["computed"] == 1
    seldkit.Predictor(model, settings=settings)(path)
    converted = np.concatenate(list(open_audio(str(path), order).iter_chunks()))
    channels = [0, 1, 3] if order == "horizontal" else slice(None)
    np.testing.assert_allclose(converted[:, channels], FOA[:, channels], atol=1e-4)


def test_horizontal_fuma_is_refused_until_both_properties_are_stated(tmp_path):
    path = str(write_wav(tmp_path / "a.wav", convert_to_fuma(CONVENTIONS["horizontal"])))
    for order, expected in (("", '"fuma"'), ("fuma", "fuma-horizontal")):
        assert expected in describe_mismatch(np.concatenate(list(open_audio(path, order).iter_chunks())))
    assert not describe_mismatch(np.concatenate(list(open_audio(path, "fuma-horizontal").iter_chunks())))


def test_filled_z_has_no_intensity_and_ignores_chunk_sizes():
    audio = make_noise(2) * np.float32([1, 1, 0, 1])
    filled, filler = SilentZFiller("horizontal").process_chunk(audio), SilentZFiller("horizontal")
    np.testing.assert_array_equal(np.concatenate([*map(filler.process_chunk, np.split(audio, [0, 7, 5_000]))]), filled)
    assert filled[:, 2].std() > filled[:, 0].std() / 3 and abs(np.corrcoef(filled.T)[0, 2]) < 0.02


def test_check_compares_the_azimuths_of_horizontal_recordings(tmp_path):
    for azimuth in (30, -100):
        gains = np.array([2**0.5, np.sin(np.radians(azimuth)), 0, np.cos(np.radians(azimuth))])
        write_wav(tmp_path / f"data/train/take{azimuth}.wav", make_noise(2, azimuth % 7)[:, :1] * gains)
        (tmp_path / f"data/train/take{azimuth}.csv").write_text("".join(f"{i},0,0,{azimuth},45\n" for i in range(20)))
    report = seldkit.check(tmp_path / "data")
    assert not report.faults and report.direction_error < 5 and 'order = "horizontal"' in " ".join(report.notes)


@pytest.mark.parametrize("name", ARRAYS)
def test_other_arrays_are_detected(name):
    positions, evidence = ARRAYS[name]
    assert evidence in describe_mismatch(simulate_room(format_array_name(positions)), "mic")


@pytest.mark.parametrize("reverberation", [0, 0.3, 0.6])
@pytest.mark.parametrize("name", ["small tetrahedron", "square", "line"])
def test_other_arrays_are_detected_in_dry_and_noisy_rooms(name, reverberation):
    audio = simulate_room(format_array_name(ARRAYS[name][0]), reverberation)
    assert "does not sound like STARSS's" in describe_mismatch(audio + make_noise(6) * audio.std() / 2, "mic")


@pytest.mark.parametrize("dipole_noise", [0.6, 1, 3])
@pytest.mark.parametrize("signal_to_noise_db", [20, 10, 0])
def test_noise_does_not_make_sn3d_sound_like_another_convention(signal_to_noise_db, dipole_noise):
    gains = 20 * FOA[:, 0].std() * 10 ** (-signal_to_noise_db / 20) * np.array([1, *[dipole_noise] * 3])
    assert [describe_mismatch(FOA + make_noise(6, seed) * gains) for seed in range(3)] == ["", "", ""]


def test_noisy_fuma_is_detected():
    assert "like FuMa" in describe_mismatch(convert_to_fuma(FOA + make_noise(6) * 20 * FOA[:, 0].std() / 10))


@pytest.mark.parametrize("format", ["foa", "mic"])
@pytest.mark.parametrize(("reverberation", "source_count"), [(0, 1), (0, 2), (0.2, 1), (0.3, 2), (0.6, 5), (2, 5)])
def test_standard_microphones_pass_in_any_room(format, reverberation, source_count):
    assert not describe_mismatch(simulate_room(format, reverberation, source_count), format)


@pytest.mark.parametrize("reverberation", [0, 0.3, 1])
def test_tetrahedron_without_its_sphere_passes(reverberation):
    assert not describe_mismatch(simulate_room(format_array_name(0.042 * get_capsule_axes()), reverberation), "mic")


@pytest.mark.parametrize(("azimuths", "elevations"), [((60, -120), (0, 0)), ((20, 30), (50, -30))])
def test_two_simultaneous_anechoic_sources_pass(azimuths, elevations):
    responses = compute_plane_wave_responses("mic", to_vectors(azimuths, elevations), 128)
    filters, sources = np.fft.irfft(responses, axis=0).transpose(1, 2, 0), make_noise(4).T[:2]
    audio = np.column_stack([sum(map(np.convolve, sources, channel_filters)) for channel_filters in filters])
    assert not describe_mismatch(audio, "mic")


def test_recorder_noise_and_anechoic_horizontal_sources_pass():
    mostly_silent = np.concatenate([FOA, np.zeros_like(FOA), np.zeros_like(FOA)])
    assert not describe_mismatch(mostly_silent + make_noise(18) * [0.1, 0.17, 0.17, 0.17])
    assert not describe_mismatch(make_noise(3)[:, :1] * [1, 0.6, 0, 0.8])


@pytest.mark.slow
def test_unstated_array_raises_until_an_array_is_stated(tmp_path):
    array = format_array_name(ARRAYS["square"][0])
    path = write_wav(tmp_path / "data/eval/a.wav", simulate_room(array))
    model = build_test_model("swift", "mic", **{"options.width": 4})
    with pytest.raises(SeldError, match=r"audio\.array"):
        seldkit.Predictor(model)(path)
    seldkit.Predictor(model, settings={"audio.array": "mic"})(path)
    with pytest.raises(SeldError, match=r"audio\.array"):
        build_cache(tmp_path / "data", tmp_path / "cache", format="mic")
    for stated in (array, "mic"):
        report = build_cache(tmp_path / "data", tmp_path / "cache", format="mic", settings={"audio.array": stated})
        assert report.counts["computed"] == 1


def test_real_recordings_pass_only_in_their_own_convention(reference):
    for path in (reference / "data/recordings").glob("starss*.wav"):
        audio = soundfile.read(path)[0]
        assert not describe_mismatch(audio)
        assert "like FuMa" in describe_mismatch(convert_to_fuma(audio))
        assert "like N3D" in describe_mismatch(audio * [1, *[3**0.5] * 3])
    for path in (reference / "data/real/mic/mic").iterdir():
        assert not describe_mismatch(soundfile.read(path)[0], "mic")
