"""Recordings of different splits are never scored together."""

import pytest

import seldkit
from seld_data.errors import SeldError


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [("train/a", "test/b"), ("fold3_room1_mix001", "fold4_room2_mix001"), ("kitchen/a", "hall/b")],
    ids=["directories", "folds", "declared"],
)
def test_only_one_split_is_scored(write_file, train_name, test_name):
    write_file("ref/hall/seldkit.toml", 'split = "test"')
    for name, azimuth in ((train_name, 10), (test_name, 90)):
        write_file(f"ref/{name}.csv", "0,0,0,10,0\n10,0,0,10,0\n")
        write_file(f"pred/{name.rpartition('/')[2]}.csv", f"0,0,{azimuth},0\n10,0,{azimuth},0\n")
    summary = seldkit.score(ref="ref", pred="pred")
    assert summary["official"]["micro"]["F"] == 0 and "only the test split is scored" in repr(summary)
    assert seldkit.score(ref="ref", pred="pred", split="train")["official"]["micro"]["F"] == pytest.approx(1)
    with pytest.raises(SeldError, match="none of the val split"):
        seldkit.score(ref="ref", pred="pred", split="val")


@pytest.mark.parametrize(("suffix", "has_interval"), [("_deg{:03}_start0000", False), ("_take{}", True)])
def test_clips_of_one_recording_form_one_jackknife_group(write_file, suffix, has_interval):
    for name in (recording + suffix.format(clip) for recording in "xy" for clip in range(5)):
        write_file(f"ref/{name}.csv", "0,0,0,10,0\n10,0,0,10,0\n")
        write_file(f"pred/{name}.csv", "0,0,10,0\n10,0,10,0\n")
    interval = seldkit.score(ref="ref", pred="pred")["official"]["micro_interval_95"]["F"]
    assert interval == ([1, 1] if has_interval else [None, None])
