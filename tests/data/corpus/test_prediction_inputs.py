"""Listing the audio and video inputs of a prediction."""

import pytest

from seld_data.corpus.prediction_inputs import PredictionInput, find_prediction_inputs
from seld_data.errors import SeldError
from support import create_empty_files


def test_audio_of_model_format_is_paired_with_video_by_name(root, caplog):
    create_empty_files(root, "in/a_foa.wav", "in/a_mic.wav", "in/b.wav", "in/c_mic.wav", "in/b.txt", "videos/a.mp4")
    assert find_prediction_inputs([root / "in"], "foa", root / "videos", "run") == [
        PredictionInput("a_foa", root / "in/a_foa.wav", root / "videos/a.mp4"),
        PredictionInput("b", root / "in/b.wav", None),
    ]
    assert "c_mic.wav" in caplog.text and "a_mic.wav" not in caplog.text


def test_duplicate_stems_get_distinct_names(root):
    create_empty_files(root, "day1/a.wav", "day2/a.wav", "one.mp4")
    paths = [root / "day1/a.wav", root / "day2"]
    assert {item.name for item in find_prediction_inputs(paths, "foa", None, "run")} == {"day1-a", "day2-a"}
    with pytest.raises(SeldError, match="One video cannot go with several recordings"):
        find_prediction_inputs(paths, "foa", root / "one.mp4", "run")
