import numpy as np
import pytest

import seldkit
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.spectrograms import compute_bin_frequencies
from seld_pipeline.audio.overview import compute_overview_spectrogram
from seld_trainer.report.pictures import plot_timeline
from support import NAMES, write_wav


def make_tone(hertz, seconds):
    return np.tile(0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * 24_000) / 24_000)[:, None], 4)


@pytest.mark.parametrize("name", ["mel", "vqt", "magnitude", "salsa", "salsa_lite"])
def test_bin_frequencies_locate_a_tone(name):
    levels = seldkit.extract(make_tone(3_000, 1), [name], sample_rate=24_000)[name][10, 0]
    assert compute_bin_frequencies(name, len(levels))[levels.argmax()] == pytest.approx(3_000, rel=0.04)


def test_time_range_selects_the_spectrogram_and_keeps_the_ids(tmp_path):
    path = str(write_wav(tmp_path / "a.wav", np.concatenate([make_tone(500, 6), make_tone(4_000, 4)])))
    spectrogram = compute_overview_spectrogram(path, (7, 99))
    assert spectrogram.time_range == (7, 10)
    assert spectrogram.frequencies[spectrogram.levels.argmax(0)] == pytest.approx(4_000, rel=0.04)
    events = Events(np.array([[frame, 0, 0, 30, 0, 1] for frame in (5, 80, 81)], float))
    axes = plot_timeline("a", spectrogram, None, events, ["bell"]).axes
    assert (axes[0].get_ylabel(), axes[2].get_xlim()) == ("frequency (Hz)", (7, 10))
    assert [text.get_text() for text in axes[2].texts] == ["2"]
    with pytest.raises(SeldError, match="starts at 20 s, and the recording ends at 10 s"):
        compute_overview_spectrogram(path, (20, 30))


@pytest.mark.slow
def test_plot_takes_a_time_range(run):
    assert seldkit.plot(NAMES[6], run, time_range=(1, 2.5)).axes[0].get_xlim() == (1, 2.5)
    with pytest.raises(SeldError, match=r"at least 0\.1 s later, not 3 and 2"):
        seldkit.plot(NAMES[6], run, time_range=(3, 2))
