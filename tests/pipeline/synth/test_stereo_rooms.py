"""Stereo clips keep the rooms of their recordings."""

import pytest

import seldkit
from seld_data.corpus.sources import load_corpus
from support import make_noise, write_wav

ROOMS = {"a": "kitchen", "b": 'test "mic" lab/2', "c": "Küche", "d_room7": "7", "e_room7": "hall", "f": ""}


@pytest.mark.parametrize("source", ["in", "manifest.csv"])
def test_clips_keep_their_rooms(tmp_path, write_file, source):
    for seed, (name, room) in enumerate(ROOMS.items()):
        write_wav(tmp_path / f"in/train/{seed}/{name}.wav", make_noise(5, seed))
        write_file(f"in/train/{seed}/{name}.csv", "1,0,0,0,0,150\n")
        write_file(f"in/train/{seed}/seldkit.toml", f"room = '{room}'\n")
    seldkit.write_manifest("in", out="manifest.csv")
    seldkit.cut_stereo(source, "clips", clips=40)
    clips = load_corpus(["clips"], "stereo").recordings
    assert {(clip.session_key[1], clip.room, clip.split) for clip in clips} == {
        (*item, "train") for item in ROOMS.items()
    }
