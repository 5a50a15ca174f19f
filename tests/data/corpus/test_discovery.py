"""Pairing files into recordings, and inferring their split and format."""

import re
import shutil

import pytest

from seld_data.corpus.manifest import read_manifest
from seld_data.corpus.sources import load_corpus
from seld_data.errors import SeldError
from support import (
    NAMES,
    create_empty_files,
    find_file,
    invoke_cli,
    write_recording,
)


def load_splits(*sources, **options):
    return {recording.id: recording.split for recording in load_corpus(sources, **options).recordings}


def flatten_corpus(corpus, flat, rename=lambda name: name):
    flat.mkdir()
    for name in NAMES:
        for kind in ("foa", "metadata"):
            shutil.copy(find_file(corpus, name, kind), flat / rename(find_file(corpus, name, kind).name))
    return flat


@pytest.mark.parametrize(
    "directory", ["testset", "holdout", "Held-Out", "TestSet", "test_data/day1", "devtest", "my test"]
)
def test_test_split_spellings_are_recognized(root, directory):
    assert load_splits(create_empty_files(root, "rest/a", f"{directory}/b")) == {"a": "train", "b": "test"}


def test_source_and_ancestor_directory_names_are_evidence(root):
    create_empty_files(root, "p/train/s1/a", "p/test/s1/b", "p/test/s2/fold1_room1_mix001")
    assert load_splits(root / "p/train/s1", root / "p/test/s1") == {"a": "train", "b": "test"}
    assert load_splits(root / "p/train/s1", root / "p/test/s2") == {"a": "train", "fold1_room1_mix001": "test"}
    assert {*load_splits(root / "p/test").values()} == {"test"}
    with pytest.raises(SeldError, match="the directory test says test"):
        load_splits(root / "p/test/s1")


@pytest.mark.parametrize(
    ("files", "key", "value"),
    [
        (["test/train_station/a"], "split", "test"),
        (["train/test_tones/a"], "split", "train"),
        (["train/fold4_room2_mix001"], "split", "test"),
        (["a_test"], "split", "test"),
        (["final/a", "train/b"], "split", "test"),
        (["foa/mic_position_1/a"], "format", "foa"),
        (["foa/a_mic"], "format", "mic"),
    ],
)
def test_conflicting_evidence_error_gives_resolving_line(root, files, key, value):
    with pytest.raises(SeldError, match=f'`{key} = "{value}"`') as error:
        load_corpus([create_empty_files(root, *files)])
    with open(re.search(r" in (/\S+seldkit\.toml)", str(error.value))[1], "w") as file:
        file.write(f'{key} = "{value}"\n')
    first = load_corpus([root]).recordings[0]
    assert first.split == value if key == "split" else getattr(first, value)


def test_corpus_name_does_not_affect_splits(corpus, root):
    assert load_splits(shutil.copytree(corpus, root / "mic_test_2")) == load_splits(corpus)


def test_assigning_one_fold_keeps_test_fold(root):
    create_empty_files(
        root, "dev-train-x/fold2_room1", "dev-train-x/fold3_room1", "dev-test-x/fold4_room1", "flat/fold4_room2"
    )
    assert list(load_splits(root, folds={"2": "val"}).values()) == ["val", "train", "test", "test"]
    assert load_splits(root, folds={"3": "test"})["fold4_room1"] == "test"
    invoke_cli("manifest", root, "-o", root / "m.csv", "--train-folds", 4, "--test-folds", 3)
    assert load_splits(root / "m.csv")["fold4_room1"] == "train"


def test_duplicate_names_and_single_scene_directories(root):
    create_empty_files(root, "day1/ZOOM0001", "day2/ZOOM0001", "s0/audio_out.wav", "s0/metadata_out.csv")
    create_empty_files(
        root, "s1/foa.wav", "s1/mic.wav", "s1/labels.csv", "foa/x/a.wav", "labels/x/a.csv", "foa/y/a.wav"
    )
    found = {r.id: r.labels.removeprefix(f"{root}/") for r in load_corpus([root]).recordings}
    assert found == {
        "day1-ZOOM0001": "day1/ZOOM0001.csv",
        "day2-ZOOM0001": "day2/ZOOM0001.csv",
        "s0": "s0/metadata_out.csv",
        "s1": "s1/labels.csv",
        "x-a": "labels/x/a.csv",
        "y-a": "",
    }
    with pytest.raises(SeldError, match="do not show which files go together"):
        load_corpus([create_empty_files(root, "labels/ZOOM0001.csv")])


def test_skipped_files_are_reported(root):
    create_empty_files(
        root, "a.ogg", "b.caf", "c.AIF", "d.amb", "d.m4v", "e.wav", "e.mp3", "f.wma", "g.mp4", "notes.txt"
    )
    (root / "a.txt").write_text("0.5\t1.0\tdoor\n")
    corpus = load_corpus([root])
    assert [(r.id, bool(r.labels), bool(r.video)) for r in corpus.recordings if r.labels or r.video] == [
        ("a", True, False),
        ("d", False, True),
    ]
    assert len(corpus.recordings) == 5
    assert {*re.findall(r"/(\w+\.\w+)\b[,.]", " ".join(corpus.notes))} == {"e.mp3", "f.wma", "g.mp4"}


def test_recording_with_missing_file_is_listed(root):
    create_empty_files(root, "test/a", "films/b.mp4", "films/b.csv", "films/c.mp4", "test/run.json")
    for name in ("test/lost.csv", "test/scene/labels.csv"):
        (create_empty_files(root, name) / name).write_text("3,1,0,20,10\n")
    (root / "test/notes.csv").write_text("take,weather,place,by\n1,rain,hall,me\n")
    (root / "films/seldkit.toml").write_text('split = "test"')
    assert load_splits(root) == dict.fromkeys(["a", "b", "c", "labels", "lost"], "test")


def test_text_file_named_like_audio_is_used_or_reported(root):
    create_empty_files(root, "silent.wav", "silent.txt", "other.wav")
    (root / "other.txt").write_text("0.5\t1.0\tdoor\n", "utf-16")
    corpus = load_corpus([root])
    assert [r.id for r in corpus.recordings if r.labels] == ["silent"]
    assert "other.txt" in corpus.notes[0]


def test_dev_directory_beside_train_directory_is_rejected(root):
    with pytest.raises(SeldError, match="the directory dev says val"):
        load_splits(create_empty_files(root, "train/a", "dev/b", "test/c"))


def test_nested_directory_layout(corpus):
    last = load_corpus([corpus]).recordings[-1]
    assert (last.id, last.split, last.fold, last.room) == ("fold4_room9_mix001", "test", "4", "9")
    assert (last.mic, last.labels) == (
        str(find_file(corpus, last.id, "mic")),
        str(find_file(corpus, last.id, "metadata")),
    )


def test_flat_directory_with_archive_metadata_and_misleading_path(corpus, tmp_path):
    (tmp_path / "mic test").mkdir()
    flat = flatten_corpus(corpus, tmp_path / "mic test" / "flat", lambda name: name.replace(".wav", ".WAV"))
    (flat / "__MACOSX").mkdir()
    for extra_name in ("._fold3_room1_mix001.wav", "__MACOSX/fold3_room1_mix001.wav", "notes.csv"):
        (flat / extra_name).write_text("x")
    shutil.copy(find_file(corpus, NAMES[0]), flat / "mix001.wav")
    found = load_corpus([flat]).recordings
    assert [(r.id, r.split) for r in found] == [
        *zip(NAMES, ["train"] * 6 + ["test"] * 2, strict=True),
        ("mix001", "eval"),
    ]
    assert all(r.foa and not r.mic for r in found)


def test_format_suffix_in_file_name(tmp_path):
    (tmp_path := tmp_path / "takes").mkdir()
    for name in ("take_foa.wav", "take_MIC.wav", "take.csv", "lone_mic.wav"):
        (tmp_path / name).touch()
    lone, take = load_corpus([tmp_path]).recordings
    assert (lone.id, lone.foa, take.id, take.split) == ("lone_mic", "", "take", "train")
    assert take.foa and take.mic and take.labels
    assert load_corpus([tmp_path]).filter_by_format("foa").recordings == (take,)


def test_multiple_sources(corpus, tmp_path):
    write_recording(tmp_path / "synthetic", "fold1_room1_mix001")
    assert len(load_corpus([corpus, tmp_path / "synthetic"]).recordings) == 9
    (tmp_path / "synthetic/classes.txt").write_text("cat\ndog\n")
    with pytest.raises(SeldError, match="different class lists"):
        load_corpus([corpus, tmp_path / "synthetic"])
    write_recording(tmp_path / "again", NAMES[0])
    duplicates = [r for r in load_corpus([corpus, tmp_path / "again"]).recordings if r.id.endswith(NAMES[0])]
    assert len({r.id for r in duplicates}) == 2
    assert all(r.foa.startswith(r.source) and r.labels.startswith(r.source) for r in duplicates)


def test_source_named_as_test_set_is_held_out(tmp_path):
    for name in ("my_train", "my_test"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name[3:]}take.wav").touch()
        (tmp_path / name / f"{name[3:]}take.csv").touch()
    corpus = load_corpus([tmp_path / "my_train", tmp_path / "my_test"])
    assert {r.id: r.split for r in corpus.recordings} == {"traintake": "train", "testtake": "test"}


def test_audio_file_is_rejected_as_source(corpus):
    with pytest.raises(SeldError, match="Pass its directory"):
        load_corpus([next(corpus.rglob("*.wav"))])


def test_non_starss_folds_require_assignment(corpus, tmp_path):
    flat = flatten_corpus(corpus, tmp_path / "tau", lambda name: name.replace("fold3", "fold6"))
    with pytest.raises(SeldError, match="--test-folds"):
        invoke_cli("manifest", flat, "-o", tmp_path / "m.csv")
    invoke_cli("manifest", flat, "-o", tmp_path / "m.csv", "--test-folds", 6, "--classes", 14)
    listed = read_manifest(tmp_path / "m.csv")
    assert {(r.fold, r.split) for r in listed.recordings} == {("4", "train"), ("6", "test")}
    assert len(listed.classes) == 14
