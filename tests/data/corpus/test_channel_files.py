"""One mono file per channel is read as one recording."""

import numpy as np
import pytest

import seldkit
from seld_data.corpus.prediction_inputs import find_prediction_inputs
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from seld_pipeline.audio.files import open_audio
from support import build_cache, make_noise, write_wav

AUDIO = make_noise(1)


def write_channels(directory, template, numbers=(1, 2, 3, 4)):
    return [write_wav(directory / template.format(n), AUDIO[:, index]) for index, n in enumerate(numbers)]


def read_samples(path):
    return np.concatenate([*open_audio(str(path)).iter_chunks()])


@pytest.mark.parametrize(
    ("template", "numbers", "name"),
    [
        ("take_ch{}.wav", (1, 2, 3, 4), "take"),
        ("ZOOM0001_Tr{}.WAV", (8, 9, 10, 11), "ZOOM0001"),
        ("bus.CH{}.flac", (0, 1, 2, 3), "bus"),
        ("scene/mic{}.wav", ("01", "02", "03", "04"), "scene"),
    ],
)
def test_channel_files_equal_the_merged_file(tmp_path, template, numbers, name):
    files = write_channels(tmp_path / "in", template, numbers)
    files[0].with_name(f"{name}.csv").write_text("1,0,0,0,0\n")
    expected = read_samples(write_wav(tmp_path / f"merged{files[0].suffix}", AUDIO))
    (recording,) = load_corpus([tmp_path / "in"]).recordings
    assert (recording.id, recording.split) == (name, "train")
    np.testing.assert_array_equal(read_samples(recording.foa), expected)
    for paths in (files[::-1], [tmp_path / "in"]):
        (found,) = find_prediction_inputs(paths, "foa", None, "")
        assert (found.name, str(found.audio)) == (name, recording.foa)


def test_other_numbered_files_stay_separate(tmp_path):
    write_channels(tmp_path, "take{}.wav")
    for name in ("hall_mic1", "hall_mic2", "a{1,2}"):
        write_wav(tmp_path / f"{name}.wav", AUDIO)
    assert len(load_corpus([tmp_path]).recordings) == 7
    assert read_samples(tmp_path / "a{1,2}.wav").shape == AUDIO.shape


@pytest.mark.parametrize(("samples", "rate"), [(AUDIO[9:, 0], 24_000), (AUDIO[:, 0], 48_000), (AUDIO[:, :2], 24_000)])
def test_mismatched_channel_files_are_rejected(tmp_path, samples, rate):
    write_wav(write_channels(tmp_path, "take_ch{}.wav")[2], samples, rate)
    with pytest.raises(SeldError, match=r"take_ch3\.wav (is shorter|must be mono)"):
        read_samples(load_corpus([tmp_path]).recordings[0].foa)


def test_editing_any_channel_file_invalidates_the_features(tmp_path):
    def read_mel():
        cache = build_cache(tmp_path / "manifest.csv", tmp_path / "cache", model=None, features=["mel"])
        return cache.cache.read("take", "mel")

    files = write_channels(tmp_path / "in", "take_ch{}.wav")
    seldkit.write_manifest(tmp_path / "in", out=tmp_path / "manifest.csv")
    before = read_mel()
    write_wav(files[3], AUDIO[:, 3] / 2)
    assert (before != read_mel()).any((0, 2)).tolist() == [False, False, False, True]


@pytest.mark.slow
def test_channel_files_are_predicted_as_the_merged_file(run, tmp_path):
    files = write_channels(tmp_path / "in", "take_ch{}.wav")
    seldkit.predict(run, files, tmp_path / "a", picture=True)
    seldkit.predict(run, write_wav(tmp_path / "take.wav", AUDIO), tmp_path / "b")
    assert (tmp_path / "a/take.csv").read_text() == (tmp_path / "b/take.csv").read_text()
