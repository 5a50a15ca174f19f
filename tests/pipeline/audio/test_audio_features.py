import multiprocessing
from functools import partial

import librosa
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from threadpoolctl import threadpool_info, threadpool_limits

from baselines import features as compute_baseline
from seld_data.cache import open_cache
from seld_data.errors import SeldError
from seld_data.features import FEATURES
from seld_data.machine import disable_malloc_trim
from seld_pipeline.audio.arrays import ArrayBackend, get_array_backend
from seld_pipeline.audio.extract import extract
from seld_pipeline.audio.files import open_audio
from support import invoke_cli, make_noise, write_wav

BLOCK_COUNT_CHANGES = st.integers(70_000, 74_000) | st.integers(118_000, 122_000)
extract_array = partial(extract, sample_rate=24_000)


def compute_relative_error(actual, expected_values):
    return np.linalg.norm(actual - expected_values) / np.linalg.norm(expected_values)


def cache_and_read(tmp_path, samples, names, format="foa", **options):
    write_wav(tmp_path / "in" / "a.wav", samples, **options)
    invoke_cli(
        "features", tmp_path / "in", "--cache", tmp_path / "out", "--format", format, "--features", ",".join(names)
    )
    cache = open_cache(tmp_path / "out", format)
    return {name: cache.read("a", name) for name in names}


def assert_features_close(name, actual, expected_values):
    assert actual.shape == expected_values.shape
    if name == "mel":
        assert np.abs(actual - expected_values).max() < 0.05
    elif name == "vqt":
        assert compute_relative_error(10 ** (actual / 20), 10 ** (expected_values / 20)) < 0.02
    elif name == "ipd":
        assert np.quantile(np.abs(np.exp(1j * actual) - np.exp(1j * expected_values)), 0.9999) < 0.003
    else:
        assert compute_relative_error(actual, expected_values) < (0.002 if name in ("iv", "gcc") else 2**-11)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize(("name", "format"), [("starss22_foa_speech", "foa"), ("rooms_mic", "mic")])
@pytest.mark.slow
def test_real_recordings_match_the_official_code(reference, tmp_path, name, format, subtype):
    golden = dict(np.load(reference / "golden" / f"{name}.npz"))
    samples = soundfile.read(reference / "data/recordings" / f"{name}.wav", dtype="float32")[0]
    golden |= compute_baseline(samples, ["vqt"])
    for feature, actual in cache_and_read(tmp_path, samples, golden, format, subtype=subtype).items():
        assert_features_close(feature, actual[: len(golden[feature])], golden[feature])


@pytest.mark.parametrize(("format", "names"), [("foa", ["mel", "iv", "vqt", "magnitude"]), ("mic", ["mel", "gcc"])])
def test_block_boundaries_and_digital_silence_match_baseline(tmp_path, format, names):
    samples = make_noise(6.53)
    samples[40_000:60_000] = 0
    samples[90_000:110_000, 2] = 0
    samples[-10_000:] *= 10  # the floor of the first block depends on the last
    expected_values = compute_baseline(samples, names)
    for name, actual in cache_and_read(tmp_path, samples, names, format, subtype="FLOAT").items():
        assert_features_close(name, actual, expected_values[name])


@settings(max_examples=25)
@given(st.integers(2_400, 3_000) | st.integers(47_000, 52_000) | st.integers(95_000, 99_000) | BLOCK_COUNT_CHANGES)
@pytest.mark.slow
def test_any_length_gives_the_same_frames(length):
    samples = make_noise(5.1)[:length]
    actual, expected_values = (
        extract_array(samples, ["mel", "magnitude", "ipd"]),
        compute_baseline(samples, ["mel", "magnitude", "ipd"]),
    )
    assert len(actual["mel"]) == length // 480
    for name in actual:
        assert_features_close(name, actual[name], expected_values[name])


def test_vqt_with_hop_512_is_padded_to_mel_length():
    samples = make_noise(5)
    actual = extract_array(samples, ["vqt"], {"vqt.hop": 512})["vqt"]
    expected_values = np.abs(librosa.vqt(samples.T.copy(), sr=24_000, hop_length=512, n_bins=64, bins_per_octave=8))
    assert len(actual) == 250
    assert compute_relative_error(10 ** (actual[:234] / 20), expected_values.transpose(2, 0, 1)[:234]) < 0.02
    np.testing.assert_allclose(actual[234:], -100, atol=1e-3)


@pytest.mark.parametrize(
    ("container", "subtype"),
    [("WAV", "PCM_32"), ("WAV", "DOUBLE"), ("WAVEX", "PCM_24"), ("RF64", "PCM_16"), ("FLAC", "PCM_24")],
)
def test_containers_and_sample_types(tmp_path, container, subtype):
    samples = (make_noise(1) * 2**15).round() / 2**15
    path = write_wav(tmp_path / "a.WAV", samples, subtype=subtype, format=container)
    np.testing.assert_allclose(extract(path, ["mel"])["mel"], extract_array(samples, ["mel"])["mel"], atol=1e-3)


@pytest.mark.parametrize("rate", [44_100, 48_000, 96_000])
def test_other_rates_are_resampled(tmp_path, rate):
    samples = make_noise(2.5)
    path = write_wav(tmp_path / "a.wav", soxr.resample(samples, 24_000, rate), rate, "FLOAT")
    difference = extract(path, ["mel"])["mel"] - extract_array(samples, ["mel"])["mel"]
    assert np.abs(difference[1:-1, :, :60]).max() < 0.05


def test_fuma_is_converted(tmp_path):
    samples = make_noise(1)
    path = write_wav(tmp_path / "a.wav", samples[:, [0, 3, 1, 2]] * [2**-0.5, 1, 1, 1], subtype="FLOAT")
    actual = extract(path, ["iv"], {"audio.order": "fuma"})["iv"]
    np.testing.assert_allclose(actual, extract_array(samples, ["iv"])["iv"], atol=1e-6)


def test_placeholder_wav_sizes_do_not_truncate(tmp_path):
    content = bytearray(write_wav(tmp_path / "a.wav", make_noise(1)).read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(content)
    assert open_audio(str(tmp_path / "a.wav")).samples == 24_000


@pytest.mark.parametrize("value", [np.nan, 20_000])
def test_invalid_samples_raise(tmp_path, value):
    samples = make_noise(1)
    samples[100] = value
    with pytest.raises(SeldError, match="NaN or far outside"):
        extract(write_wav(tmp_path / "a.wav", samples, subtype="FLOAT"), ["mel"])


@pytest.mark.parametrize("from_file", [False, True], ids=["floats", "16-bit file"])
@pytest.mark.slow
def test_array_backends_agree(monkeypatch, tmp_path, from_file):
    names = [
        name
        for name, feature in FEATURES.items()
        if feature.source == "audio" and name not in ("encoder", "tagger", "tagger_mic", "stereo_cues")
    ]
    samples = make_noise(4.5)
    samples[24_000:30_000] = 0
    run = partial(extract, write_wav(tmp_path / "a.wav", samples)) if from_file else partial(extract_array, samples)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    actual, torch_result = run(names), run(names, device=device)
    monkeypatch.setattr("seld_pipeline.audio.extract.get_array_backend", lambda _: ArrayBackend())
    for expected_values in (torch_result, run(names)):
        for name in names:
            assert np.quantile(np.abs(actual[name] - expected_values[name]), 0.99) < 1e-3 * actual[name].std(), name


@given(arrays("float32", array_shapes(max_dims=3), elements=st.floats(-65_504, 65_504, width=32)))
def test_half_precision_rounds_as_in_numpy(values):
    halves = get_array_backend("cpu").to_numpy(values.T, "float16")
    assert (halves.shape, halves.tobytes()) == (values.T.shape, values.T.astype("float16").tobytes())


def test_extract_works_after_fork_with_opencv_threads():
    cv2 = pytest.importorskip("cv2")
    cv2.setNumThreads(2)
    cv2.GaussianBlur(np.zeros((2000, 2000), np.float32), (9, 9), 2)  # which starts its threads
    with multiprocessing.get_context("fork").Pool(1) as pool:
        forked = pool.apply_async(extract_array, (make_noise(2), ["mel"])).get(60)
    np.testing.assert_array_equal(forked["mel"], extract_array(make_noise(2), ["mel"])["mel"])
    assert cv2.getNumThreads() == 2


@pytest.mark.parametrize("rate", [16_000, 44_100, 48_000])
def test_an_array_at_any_rate_equals_its_file(tmp_path, rate):
    samples = make_noise(2.3)[:48_001]
    from_file = extract(write_wav(tmp_path / "a.wav", samples, rate, "FLOAT"), ["waveform"])["waveform"]
    np.testing.assert_allclose(extract(samples, ["waveform"], sample_rate=rate)["waveform"], from_file, atol=1e-5)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (make_noise(1), None, "does not state its sample rate"),
        (make_noise(1), 48, "in hertz"),
        (make_noise(1), "48000", "in hertz"),
        (make_noise(1).T, 24_000, r"shaped \(samples, channels\)"),
        (make_noise(1)[:, :3], 24_000, "has 3 channels"),
        (make_noise(1).astype("int16"), 24_000, "not int16"),
        ("a.wav", 24_000, "states its own"),
    ],
)
def test_invalid_array_arguments_raise(samples, rate, message):
    with pytest.raises(SeldError, match=message):
        extract(samples, ["mel"], sample_rate=rate)


def test_extract_restores_process_settings(monkeypatch):
    monkeypatch.setattr("seld_data.machine.ctypes", None)
    disable_malloc_trim.cache_clear()
    with threadpool_limits(2):
        before = threadpool_info(), np.getbufsize()
        extract_array(make_noise(1), ["mel"])
        assert ([info for info in threadpool_info() if info in before[0]], np.getbufsize()) == before


@pytest.mark.parametrize("bits", [16, 24])
def test_the_waveform_is_cached_without_loss(tmp_path, bits):
    samples = (make_noise(4.33) * 2 ** (bits - 1)).round() / 2 ** (bits - 1)
    rows = cache_and_read(tmp_path, samples, ["waveform"], subtype=f"PCM_{bits}")["waveform"]
    joined = FEATURES["waveform"].inputs(torch.tensor(rows)[None])["waveform"][0].T
    np.testing.assert_array_equal(joined, samples[: len(samples) // 480 * 480])


def compute_reference_salsa(samples, format):
    """The paper's steps, one bin and one frame at a time, in double precision."""
    count = len(samples) // 300
    padded = np.pad(samples.T.astype(float), ((0, 0), (900, 900)))
    stft = librosa.stft(padded, n_fft=512, hop_length=300)  # frame t of the recording is at t + 3
    power = np.abs(stft[..., 3 : count + 3]) ** 2
    bands = [power[:, b] for b in range(1, 193)] + [
        power[:, b : min(b + 8, 256)].sum(1) / 8 for b in range(193, 257, 8)
    ]
    rows = np.full((count, 7, 200), np.nan)
    rows[:, :4] = librosa.power_to_db(np.array(bands), top_db=None).T
    for b in (1, 2, 17, 50, 84, 85, 130, 191, 192, 200):
        rows[:, 4:, b - 1] = 0
        if b * 24_000 / 512 >= (9_000 if format == "foa" else 3_984):
            continue
        levels = [np.sqrt(np.mean(np.abs(stft[0, b, t + 1 : t + 4]) ** 2)) for t in range(count)]
        floor, countdown = np.mean(levels[:5]) / 2, 3
        for t, level in enumerate(levels):
            countdown = countdown - 1 if level > floor else 3
            floor = max(1e-6, floor * (0.98 if countdown == 3 else 1.02 if countdown >= 0 else 1.002))
            u, s, _ = np.linalg.svd(stft[:, b, t : t + 7])
            if level > 1.5 * floor and s[0] ** 2 > 5 * s[1] ** 2:
                ratio = u[1:, 0] / u[0, 0]
                meters = np.angle(ratio) * 343 / (2 * np.pi * b * 24_000 / 512)
                rows[t, 4:, b - 1] = ratio.real / np.linalg.norm(ratio.real) if format == "foa" else meters
    return rows


@pytest.mark.parametrize(("name", "format"), [("salsa", "foa"), ("salsa_mic", "mic")])
def test_salsa_matches_reference(tmp_path, name, format):
    samples, source = make_noise(4.21) / 10, make_noise(4.21, 1)[:, 0]
    gains, delays = ([1, 0.6, 0, -0.8], [0] * 4) if format == "foa" else ([1] * 4, [0, 2, 3, -1])
    for first, last in ((9_000, 30_000), (44_000, 52_000), (90_000, len(samples))):
        samples[first:last] += np.stack([np.roll(source, delay) for delay in delays], 1)[first:last] * gains
    samples[60_000:70_000] = 0
    actual, expected_values = (
        cache_and_read(tmp_path, samples, [name], format, subtype="FLOAT")[name],
        compute_reference_salsa(samples, format),
    )
    is_computed = ~np.isnan(expected_values)
    np.testing.assert_allclose(actual[is_computed], expected_values[is_computed], rtol=1e-3, atol=1e-3)
    cues = actual[40:90, 4:, 20:60].swapaxes(1, 2)
    expected = gains[1:] if format == "foa" else -np.array(delays[1:]) * 343 / 24_000
    np.testing.assert_allclose(np.median(cues[cues.any(2)], 0), expected, atol=0.005)
