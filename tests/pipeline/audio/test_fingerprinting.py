"""Duplicate detection by audio fingerprint, and format mismatch detection."""

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from seld_data.corpus.audio_fingerprints import find_duplicate_audio
from seld_data.geometry import get_capsule_axes, to_vectors
from seld_pipeline.audio.files import open_audio
from seld_pipeline.audio.fingerprinting import AudioFingerprinter
from seld_pipeline.synth.encoding import encode_impulse_response
from support import make_noise, write_wav

TIME = np.arange(8 * 24_000)[:, None] / 24_000


def analyze_audio(audio, format="foa"):
    fingerprinter = AudioFingerprinter(format)
    chunks = [audio] if isinstance(audio, np.ndarray) else audio
    for _ in fingerprinter.process_chunks(chunks):
        pass
    return fingerprinter


def make_scene(seed):
    """FOA and MIC of four bursts of noise from random directions."""
    rng, parts = np.random.default_rng(seed), []
    for burst in make_noise(2, seed).T:
        response = encode_impulse_response(
            np.zeros(1, int), np.ones(1), to_vectors(rng.uniform(-180, 180, 1), rng.uniform(-40, 40, 1))
        )
        parts.append(np.column_stack([np.convolve(burst, taps, "same") for taps in response]))
    return np.hsplit(np.concatenate(parts), 2)


FOA, MIC = make_scene(0)
ORIGINALS = {seed: analyze_audio(make_scene(seed)[0]).get_fingerprint() for seed in range(3)}


def test_copies_are_found(tmp_path):
    files = [
        write_wav(tmp_path / "a.flac", soxr.resample(FOA, 24_000, 44_100) / 10, 44_100, "PCM_24"),
        write_wav(tmp_path / "a.ogg", FOA, subtype="VORBIS"),
        write_wav(tmp_path / "fuma.wav", FOA[:, [0, 3, 1, 2]] * [2**-0.5, 1, -1, 1]),
    ]
    copies = {file.name: analyze_audio(open_audio(str(file)).iter_chunks()).get_fingerprint() for file in files}
    copies["mic"] = analyze_audio(MIC[:, [1, 0, 3, 2]], "mic").get_fingerprint()
    copies["within"] = analyze_audio(np.concatenate([make_noise(3.003, 9), FOA, make_noise(2, 10)])).get_fingerprint()
    assert find_duplicate_audio(copies, ORIGINALS) == [(name, 0) for name in copies]


@given(st.integers(0, 5 * 24_000))
def test_an_excerpt_is_found_at_any_offset(start):
    assert find_duplicate_audio({"part": analyze_audio(FOA[start:][: 3 * 24_000]).get_fingerprint()}, ORIGINALS) == [
        ("part", 0)
    ]


EDITS = {
    "cut": lambda x: np.delete(x, np.r_[200_000:224_123, 400_000:410_077], 0),
    "reordered": lambda x: np.concatenate(np.array_split(x[77:], 7)[::-1]),
    "spliced": lambda x: np.concatenate([make_noise(9.01, 1), x[:360_000], make_noise(9, 2)]),
    "looped": lambda x: np.tile(x[100_001:300_000], (3, 1)),
    "short loop": lambda x: np.tile(x[100_001:172_000], (10, 1)),
    "loop played twice": lambda x: np.tile(x[7:96_311], (2, 1)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_copies_are_found(edit):
    original = make_noise(25, 40)
    targets = ORIGINALS | {"original": analyze_audio(original).get_fingerprint()}
    assert find_duplicate_audio({edit: analyze_audio(EDITS[edit](original)).get_fingerprint()}, targets) == [
        (edit, "original")
    ]


def test_fingerprint_is_independent_of_chunk_size():
    long = np.tile(np.int16(FOA * 2**15), (9, 1))
    boundaries = np.sort(np.random.default_rng(0).integers(len(long), size=60))
    whole, chunked = analyze_audio(long), analyze_audio(np.split(long, [0, 1, *boundaries]))
    np.testing.assert_allclose(chunked.get_fingerprint(), whole.get_fingerprint(), atol=1)
    assert len(whole.get_fingerprint()) > 72 * 18


def test_different_recordings_do_not_match():
    beats = np.sin(2 * np.pi * 280 * TIME) * (1 + np.sin(2 * np.pi * 19 * TIME)) * np.ones(4)
    sounds = [make_noise(1 + seed % 5, seed + 10) for seed in range(60)]
    sounds += [0 * FOA, 0 * FOA, make_noise(0.1), beats, beats[777:], np.sin(1_700 * TIME) * np.ones(4)]
    sounds += [np.concatenate([make_noise(3, seed), FOA[:48_000], make_noise(3, seed + 1)]) for seed in (100, 200)]
    fingerprints = {index: analyze_audio(sound).get_fingerprint() for index, sound in enumerate(sounds)}
    assert find_duplicate_audio(fingerprints, fingerprints) == find_duplicate_audio({}, fingerprints) == []


def test_format_mismatch_is_detected():
    a_format = make_scene(1)[0] @ np.vstack([np.ones(4), get_capsule_axes().T[[1, 2, 0]]]) / 2
    assert "MIC or A-format" in analyze_audio(MIC).describe_format_mismatch()
    assert "MIC or A-format" in analyze_audio(a_format).describe_format_mismatch()
    assert "sounds like FOA" in analyze_audio(FOA, "mic").describe_format_mismatch()
    assert "FuMa" in analyze_audio(FOA[:, [0, 3, 1, 2]] * [2**-0.5, 1, 1, 1]).describe_format_mismatch()


@pytest.mark.parametrize(("format", "audio"), [("foa", FOA), ("mic", MIC)])
@pytest.mark.slow
def test_correct_format_has_no_mismatch(format, audio):
    changed = [audio * gains for gains in (1, 0, *(1 - np.eye(4)), [1, 1.4, 1, 0.8])]
    if format == "foa":
        changed += [audio * [1, -1, 1, -1], audio[:, :1] * [1, *[3**-0.5] * 3]]
    for sound in (*changed, *(make_noise(seconds, seed) for seconds in (0.1, 1, 2, 3) for seed in range(50))):
        assert analyze_audio(sound, format).describe_format_mismatch() == ""


def test_real_recordings_have_no_mismatch(reference):
    for path in (reference / "data/recordings").glob("*.wav"):
        format = "mic" if "mic" in path.name else "foa"
        assert analyze_audio(open_audio(str(path)).iter_chunks(), format).describe_format_mismatch() == ""


def test_a_loop_is_found_as_a_target_and_is_no_copy_of_itself():
    original = make_noise(25, 40)
    sounds = {"original": original, "loop": EDITS["short loop"](original), "other": np.tile(make_noise(2, 41), (9, 1))}
    fingerprints = {name: analyze_audio(sound).get_fingerprint() for name, sound in sounds.items()}
    assert sorted(find_duplicate_audio(fingerprints, fingerprints)) == [("loop", "original"), ("original", "loop")]
